"""Removable singularities of derivatives, and samples of weight 0."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

import orbigrad as og

DOSES = np.array([0.0, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0])


def compute_finite_differences(problem, params, step=1e-7):
    def evaluate(p):
        return np.ravel(*problem.outputs(p).values())

    shifts = step * np.eye(len(params))
    return np.stack([evaluate(params + h) - evaluate(params - h) for h in shifts], 1) / (2 * step)


def hill(p, x):
    return 1 / (1 + (x / p[0]) ** p[1])


def test_hill_curve_with_zero_dose_matches_scipy(rng):
    y = hill([2.0, 0.8], DOSES) + 0.01 * rng.normal(size=len(DOSES))
    start = np.array([1.0, 0.8])
    expected = scipy.optimize.least_squares(lambda p: hill(p, DOSES) - y, start, xtol=1e-14).x
    result = og.fit(og.squares(lambda p, x, y: hill(p, x) - y, DOSES, y), start)
    assert result.status == "converged"
    np.testing.assert_allclose(result.params, expected, rtol=1e-5)


def integrate_hill(p, x):
    return lax.scan(lambda y, _: (y + 0.1 * hill(p, y) * x, None), x * p[0], length=3)[0]


def iterate_sqrt(p, x):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, jnp.sqrt(s[1] * p[0])), (0, x))[
        1
    ]


def matern(p, x):
    distance = jnp.linalg.norm(p - jnp.array([1.0, 0.75]) - x)
    return (1 + distance) * jnp.exp(-distance)


REMOVABLE = {
    "hill": hill,
    "hill_inverted": lambda p, x: 1 / (1 + (p[0] / x) ** p[1]),
    "negative_exponent": lambda p, x: 1 / (1 + (x / p[0]) ** -p[1]),
    "log_logistic": lambda p, x: 1 / (1 + jnp.exp(p[1] * (jnp.log(x) - jnp.log(p[0])))),
    "sigmoid_of_log": lambda p, x: jax.nn.sigmoid(p[1] * jnp.log(x / p[0])),
    "weibull": lambda p, x: jnp.exp(-((p[0] * x) ** p[1])),
    "sqrt": lambda p, x: jnp.sqrt(p[0] * x) + jnp.cbrt(jnp.sqrt(p[1] * x)),
    "complex_sqrt": lambda p, x: jnp.sqrt((p[0] + 1j * p[1]) * x).imag,
    "norm": lambda p, x: jnp.linalg.norm(p * x),
    "norm_of_product": lambda p, x: jnp.linalg.norm(jnp.outer(p, p) @ jnp.array([x, 2 * x])),
    "arrhenius": lambda p, x: p[1] * jnp.exp(-p[0] / x),
    "entropy": lambda p, x: jnp.where(x > 0, p[0] * x * jnp.log(p[1] * x), 0),
    "xlogy": lambda p, x: jax.scipy.special.xlogy(p[0] * x, p[1] * x),
    "broadcast_xlogy": lambda p, x: (
        jax.scipy.special.xlogy(x, p * x) + jnp.logaddexp(0.0, p[0] * jnp.log(p * x))
    ),
    "unused_branch": lambda p, x: jnp.where(x > 2, p[1] * jnp.sqrt(x - 2 * p[0]), p[1]),
    "unused_product": lambda p, x: jnp.where(x > 0, p @ jnp.stack([jnp.log(p[0] * x), x]), 0),
    "hypot": lambda p, x: jnp.hypot(p[0] * x, p[1] * x),
    "incomplete_gamma": lambda p, x: jax.scipy.special.gammainc(p[1], p[0] * x),
    "unused_pole": lambda p, x: jnp.where(x > 2, p[1] / (x - p[0]), p[1]),
    "sinc": lambda p, x: jnp.where(x == 0, p[1], p[1] * jnp.sin(p[0] * x) / (p[0] * x)),
    "threshold": lambda p, x: jnp.maximum(x - 2 * p[0], 0) ** p[1],
    "relu": lambda p, x: jnp.sqrt(jax.nn.relu(x - 2 * p[0])) * p[1],
    "overflow": lambda p, x: p[1] / (1 + jnp.exp(40 * p[0] * x)),
    "angle": lambda p, x: jnp.arctan2(p[0] * x, p[1] * x),
    "arccos": lambda p, x: jnp.arccos(jnp.exp(-p[0] * x)) * p[1],
    "matern": matern,
    "scan": integrate_hill,
    "while_loop": iterate_sqrt,
    "cond": lambda p, x: lax.cond(x < 5, lambda: hill(p, x), lambda: p[0] * x),
}


@pytest.mark.parametrize("name", REMOVABLE)
def test_removable_singularity_has_true_derivative(name):
    problem, params = og.squares(REMOVABLE[name], DOSES, reduction="sum"), np.array([1.0, 0.75])
    jacobian = compute_finite_differences(problem, params)
    (change,) = og.pushforward(problem, params, params).values()
    np.testing.assert_allclose(change.ravel(), jacobian @ params, atol=1e-6)
    np.testing.assert_allclose(og.fisher(problem, params), jacobian.T @ jacobian, 1e-5, 1e-6)


def test_loss_gradient_and_hessian_are_finite():
    problem, params = og.squares(hill, DOSES, reduction="sum"), jnp.array([2.0, 0.8])

    def compute_loss(p):
        return jnp.sum(hill(p, DOSES[1:]) ** 2) / 2

    for differentiate in (jax.grad, jax.hessian):
        expected = jax.jit(differentiate(compute_loss))(params)
        np.testing.assert_allclose(differentiate(problem.loss)(params), expected, rtol=1e-12)


def test_nan_output_has_nan_gradient():
    problem = og.squares(lambda p, x: jnp.sqrt(x - p), DOSES)
    assert np.isnan(jax.jit(jax.grad(problem.loss))(0.5))


@settings(max_examples=25)
@given(st.floats(0.1, 10), st.floats(0.1, 3))
def test_hill_pushforward_matches_closed_form(scale, exponent):
    power = (DOSES / scale) ** exponent
    expected = exponent * power / scale / (1 + power) ** 2
    params, tangent = np.array([scale, exponent]), np.array([1.0, 0.0])
    actual = og.pushforward(og.squares(hill, DOSES), params, tangent)["hill"]
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, x: jnp.sqrt(jnp.abs(x - p[0])),
        lambda p, x: jnp.sqrt(jnp.abs(x - p[0])) ** 2,  # finite, but not 0
        lambda p, x: 1 / (1 + 2 / (x - p[0])),  # likewise
    ],
)
def test_infinite_derivative_names_term_and_sample(fn):
    problem = og.squares(fn, DOSES, name="decay_curve")
    with pytest.raises(FloatingPointError, match="'decay_curve', sample 3"):
        og.natural_gradient(problem, np.array([1.0]))


def test_normalised_layer_stays_factored(rng):
    def normalise(weight, x):
        return jnp.linalg.norm(weight @ x) - 1

    weight, x = rng.normal(size=(40, 40)), rng.normal(size=(6, 40))
    x[2] = 0
    problem = og.squares(normalise, x, reduction="sum")
    assert "factored" in str(og.explain(problem, weight))
    h = x @ weight.T
    h /= np.maximum(np.linalg.norm(h, axis=1, keepdims=True), 1e-300)
    np.testing.assert_allclose(og.gram(problem, weight), (h @ h.T) * (x @ x.T), atol=1e-10)


def log_model(p, x, y):
    return p[0] * jnp.log(x) + jnp.sqrt(x - p[1]) - y


@pytest.fixture
def weighted_and_clean(rng):
    x = np.linspace(1, 5, 400)
    y = log_model([2.0, 0.5], x, 0) + 0.01 * rng.normal(size=400)
    weights = np.ones(400)
    x[:3], weights[:3] = [-1.0, 0.0, 0.25], 0  # NaN, infinite, and an infinite derivative
    return og.squares(log_model, x, y, weights=weights), og.squares(log_model, x[3:], y[3:])


def test_zero_weight_sample_is_ignored(weighted_and_clean):
    params = jnp.array([1.0, 0.25])
    for compute in (
        lambda problem: problem.loss(params),
        lambda problem: jax.grad(problem.loss)(params),
        lambda problem: og.natural_gradient(problem, params),
        lambda problem: og.fit(problem, params).params,
        lambda problem: og.diagnose(problem, params).rank,
    ):
        np.testing.assert_allclose(*map(compute, weighted_and_clean), rtol=1e-7)
    outputs = weighted_and_clean[0].outputs(params)["log_model"]
    assert np.isnan(outputs[0])
    assert np.isfinite(outputs[2:]).all()


def test_zero_weight_sample_is_ignored_when_streamed(rng):
    def predict(p, x):
        return jnp.sum(jnp.tanh(p * jnp.log(x))) + jnp.log(x)

    x, params = rng.uniform(1, 2, 4000), rng.normal(size=30)
    x[7] = -1
    problem = og.squares(predict, x, weights=1.0 * (x > 0))
    actual = og.natural_gradient(problem, params, og.Damped(1e-2), memory="1 MB")
    expected = og.natural_gradient(og.squares(predict, x[x > 0]), params, og.Damped(1e-2))
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)


def test_error_skips_zero_weight_samples():
    problem = og.squares(lambda p, x: p * jnp.log(x), [-1.0, 1.0, -1.0], weights=[0, 1, 1])
    with pytest.raises(ValueError, match="sample 2"):
        og.natural_gradient(problem, 1.0)
