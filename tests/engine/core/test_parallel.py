"""Parallel devices and collectives."""

import multiprocessing
import threading

import numpy as np
import pytest

import millpond.engine as mp


@pytest.fixture
def pair(devices):
    return mp.ParallelDevice(devices[1:])


@pytest.fixture(params=["eager", "traced"])
def way(request):
    return mp.function if request.param == "traced" else lambda f: f


def values(device, packed):
    pairs = zip(device.members, device.unpack(packed), strict=True)
    return [x.tolist() if isinstance(member, str) else values(member, x) for member, x in pairs]


def test_each_op_runs_on_every_member(devices, way):
    for members in (devices[:2], devices[1:], [devices[1]] * 2):
        device = mp.ParallelDevice(members)
        product = way(mp.multiply)(device.pack([1.0, 2.0]), device.pack([3.0, 3.0]))

        assert (product.device, values(device, product)) == (device.name, [3, 6])
        assert [x.device for x in device.unpack(product)] == members


def test_parallel_devices_nest(devices, way):
    inner = mp.ParallelDevice(devices[:2])
    outer = mp.ParallelDevice([inner, devices[2]])
    x, y = outer.pack([inner.pack([1.0, 2.0]), 3.0]), outer.pack([inner.pack([3.0, 3.0]), 3.0])

    assert values(outer, way(mp.multiply)(x, y)) == [[3, 6], 9]
    assert values(outer, way(mp.all_reduce)(x)) == [[6, 6], 6]
    assert values(outer, way(mp.grad(lambda x: x * x + 1))(x)) == [[2, 4], 6]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_collective_sum(devices, asynchronous):
    for members in (devices[:2], [devices[1]] * 2):
        device = mp.ParallelDevice(members, asynchronous=asynchronous)
        x = device.pack([1.0, 2.0])
        assert values(device, mp.all_reduce(x)) == [3, 3]
        for _ in range(30):
            x = mp.all_reduce(x * 0.5) + device.pack([-1.0, 1.0])
        assert values(device, x) == [0.5, 2.5]


def test_asynchronous_members_run_at_once_and_the_caller_does_not_wait():
    device = mp.ParallelDevice(mp.virtual_devices("cpu", 2), asynchronous=True)
    meeting = threading.Barrier(3, timeout=60)
    meet = mp.Op("test_meet", lambda x: x + meeting.wait() * 0)

    total = mp.all_reduce(mp.apply(meet, device.pack([1, 2])))
    meeting.wait()

    assert values(device, total) == [3, 3]


def test_asynchronous_failure_reaches_what_depends_on_it_and_nothing_else():
    device = mp.ParallelDevice(mp.virtual_devices("cpu", 2), asynchronous=True)
    rows = device.pack([[1.0], [2.0]])
    total = mp.all_reduce(rows[device.pack([0, 5])])

    for component in device.unpack(total):
        with pytest.raises(IndexError, match="5"):
            component.numpy()
    assert values(device, mp.grad(lambda x: mp.all_reduce(x * x))(rows)) == [[4], [8]]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_asynchronous_device_works_in_a_forked_child():
    device = mp.ParallelDevice(mp.virtual_devices("cpu", 2), asynchronous=True)
    x = device.pack([1.0, 2.0]) + 1

    def check():
        assert values(device, mp.all_reduce(x)) == [5, 5]

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_collective_product_inside_a_function(pair):
    graph = mp.Graph()
    x = graph.placeholder(float, ())
    cut = mp.Function.from_graph(graph, "product", [x], [mp.all_reduce(x * 1, "prod")])
    loaded = mp.Function.from_bytes(cut.to_bytes())

    for function in (mp.function(lambda x: mp.all_reduce(x, "prod")), loaded, mp.function(loaded)):
        assert values(pair, function(pair.pack([7.0, 9.0]))) == [63, 63]
    with pytest.raises(ValueError, match="plain tensor"):
        loaded(7.0)


def test_members_of_a_called_function_loop_for_as_long_as_each_needs(pair):
    squaring = mp.function(lambda x: mp.while_loop(lambda x: x < 10, lambda x: x * x, x))
    both = mp.value_and_grad(squaring.trace(np.float64(0)))(pair.pack([2.0, 11.0]))
    assert [values(pair, each) for each in both] == [[16, 11], [32, 1]]
    with pytest.raises(NotImplementedError, match="disagree"):
        squaring(pair.pack([2.0, 11.0]))


