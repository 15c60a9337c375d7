"""Gradients of Python functions, each run op by op and traced."""

import tracemalloc

import numpy as np
import pytest

import millpond.engine as mp

X = np.array([[1, 2, 3], [-5, -4, -3], [2, 0, -1]], np.float32)
A, B = np.array([[1.0, 2], [3, 4]]), np.array([[0.5, -1], [1, 1]])
ONE = np.float64(1)


@pytest.fixture(params=["eager", "traced outside", "traced inside"])
def value_and_grad(request):
    def differentiate(function, argnums=0):
        inner = mp.function(function) if request.param == "traced inside" else function
        both = mp.value_and_grad(inner, argnums)
        both = mp.function(both) if request.param == "traced outside" else both
        return lambda *args: mp.tree_map(lambda x: x.tolist(), both(*args))

    return differentiate


@mp.custom_gradient
def exp_passing_through(x):
    return mp.exp(x), lambda upstream: upstream


def test_custom_gradient_replaces_the_rule(value_and_grad):
    assert value_and_grad(exp_passing_through)(ONE) == (pytest.approx(np.e), 1)


def test_custom_gradient_survives_in_a_saved_graph():
    graph = mp.Graph()
    y = exp_passing_through(graph.constant(1.0, name="x"))
    loaded = mp.Graph.from_bytes(graph.to_bytes())
    assert mp.Session(loaded).run(mp.gradients(loaded[y.name], "x:0")) == [1]


def test_custom_rule_may_use_residuals_give_none_and_call_its_own_function(value_and_grad):
    @mp.custom_gradient
    def scaled_exp(x, scale):
        return mp.exp(x) * scale, lambda upstream: (upstream * scaled_exp(x, scale), None)

    assert value_and_grad(scaled_exp, (0, 1))(ONE * 0, ONE * 3) == (3, (3, None))
    assert value_and_grad(mp.grad(scaled_exp))(ONE * 0, ONE * 3) == (3, 3)


def test_custom_gradient_refuses_to_lose_a_closed_over_parameter():
    def loss(w):
        return mp.custom_gradient(lambda x: (x * w, lambda upstream: upstream))(2.0)

    with pytest.raises(ValueError, match="closes over"):
        mp.grad(loss)(3.0)


def test_identity_n_gives_none_to_the_unused_input(value_and_grad):
    assert value_and_grad(lambda pair: mp.identity_n(pair)[1])([ONE, ONE]) == (1, [None, 1])


def test_relu_has_no_gradient_at_zero(value_and_grad):
    assert value_and_grad(mp.relu)(X)[1] == [[1, 1, 1], [0, 0, 0], [1, 0, 0]]


def test_sparse_softmax_cross_entropy(value_and_grad):
    both = value_and_grad(mp.sparse_softmax_cross_entropy, (0, 1))
    losses, (gradient, by_labels) = both(X, np.array([1, 0, 1]))

    expected = [[0.09, -0.7553, 0.6652], [-0.91, 0.2447, 0.6652], [0.8438, -0.8858, 0.042]]
    np.testing.assert_allclose(losses, [1.4076, 2.4076, 2.1698], atol=1e-4)
    np.testing.assert_allclose(gradient, expected, atol=1e-4)
    assert by_labels is None
    assert both(np.float32([[1000, 0]]), np.array([0])) == ([0], ([[0, 0]], None))
    for label in (3, -1):
        with pytest.raises(ValueError, match=f"label {label}"):
            both(X, np.array([1, label, 1]))


def test_bias_add(value_and_grad):
    _, gradients = value_and_grad(mp.bias_add, (0, 1))(A, np.array([2.0, 3]))
    assert gradients == ([[1, 1], [1, 1]], [2, 2])


def test_matrix_product_is_the_same_both_ways(value_and_grad):
    assert value_and_grad(lambda a: a @ a)(A)[0] == [[7, 10], [15, 22]]


def test_gradients_are_nested_like_the_parameters(value_and_grad):
    parameters = {"layers": [{"w": ONE * 2}, (ONE * 3, None)], "count": np.int64(4)}
    _, found = value_and_grad(lambda p: p["layers"][0]["w"] * p["layers"][1][0] * p["count"])(
        parameters
    )
    assert found == {"layers": [{"w": 12}, (8, None)], "count": None}


@pytest.mark.parametrize("convert", [lambda rows: rows, mp.tensor])
def test_tensors_in_nested_lists_keep_their_gradients(value_and_grad, convert):
    both = value_and_grad(lambda x: mp.sum(convert([[x, 1.0], [x * x, x]])))
    assert both(ONE * 3) == (16, 8)


