import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from oracle import gap

import orbigrad as og
from orbigrad.demos.network import apply_mlp, init_layers


def test_closed_forms():
    def fn(a, x, power):
        return {"wave": jnp.sin(a * x).prod(), "powers": x**power, "constant": a}

    x = np.array([0.3, 0.5, 0.7])
    actual = og.laplacian(fn, 1)(2.0, x, power=3)
    assert gap(actual, {"wave": -12 * np.sin(2 * x).prod(), "powers": 6 * x, "constant": 0}) < 1e-14
    assert og.laplacian(jnp.exp)(1) == pytest.approx(np.e)
    assert og.laplacian(og.laplacian(lambda x: (x @ x) ** 2))(x) == pytest.approx(120)
    with pytest.raises(ValueError, match="position of the point"):
        og.laplacian(jnp.exp, 1)(1.0)


@pytest.mark.parametrize("activation", [jnp.sin, jax.nn.gelu, jax.nn.softplus, jax.nn.silu])
def test_the_step_is_that_of_the_hessian_and_stays_factored(rng, activation):
    params, x = init_layers((3, 32, 32, 2), rng), rng.normal(size=(9, 3))

    def model(params, x):
        return activation(apply_mlp(params, x)) * (1 - x @ x)

    def compute_hessian_trace(params, x):
        return jnp.trace(jax.hessian(model, 1)(params, x), axis1=1, axis2=2)

    problem = og.squares(og.laplacian(model, 1), x)
    expected = oracle.step(*oracle.rows(compute_hessian_trace, params, x), 1e-3)
    assert gap(og.natural_gradient(problem, params, og.Damped(1e-3)), expected) < 1e-9
    assert og.explain(problem, params).reasons["params[1][0]"].startswith("5 outer products")


def test_the_params_are_not_mistaken_for_the_point():
    def u(params, x):
        return jnp.sum(params**2) * x**3

    x, params = np.arange(3.0), np.ones(2)
    with pytest.raises(ValueError, match="Laplacian in the params"):
        og.squares(og.laplacian(u), x).loss(params)
    for argnums, expected in enumerate([4 * x**3, 12 * x]):
        (actual,) = og.squares(og.laplacian(u, argnums), x).outputs(params).values()
        np.testing.assert_allclose(actual, expected)


def trace_hessian(fn, x):
    """The oracle, for real and complex outputs."""
    hessian = jax.hessian(lambda x: jnp.stack([jnp.real(fn(x)), jnp.imag(fn(x))]))(x)
    real, imaginary = jnp.trace(hessian, axis1=-2, axis2=-1)
    return real + 1j * imaginary


def assert_matches_hessian(fn, x):
    actual, expected = jax.jit(lambda x: (og.laplacian(fn)(x), trace_hessian(fn, x)))(x)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10)


POINT = np.array([0.3, -0.5, 0.7])


def test_jitted_functions_are_not_replaced_by_name():
    def evaluate_all(x):
        outputs = []
        for name in ("sigmoid", "softplus", "silu", "sign", "inv", "solve", "slogdet", "log1p"):

            def body_fn(z):
                return jnp.sin(2 * z)

            body_fn.__name__ = name
            outputs.append(jax.jit(body_fn)(x))
        return jnp.stack(outputs)

    actual = og.laplacian(evaluate_all)(POINT)
    np.testing.assert_allclose(actual, np.tile(-4 * np.sin(2 * POINT), (8, 1)))


def make_custom_jvp(calls_itself):
    """Its rule is not the true derivative."""
    fn = jax.custom_jvp(jnp.tanh)
    primal_fn = fn if calls_itself else jnp.tanh
    fn.defjvp(lambda primals, tangents: (primal_fn(*primals), jnp.cos(*primals) * tangents[0]))
    return fn


def make_custom_vjp(calls_itself):
    fn = jax.custom_vjp(jnp.tanh)
    primal_fn = fn if calls_itself else jnp.tanh
    fn.defvjp(lambda x: (primal_fn(x), x), lambda x, g: (jnp.clip(jnp.cos(x) * g, -0.5, 0.5),))
    return fn


def make_matrix(x):
    return jnp.outer(x, jnp.sin(x)) + jnp.outer(jnp.sin(x), x) + jnp.diag(jnp.arange(4.0, 7.0))


def write_to_reference(x):
    reference = jax.new_ref(jnp.zeros(3))
    reference[...] = jnp.sin(x)
    reference[0] += x[1] ** 3
    return reference[...] ** 2


def make_scan(activation):
    return lambda x: lax.scan(lambda c, v: (activation(c * v + 1), c), 0.5, x)[1]


