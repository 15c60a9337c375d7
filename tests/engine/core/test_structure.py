"""What the engine's division into folders must not cost its users."""

import ast
import base64
import inspect
import pickle
from pathlib import Path

import numpy as np
import pytest

import millpond.engine as mp

# Version 0.1.0's pickle of [tensor(int8 [1, 2]), arange(2, dtype=int8), AdamW(0.5), SGD(0.25)].
RELEASED_PICKLE = """
gASVOgIAAAAAAABdlCiMF21pbGxwb25kLmVuZ2luZS5fdGVuc29ylIwLRWFnZXJUZW5zb3KUk5QpgZROfZQojAVhcnJheZSMFm51
bXB5Ll9jb3JlLm11bHRpYXJyYXmUjAxfcmVjb25zdHJ1Y3SUk5SMBW51bXB5lIwHbmRhcnJheZSTlEsAhZRDAWKUh5RSlChLAUsC
hZRoCowFZHR5cGWUk5SMAmkxlImIh5RSlChLA4wBfJROTk5K/////0r/////SwB0lGKJQwIBApR0lGKMBmRldmljZZSMA2NwdZSM
BHNwZWOUjBdtaWxscG9uZC5lbmdpbmUuX3NoYXBlc5SMClRlbnNvclNwZWOUk5RoFksChZSGlIGUdYaUYmgBjAdMaXRlcmFslJOU
KYGUTn2UKGgGaAloDEsAhZRoDoeUUpQoSwFLAoWUaBaJQwIAAZR0lGJoG4wDY3B1lGgdaCBoFksChZSGlIGUdYaUYowbbWlsbHBv
bmQuZW5naW5lLl9vcHRpbWl6ZXJzlIwFQWRhbVeUk5QpgZR9lCiMDWxlYXJuaW5nX3JhdGWURz/gAAAAAAAAjAViZXRhc5RHP+zM
zMzMzM1HP+/3ztkWhyuGlIwDZXBzlEc+RXmO4jCMOowMd2VpZ2h0X2RlY2F5lEc/hHrhR64Ue3ViaDSMA1NHRJSTlCmBlH2UKGg5
Rz/QAAAAAAAAjAhtb21lbnR1bZRHAAAAAAAAAACMCG5lc3Rlcm92lIloPUcAAAAAAAAAAHViZS4=
"""


def only_declares(method):
    body = [ast.unparse(line) for line in method.body[bool(ast.get_docstring(method)) :]]
    return body in (["..."], ["raise NotImplementedError"])


@pytest.mark.parametrize("owner", [mp.Tensor, mp.Graph, mp.Function])
def test_every_method_that_a_class_only_declares_is_given_a_body(owner):
    path = inspect.getfile(owner)
    classes = (it for it in ast.parse(Path(path).read_text()).body if isinstance(it, ast.ClassDef))
    members = next(it for it in classes if it.name == owner.__name__).body
    declared = {it.name for it in members if isinstance(it, ast.FunctionDef) and only_declares(it)}
    declared.discard("numpy")  # each kind of tensor has its own
    assert declared
    for name in declared:
        method = getattr(owner, name)
        assert getattr(method, "fget", method).__code__.co_filename != path, name


def test_a_bound_method_shows_the_help_that_its_class_declares():
    assert list(inspect.signature(mp.Tensor.to).parameters) == ["self", "device"]
    assert mp.Graph.to_dot.__doc__ == "The graph in Graphviz's language."
    assert mp.Tensor.sum.__doc__ == "`mp.sum` of this tensor."


def test_tensors_their_methods_and_optimizers_can_be_pickled():
    x, optimizer = mp.tensor([1.0, 2.0]), mp.AdamW(0.5)
    copy, total, same, mean = pickle.loads(pickle.dumps([x, x.sum, optimizer, mp.mean]))
    assert ((copy + 1).tolist(), total().item(), same, mean) == ([2, 3], 3, optimizer, mp.mean)


def test_the_first_releases_pickles_of_tensors_and_optimizers_still_load():
    x, steps, *optimizers = pickle.loads(base64.b64decode(RELEASED_PICKLE))
    assert ((x + steps).tolist(), x.spec) == ([1, 3], mp.TensorSpec(np.dtype(np.int8), (2,)))
    assert optimizers == [mp.AdamW(0.5), mp.SGD(0.25)]
