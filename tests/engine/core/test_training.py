"""Loss reductions, optimizers, clipping and schedules."""

import numpy as np
import pytest
import torch
from transformers import optimization

import millpond.engine as mp


@pytest.mark.parametrize(
    ("reduction", "value", "scale"),
    [
        ("none", [1, 0, 6], 1),
        ("sum", 7, 1),
        ("sum_over_batch_size", 7 / 3, 1 / 3),
        ("auto", 7 / 3, 1 / 3),
    ],
)
def test_weights_apply_before_the_reduction(reduction, value, scale):
    both = mp.value_and_grad(mp.reduce_loss)
    found, gradient = both(np.array([1.0, 2, 3]), weights=[1, 0, 2], reduction=reduction)
    assert found.tolist() == pytest.approx(value)
    assert gradient.tolist() == pytest.approx([scale, 0, 2 * scale])


def test_weights_go_with_the_examples_and_an_empty_batch_has_no_loss():
    assert mp.reduce_loss(np.ones((2, 2)), weights=[1, 0], reduction="none").tolist() == [
        [1, 1],
        [0, 0],
    ]
    assert float(mp.reduce_loss(np.ones(0))) == 0


def test_a_shard_must_divide_by_the_global_batch_size():
    with mp.shard_step():
        for reduction in ("auto", "sum_over_batch_size"):
            with pytest.raises(ValueError, match="global batch size"):
                mp.reduce_loss([1, 2], reduction=reduction)
        parts = [mp.reduce_loss(shard, reduction="sum") / 4 for shard in ([1, 2], [3, 4])]
    assert float(mp.add_n(parts)) == 2.5


def test_unknown_reduction_and_mismatched_targets_are_invalid():
    with pytest.raises(ValueError, match="median"):
        mp.reduce_loss([1.0], reduction="median")
    with pytest.raises(ValueError, match="targets"):
        mp.mean_squared_error(np.ones((3, 1)), np.ones(3))


@pytest.mark.parametrize("trace", [lambda f: f, mp.function])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}),
    ],
)
def test_ten_clipped_and_scheduled_steps_follow_torch(trace, name, options):
    generator = np.random.default_rng(0)
    x, labels = generator.normal(size=(8, 128)), generator.integers(130, size=8)
    parameters = {"w": generator.normal(0, 0.1, (128, 130)), "b": np.zeros(130)}
    theirs = {key: torch.tensor(value, requires_grad=True) for key, value in parameters.items()}
    reference = getattr(torch.optim, name)(theirs.values(), 0.05, **options)
    schedule = optimization.get_cosine_schedule_with_warmup(reference, 2, 10)
    optimizer = getattr(mp, name)(mp.cosine_schedule(0.05, 10, warmup_steps=2), **options)

    @trace
    def step(parameters, state):
        gradients = mp.grad(lambda p: mp.cross_entropy(x @ p["w"] + p["b"], labels))(parameters)
        return optimizer.update(parameters, mp.clip_by_global_norm(gradients, 2.0)[0], state)

    state = optimizer.init(parameters)
    for _ in range(10):
        parameters, state = step(parameters, state)
        reference.zero_grad()
        logits = torch.tensor(x) @ theirs["w"] + theirs["b"]
        torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
        torch.nn.utils.clip_grad_norm_(theirs.values(), 2.0)
        reference.step(), schedule.step()

    for key, value in theirs.items():
        np.testing.assert_allclose(parameters[key].numpy(), value.detach().numpy(), atol=1e-5)


def test_schedules():
    linear = mp.linear_schedule(1.0, 6, warmup_steps=2, end=0.2)
    assert [float(linear(n)) for n in range(8)] == pytest.approx(
        [0, 0.5, 1, 0.8, 0.6, 0.4, 0.2, 0.2]
    )
    assert [float(mp.constant_schedule(2, warmup_steps=2)(n)) for n in range(4)] == [0, 1, 2, 2]


def test_clipping_leaves_small_gradients_alone():
    clipped, norm = mp.clip_by_global_norm([np.float32([3]), np.float32([4]), None], 10)
    assert (float(norm), clipped[0].tolist(), clipped[0].dtype, clipped[2]) == (
        5,
        [3],
        np.float32,
        None,
    )
    assert mp.clip_by_value({"w": np.array([-3.0, 0.5])}, 1)["w"].tolist() == [-1, 0.5]


def test_parameter_that_cannot_be_updated_raises():
    parameters, optimizer = {"used": np.ones(2), "unused": np.ones(2)}, mp.SGD(0.1)
    gradients = mp.grad(lambda p: p["used"].sum())(parameters)
    with pytest.raises(ValueError, match="unused"):
        optimizer.update(parameters, gradients, optimizer.init(parameters))


@pytest.mark.parametrize(
    "options", [{"learning_rate": float("nan")}, {"betas": (0.9, 1)}, {"eps": -1}]
)
def test_bad_settings_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mp.AdamW(**{"learning_rate": 0.1, **options})
