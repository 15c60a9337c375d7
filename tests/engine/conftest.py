import numpy as np
import pytest

from tests.engine.cuda import cases
from tests.support import kernels


@pytest.fixture(autouse=True)
def same_random_inputs():
    """A test's inputs must not depend on which tests ran before it."""
    for generator in (kernels.random, cases.random):
        generator.bit_generator.state = np.random.PCG64(0).state