def test_gradients_of_any_order():
    function = mp.sin
    for expected in (np.cos(1), -np.sin(1), -np.cos(1), np.sin(1)):
        function = mp.grad(function)
        assert float(function(1.0)) == float(mp.function(function)(ONE)) == pytest.approx(expected)


def test_nested_gradients_keep_their_variables_apart(value_and_grad):
    assert value_and_grad(lambda x: x * mp.grad(lambda y: x + y)(x))(ONE) == (1, 1)


def test_stop_gradient_and_vjp():
    value, (gradient,) = mp.vjp(lambda x: x * mp.stop_gradient(x), [A], B)
    assert (value.tolist(), gradient.tolist()) == ((A * A).tolist(), (A * B).tolist())


def test_integers_have_no_gradient():
    with pytest.raises(TypeError, match="int64"):
        mp.grad(mp.square)(3)


@pytest.mark.parametrize("wrap", [lambda f: f, mp.function])
def test_numerical_gradient(wrap):
    a = A.astype(np.float32)
    by_a = mp.numerical_gradient(wrap(mp.matmul), a, B)

    np.testing.assert_allclose(by_a.numpy(), [[-0.5, 2], [-0.5, 2]], atol=1e-8, strict=True)
    assert a.tolist() == A.tolist()
    assert float(mp.numerical_gradient(wrap(mp.multiply), 2, 7)) == pytest.approx(7)


def test_numerical_step_is_relative_except_at_zero():
    seen = []
    mp.numerical_gradient(lambda x: seen.append(x.tolist()) or x, np.array([0.0, -100]))
    np.testing.assert_allclose(seen, [[1e-4, -100], [-1e-4, -100], [0, -99.99], [0, -100.01]])


def test_checker_catches_a_wrong_rule():
    with pytest.raises(AssertionError, match="argument 0"):
        mp.check_gradients(exp_passing_through, 1.0)


def test_recomputation_gives_the_same_gradients_to_arguments_and_closures(value_and_grad):
    def model(x, w, wrap):
        layer = wrap(lambda h: {"h": mp.dropout(mp.tanh(h @ w), 0.3)})
        return layer(layer(x)["h"])["h"]

    found = []
    for wrap in (lambda f: f, mp.recompute):
        mp.set_seed(0)
        found.append(value_and_grad(model, (0, 1))(A, B, wrap)[1])
    np.testing.assert_allclose(*found)
    mp.check_gradients(mp.grad(mp.recompute(lambda x: mp.sin(x) * x)), A)


@pytest.mark.parametrize("trace", [lambda f: f, mp.function])
def test_recomputation_saves_memory(trace):
    def block(x):
        for _ in range(8):
            x = mp.sin(x)
        return x

    def peak(wrap):
        def model(x):
            for _ in range(8):
                x = wrap(block)(x)
            return x.sum()

        tracemalloc.start()
        try:
            trace(mp.value_and_grad(model))(np.ones(20_000))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    mp.function(mp.grad(block))(np.ones(20_000))  # so that imports and compiling are not counted
    assert peak(mp.recompute) < 0.5 * peak(lambda f: f)


def test_user_registers_an_op_a_kernel_and_a_gradient():
    cube = mp.register_op(mp.Op("test_cube", lambda x: x**3))
    with pytest.raises(KeyError, match="test_cube"):
        mp.grad(lambda x: mp.apply(cube, x))(2.0)
    runs = []

    @mp.register_gradient("test_cube")
    def gradient(call, upstream):
        return [upstream * 3 * call.inputs[0] ** 2]

    @mp.kernel(cube, "cpu")
    def bind(inputs, outputs):
        if inputs[0].ndim:
            return lambda: runs.append(np.power(inputs[0], 3, out=outputs[0]).tolist())
        return None

    both = mp.function(mp.value_and_grad(lambda x: mp.apply("test_cube", x)))
    assert [each.tolist() for each in (*both(np.array([2.0])), *both(ONE))] == [[8], [12], 1, 3]
    assert runs == [[8]]
    for again in (
        lambda: mp.register_op(mp.Op("test_cube", np.abs)),
        lambda: mp.kernel(cube, "cpu")(bind),
        lambda: mp.register_gradient(cube)(lambda call, upstream: [None]),
    ):
        with pytest.raises(ValueError, match="test_cube"):
            again()