def test_control_flow_recomputation_and_custom_gradients_carry_parallel_tensors(pair, way):
    @mp.custom_gradient
    def halving(x):
        return x * 1, lambda upstream: upstream * 0.5

    def model(x, count):
        body = mp.recompute(lambda i, y: (i + 1, mp.all_reduce(y) * x))
        _, y = mp.while_loop(lambda i, y: i < count, body, (0, halving(x)))
        return mp.cond(count > 1, lambda y: y, lambda y: -y, y)

    both = way(mp.value_and_grad(model))(pair.pack([1.0, 2.0]), mp.tensor(2))
    # The results sum to (a + b)**3, with one of its three factors seen through `halving`.
    assert [values(pair, each) for each in both] == [[9, 18], [22.5, 22.5]]


@pytest.mark.parametrize("reduction", ["sum", "mean", "prod", "max", "min"])
def test_reductions_and_their_gradients(pair, reduction):
    rows = np.array([[1.0, 5, 2, 3], [4, 2, 6, 1]])
    expected = getattr(np, reduction)(rows, 0).tolist()

    assert values(pair, mp.all_reduce(pair.pack(rows), reduction)) == [expected] * 2
    scattered = mp.reduce_scatter(pair.pack(rows), reduction)
    assert values(pair, scattered) == [expected[:2], expected[2:]]
    assert values(pair, mp.all_gather(scattered)) == [expected] * 2
    mp.check_gradients(lambda x: pair.unpack(mp.sin(mp.all_reduce(pair.pack(x), reduction))), rows)


def test_narrow_floats_are_reduced_in_float32():
    device = mp.ParallelDevice(["cpu"] * 5)
    total = mp.all_reduce(device.pack(np.array([256, 1, 1, 1, 1], mp.bfloat16)))
    assert (total.dtype, values(device, total.astype(float))) == (mp.bfloat16, [260] * 5)


def test_merged_reductions_are_identical_and_make_fewer_copies(sealed, way):
    device, random = mp.ParallelDevice(["sealed:0", "sealed:1"]), np.random.default_rng(0)
    shapes = {"w": (3, 2), "b": (), "v": (4,)}
    tree = {name: device.pack(random.normal(size=(2, *shape))) for name, shape in shapes.items()}
    tree["count"] = device.pack([1, 2])
    found, copies = [], []
    for merge in (False, True):
        before = sum(backend.crossings for backend in sealed)
        reduced = way(mp.all_reduce)(tree, merge=merge)
        copies.append(sum(backend.crossings for backend in sealed) - before)
        found.append({name: values(device, x) for name, x in reduced.items()})
    assert (found[0], copies) == (found[1], [8, 4])


def test_host_constants_go_to_all_members(pair, way):
    def masked(x):
        return mp.sum(mp.tril(x) * 2 + np.ones((2, 2)).T + mp.ones_like(x), axis=1)

    found = way(masked)(pair.pack([np.ones((2, 2)), np.zeros((2, 2))]))
    assert values(pair, found) == [[6, 8], [4, 4]]


def test_other_tensors_are_invalid_inputs(pair, way):
    x, plain = pair.pack([1.0, 2.0]), mp.tensor(3.0)
    for other in (plain, mp.ParallelDevice(pair.members).pack([1.0, 2.0])):
        with pytest.raises(ValueError, match=f"multiply on {pair.name}.*on {other.device}"):
            way(mp.multiply)(x, other)
    with pytest.raises(ValueError, match="broadcast"):
        way(lambda x: x * (plain + 1))(x)


def test_ordinary_copies_on_and_off_are_unimplemented(pair):
    x = pair.pack([1.0, 2.0])
    for copy in (
        lambda: mp.tensor(1.0, pair),
        lambda: mp.tensor(1.0).to(pair.name),
        lambda: x.to("cpu"),
        lambda: np.asarray(x),
        lambda: mp.from_dlpack(x),
    ):
        with pytest.raises(NotImplementedError, match=pair.name):
            copy()


def test_gradient_of_a_broadcast_sums_over_the_members(pair, way):
    gradient = way(mp.grad(lambda w, x: pair.broadcast(w) * x))(np.ones(()), pair.pack([3.0, 4.0]))
    assert (gradient.device, gradient.item()) == ("cpu", 7)


def test_member_that_the_result_ignores_gets_a_zero_gradient(pair, way):
    x = pair.pack([3.0, 4.0])
    used, unused = way(mp.grad(lambda x, y: pair.unpack(x * x)[1], (0, 1)))(x, x)
    assert (values(pair, used), unused) == ([0, 8], None)