# Each maps a vector of 3 entries to another.
OPERATIONS = {
    "complex sign": lambda x: jnp.sign(x + 1j * x[::-1] ** 2 + 0.1j).real,
    "complex abs": lambda x: jnp.abs(jnp.exp(1j * x) + jnp.conj(x * (1 + 2j)) ** 2),
    "fft": lambda x: jnp.angle(jnp.fft.fft(jnp.exp(x)) + 1j),
    "interp": lambda x: jnp.interp(x, jnp.linspace(-2, 2, 6), jnp.arange(6.0) ** 2 * x[0]),
    "sort": lambda x: jnp.sort(x**2) * x[jnp.argsort(x)] + lax.top_k(x, 1)[0],
    "max": lambda x: jnp.maximum(x, x[0] ** 2) * jnp.max(x) + jnp.abs(x) + jnp.clip(x, 0, 0.5),
    "cumulative": lambda x: jnp.cumprod(x) + jnp.cumsum(x) * x.prod() + lax.cumlogsumexp(x),
    "scatter": lambda x: x.at[1].set(x[0] * x[2]).at[jnp.array([0, 0])].add(x[1:] ** 2),
    "activations": lambda x: jax.nn.softplus(x) * jax.nn.relu(x) + jax.nn.elu(x) + jax.nn.gelu(x),
    "softmax": lambda x: jax.nn.softmax(x) + jax.nn.logsumexp(x) + jax.nn.standardize(x),
    "binary": lambda x: jnp.arctan2(x, x[0] + 3) + (2 + x**2) ** x[1] + jnp.logaddexp(x, x[0]),
    "broadcast": lambda x: jnp.arange(1.0, 4.0) ** x[0] + jnp.arange(3.0) / (2 + x[1] ** 2),
    "constant": lambda x: x**2 * jnp.sqrt(jnp.floor(x) ** 2) + lax.stop_gradient(x) * jnp.sin(x),
    "selected zero": lambda x: (2 * jax.nn.relu(x)) ** 1.5 + jnp.sqrt(jnp.where(x > 0, x, 0)),
    "convolution": lambda x: jnp.convolve(x, jnp.sin(x), "same") + jnp.convolve(x, POINT, "same"),
    "cond": lambda x: lax.cond(x[0] > 0, jnp.sin, lambda v: v * v[0], x),
    "scan": make_scan(jnp.tanh),
    "remat": jax.checkpoint(lambda x: jnp.sin(x) * x[0]),
    "solve": lambda x: jnp.linalg.solve(make_matrix(x), x) + jnp.linalg.inv(make_matrix(x))[0],
    "eigh": lambda x: jnp.linalg.eigvalsh(make_matrix(x)) + jnp.linalg.slogdet(make_matrix(x))[1],
    "det": lambda x: jnp.linalg.cholesky(make_matrix(x))[2] * jnp.linalg.det(make_matrix(x)),
    "random": lambda x: x**3 * jax.random.normal(jax.random.key(0), (3,)),
    "custom_jvp": make_custom_jvp(calls_itself=True),
    "custom_jvp with its own primal": make_custom_jvp(calls_itself=False),
    "custom_jvp in scan": make_scan(make_custom_jvp(calls_itself=False)),
    "custom_vjp": make_custom_vjp(calls_itself=False),
    "complex custom_vjp": lambda x: make_custom_vjp(calls_itself=False)(x) * (1 + 2j * x),
    "reference": write_to_reference,
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_matches_hessian(name):
    assert_matches_hessian(lambda x: jnp.sin(OPERATIONS[name](x + x * x[0] / 4)), POINT)


@pytest.mark.parametrize("seed", range(6))
def test_random_composition_matches_hessian(seed):
    rng = np.random.default_rng(seed)
    excluded = ("complex custom_vjp", "selected zero")  # a complex output; NaN in jax.hessian
    names = rng.choice([name for name in OPERATIONS if name not in excluded], 3)
    weights = rng.normal(size=(3, 3, 3))

    def compose(x):
        for name, matrix in zip(names, weights, strict=True):
            x = OPERATIONS[name](jnp.tanh(matrix @ x)) + x
        return x

    assert_matches_hessian(compose, rng.normal(size=3))


def test_custom_vjp_that_calls_itself():
    """Only reverse mode can differentiate it, so `jax.hessian` raises."""
    sine = jax.custom_vjp(jnp.sin)
    sine.defvjp(lambda x: (sine(x), jnp.cos(x)), lambda cosine, g: (cosine * g,))
    np.testing.assert_allclose(og.laplacian(lambda x: sine(x) ** 2)(POINT), 2 * np.cos(2 * POINT))


def test_while_loop_and_python_control_flow():
    def square_twice(x):
        return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] ** 2), (0, x))[1]

    np.testing.assert_allclose(og.laplacian(square_twice)(POINT), 12 * POINT**2)
    assert og.laplacian(lambda x: x**3 if x > 0 else x)(2.0) == pytest.approx(12)


def test_pytree_point_keeps_dtypes():
    point = {"a": np.float32(0.5), "b": POINT.astype(np.float32)}
    actual = og.laplacian(lambda p: (p["a"] ** 2 * p["b"] ** 2, p["a"] > 0))(point)
    assert actual[0].dtype == np.float32
    np.testing.assert_allclose(actual[0], 2 * POINT**2 + 0.5, rtol=1e-6)
    assert not actual[1]


def test_inside_shard_map():
    mesh, spec = jax.make_mesh((1,), ("i",), (jax.sharding.AxisType.Auto,)), jax.P("i")
    fn = og.laplacian(lambda x: jnp.sin(x * POINT))
    actual = jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=spec, out_specs=spec))(POINT)
    np.testing.assert_allclose(actual, -(POINT**2) * np.sin(POINT**2))


@pytest.mark.parametrize(
    "activation",
    [jax.nn.softplus, jax.nn.relu, jax.nn.elu, jax.nn.softmax, make_custom_jvp(calls_itself=True)],
)
def test_hidden_activation_keeps_d_plus_2_streams(rng, activation):
    def model(params, x):
        for weights in params:
            x = activation(x @ weights)
        return jnp.sum(x * x)

    params = [rng.normal(size=shape) for shape in ((3, 32), (32, 32), (32, 32))]
    problem = og.squares(og.laplacian(model, 1), rng.normal(size=(9, 3)))
    assert og.explain(problem, params).reasons["params[2]"].startswith("5 outer products")
