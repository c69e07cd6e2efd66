"""Functions that raise at run time, have effects, or support only reverse mode."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
import scipy.integrate
from jax import lax

import orbigrad as og

TIMES, RATES = np.linspace(0.5, 10, 20), np.array([1.1, 0.4, 0.4, 0.1])


def lotka_volterra(_t, y, p):
    return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])


def solve(p, initial):
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lotka_volterra),
        diffrax.Tsit5(),
        *(0.0, 10.0, 0.1, initial, p),
        saveat=diffrax.SaveAt(ts=TIMES),
        stepsize_controller=diffrax.PIDController(1e-8, 1e-8),
    ).ys


def solve_with_scipy(p, initial):
    def field(_t, y):
        return [p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]]

    return scipy.integrate.solve_ivp(
        field, (0, 10), initial, "DOP853", TIMES, rtol=1e-12, atol=1e-12
    ).y.T


def trajectory_error(p, initial, observed):
    return solve(p, initial) - observed


@pytest.fixture
def predator_prey():
    initial = np.array([10.0, 5.0])
    return og.squares(trajectory_error, initial[None], solve_with_scipy(RATES, initial)[None])


def test_diffrax_fit_continues_after_solver_failure(predator_prey, capfd):
    result = og.fit(predator_prey, np.ones(4))
    assert result.loss < 0.5 * predator_prey.loss(np.ones(4))
    assert not capfd.readouterr().err
    with pytest.raises(ValueError, match=r"sample 0.*maximum number of solver steps"):
        og.fit(predator_prey, np.array([1e5, -1.0, 1.0, 1.0]))


def test_diffrax_pushforward(predator_prey):
    tangent, step = np.array([1.0, -0.5, 0.2, 0.1]), 1e-6
    upper, lower = (solve_with_scipy(RATES + h * tangent, [10, 5]) for h in (step, -step))
    actual = og.pushforward(predator_prey, RATES, tangent)["trajectory_error"][0]
    np.testing.assert_allclose(actual, (upper - lower) / (2 * step), atol=1e-3)


@jax.custom_vjp
def cube(value):
    return value**3


def pull_back_cube(value, cotangent):
    """A pullback that cannot be transposed, like that of Diffrax's default adjoint."""
    state = lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * value), (0, cotangent))
    return (3 * state[1],)


cube.defvjp(lambda value: (value**3, value), pull_back_cube)


def test_reverse_only_function_is_streamed(rng):
    x, params = rng.normal(size=(4000, 30)), rng.normal(size=30) / 5
    problem = og.squares(lambda p, x: cube(x @ p), x)
    assert "in chunks" in str(og.explain(problem, params, memory="1 MB"))
    actual = og.natural_gradient(problem, params, og.Damped(1e-9), memory="1 MB")
    np.testing.assert_allclose(actual, params / 3, rtol=1e-6)


def check_positive(value):
    return eqx.error_if(value, value <= 0, "rate must be positive")


def raise_unless_positive(value):
    if np.any(np.asarray(value) <= 0):
        raise ArithmeticError("rate must be positive")
    return np.asarray(value)


def create_callback(vmap_method):
    @jax.custom_jvp
    def call(value):
        shape = jax.ShapeDtypeStruct((), value.dtype)
        return jax.pure_callback(raise_unless_positive, shape, value, vmap_method=vmap_method)

    call.defjvp(lambda primals, tangents: (call(*primals), *tangents))
    return call


@jax.custom_vjp
def check_in_custom_vjp(value):
    return check_positive(value)


check_in_custom_vjp.defvjp(lambda x: (check_positive(x), None), lambda _, g: (g,))

CHECKS = {
    "error_if": check_positive,
    "scan": lambda x: lax.scan(lambda c, _: (check_positive(c), None), x, length=2)[0],
    "custom_vjp": check_in_custom_vjp,
    "callback": create_callback("sequential"),
    "vectorised_callback": create_callback("expand_dims"),
}


@pytest.mark.parametrize("name", CHECKS)
def test_failing_trial_is_rejected(name, capfd):
    x = np.array([1.0, 2.0, 3.0])
    # The Gauss-Newton step from 1 ends at −3.6, where `abs` would hide a missed failure.
    problem = og.squares(lambda p, x: jnp.log(jnp.abs(CHECKS[name](p * x)) / (0.01 * x)), x)
    np.testing.assert_allclose(og.fit(problem, 1.0).params, 0.01, rtol=1e-8)
    np.testing.assert_allclose(jax.grad(problem.loss)(1.0), np.log(100), rtol=1e-12)
    with pytest.raises(ValueError, match=r"sample 0.*rate must be positive"):
        og.fit(problem, -1.0)
    assert not capfd.readouterr().err


def test_only_failing_sample_is_nan():
    problem = og.squares(lambda p, x: check_positive(p * x), [1.0, -1.0, 2.0], name="rate")
    np.testing.assert_array_equal(problem.outputs(1.0)["rate"], [1, np.nan, 2])
    with pytest.raises(ValueError, match=r"'rate', sample 1.*rate must be positive"):
        problem.loss(1.0)


def test_lineax_failure_is_reported():
    def solve_linear(p, x):
        matrix = jnp.array([[p, 1.0], [1.0, x]])
        return lineax.linear_solve(lineax.MatrixLinearOperator(matrix), jnp.arange(2.0)).value

    problem = og.squares(solve_linear, [2.0, 1.0], reduction="sum")
    assert np.isnan(problem.outputs(1.0)["solve_linear"]).all(1).tolist() == [False, True]
    # The solution is (−1, p) / (p·x − 1).
    np.testing.assert_allclose(og.fisher(problem, 2.0), [[5 / 81 + 2]])


def accumulate(p, x):
    total = jax.new_ref(jnp.zeros_like(x))
    total[...] += p[0] * x
    total[...] += p[1] * x**2
    return total[...] - 1


def accumulate_in_scan(p, x):
    total = jax.new_ref(jnp.zeros_like(x))

    def body_fn(power, coefficient):
        total[...] += coefficient * power
        return power * x, None

    lax.scan(body_fn, x, p)
    return jax.freeze(total) - 1


def accumulate_in_jit(p, x):
    total = jax.new_ref(p[0] * x)
    jax.jit(lambda ref, value: jax.ref.addupdate(ref, (), value))(total, p[1] * x**2)
    return jnp.sqrt(total[...] ** 2) - 1


def store_params(p, x):
    stored = jax.new_ref(jnp.zeros_like(p))
    stored[...] = p
    return stored[...] @ jnp.stack([x, x**2]) - 1


@pytest.mark.parametrize("fn", [accumulate, accumulate_in_scan, accumulate_in_jit, store_params])
def test_writes_to_refs_reach_the_jacobian(fn):
    x, params = np.linspace(0.5, 2, 5), np.array([0.3, 0.7])
    expected = params - np.linalg.lstsq(np.stack([x, x**2], 1), np.ones(5))[0]
    np.testing.assert_allclose(og.natural_gradient(og.squares(fn, x), params), expected)


def test_debug_callback_runs_in_the_jacobian():
    seen = []

    def predict(p, x):
        jax.debug.callback(lambda x, p: seen.append(float(x)), x, p)
        return p @ jnp.stack([x, x])

    og.fisher(og.squares(predict, [1.0, 2.0]), np.ones(2))
    jax.effects_barrier()
    assert set(seen) == {1.0, 2.0}