@pytest.mark.parametrize(
    ("call", "culprit"),
    [
        (lambda device, x: device.pack([1.0]), "got 1"),
        (lambda device, x: device.pack([1.0] * 3), "got 3"),
        (lambda device, x: device.unpack(x, count=3), "expects 3"),
        (lambda device, x: device.pack([x, x]), "cannot be a tensor on parallel"),
        (lambda device, x: device.unpack(mp.tensor(1.0)), "on cpu"),
        (lambda device, x: mp.ParallelDevice(["cpu"] * 2).unpack(x), "cannot unpack"),
        (lambda device, x: device.pack([1, 2.0]), "float64 and int64"),
        (lambda device, x: mp.ParallelDevice([]), "one or more"),
        (lambda device, x: mp.ParallelDevice(["tpu"]), "tpu"),
        (lambda device, x: mp.all_reduce(mp.tensor(1.0)), "parallel device"),
        (lambda device, x: mp.all_reduce(x, "median"), "median"),
        (lambda device, x: mp.all_reduce(device.pack([[1], [1, 2]])), "one shape"),
        (lambda device, x: device.shard([1, 2, 3]), "2 equal parts"),
    ],
)
def test_invalid_uses_name_the_culprit(call, culprit):
    device = mp.ParallelDevice(["cpu", "cpu"])
    with pytest.raises(ValueError, match=culprit):
        call(device, device.pack([1.0, 2.0]))


def test_components_may_differ_in_shape(pair, way):
    x = pair.pack([[1.0, 3.0], [2.0, 4.0, 6.0]])
    means, gradients = way(mp.value_and_grad(lambda x: mp.mean(x) * 6))(x)

    assert (x.ndim, x.shape) == (1, (None,))
    assert [values(pair, means), values(pair, gradients)] == [[12, 24], [[3, 3], [2, 2, 2]]]
    assert pair.pack([1.0, [2.0]]).spec.shape is None


def test_printing_shows_each_members_value(pair):
    first, second = pair.members
    text = str(pair.pack([[1, 2], [3]]))
    assert f"{first}: tensor([1, 2]" in text
    assert f"{second}: tensor([3]" in text


def test_variables_on_three_devices_are_one_argument(devices):
    device, graph, variables = mp.ParallelDevice(devices), mp.Graph(), []
    for member in devices:
        with graph.scope(device=member):
            variables.append(graph.variable(np.float32, ()))
    add = mp.function(lambda packed: mp.add_n(device.unpack(packed)))
    session = mp.Session(graph)
    session.run([variable.assign(n + 1).node for n, variable in enumerate(variables)])

    assert session.run(add(device.pack(variables))) == 6.0
    assert add(device.pack([1.0, 2.0, 3.0])).item() == 6.0


def test_members_draw_their_own_random_numbers(pair, way):
    first, second = values(pair, way(mp.dropout)(pair.broadcast(np.ones(64)), 0.5))
    assert first != second


def test_loss_on_a_parallel_device_divides_by_the_global_batch_size(pair):
    losses = pair.shard([1.0, 2, 3, 4])
    for reduction in ("auto", "sum_over_batch_size"):
        with pytest.raises(ValueError, match="global batch size"):
            mp.reduce_loss(losses, reduction=reduction)
    assert values(pair, mp.all_reduce(mp.reduce_loss(losses, reduction="sum") / 4)) == [2.5, 2.5]


def test_data_parallel_training_follows_one_device(pair, way):
    random, optimizer = np.random.default_rng(0), mp.AdamW(mp.cosine_schedule(0.1, 5))
    x, labels, w = random.normal(size=(8, 3)), np.arange(8) % 4, random.normal(size=(3, 4))

    def train(w, x, labels, combine):
        @way
        def step(w, state, x, labels):
            gradient = mp.grad(lambda w: mp.cross_entropy(x @ w, labels, reduction="sum") / 8)(w)
            return optimizer.update(w, mp.clip_by_global_norm(combine(gradient), 0.1)[0], state)

        state = optimizer.init(w)
        for _ in range(3):
            w, state = step(w, state, x, labels)
        return w

    found = train(pair.broadcast(w), pair.shard(x), pair.shard(labels), mp.all_reduce)
    first, second = values(pair, found)
    assert first == second
    np.testing.assert_allclose(first, train(w, x, labels, mp.identity).numpy(), rtol=1e-9)
