"""`noise` weights the fit, and standard errors describe the estimator that `fit` computes."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import linear
from scipy.optimize import curve_fit

import orbigrad as og

X = np.linspace(0, 1, 20)
NOISE = np.tile([0.01, 1.0], 10)
Y = 2 * np.exp(-X) + NOISE * np.random.default_rng(0).normal(size=20)


def exponential(p, x, y):
    return p[0] * jnp.exp(-p[1] * x) - y


def compute_sandwich_errors(design, precisions, variances, decay=0.0):
    """For the minimiser of ½Σ precision·(design·p − y)² + ½·decay·‖p‖², with Var y = variances."""
    hessian = design.T * precisions @ design + decay * np.eye(design.shape[1])
    influence = np.linalg.pinv(hessian, hermitian=True) @ (design.T * precisions)
    return np.sqrt(influence**2 @ variances)


def test_noise_gives_the_fit_and_errors_of_curve_fit():
    expected, covariance = curve_fit(
        lambda x, a, k: a * np.exp(-k * x), X, Y, sigma=NOISE, absolute_sigma=True, ftol=1e-14
    )
    problem = og.squares(exponential, X, Y, noise=NOISE)
    params = og.fit(problem, np.ones(2)).params
    assert_allclose(params, expected, rtol=1e-7)
    errors = og.diagnose(problem, params).standard_errors
    assert_allclose(errors, np.sqrt(np.diag(covariance)), rtol=1e-5)
    assert_allclose(problem.outputs(params)["exponential"], exponential(params, X, Y), atol=1e-14)


@pytest.mark.parametrize("shape", [(), (3,), (1, 3), (4,), (4, 1), (4, 3)])
@pytest.mark.parametrize("factor", [1.0, 1 + 2j])
def test_noise_for_samples_and_outputs(rng, shape, factor):
    values, noise = factor * rng.normal(size=(4, 3)), rng.uniform(1, 2, shape)
    standardized = values / (noise[:, None] if shape == (4,) else noise)
    problem = og.squares(lambda p, y: p * y, values, noise=noise, reduction="sum")
    assert_allclose(problem.losses(1.0)["squares"], np.sum(np.abs(standardized) ** 2) / 2)


def test_noise_without_data():
    prior = og.squares(lambda p: p, noise=[1.0, 2.0], name="prior")
    assert prior.outputs(np.ones(2))["prior"].shape == (2,)
    assert_allclose(og.diagnose(prior, np.zeros(2)).standard_errors, [1, 2])
    with pytest.raises(ValueError, match="noise has 2 entries for a sample with 3 outputs"):
        prior.loss(np.ones(3))


def test_minibatches_index_the_noise(rng):
    x, noise = rng.normal(size=(200, 2)), np.tile([1e-3, 1e3], 100)
    problem = og.squares(linear, x, x @ [1.0, 2.0] + noise * rng.normal(size=200), noise=noise)
    assert_allclose(
        og.fit(problem, np.zeros(2), batch_size=40, steps=150).params, [1, 2], rtol=0.01
    )


@pytest.mark.parametrize("decay", [0.0, 3.0])
def test_errors_follow_term_weights_sample_weights_and_decay(rng, decay):
    first, second = rng.normal(size=(9, 3)) * [1, 1e3, 1e-3], rng.normal(size=(5, 3))
    weights, noise = np.arange(5.0), rng.uniform(1, 2, 5)
    problem = (
        0.3 * og.squares(jnp.dot, first, noise=0.1)
        + 7 * og.squares(jnp.dot, second, noise=noise, weights=weights, reduction="sum")
        + 2 * og.squares(lambda p: p, name="penalty")
        + og.decay(decay)
    )
    expected = compute_sandwich_errors(
        np.vstack([first, second, np.eye(3)]),
        np.concatenate([np.full(9, 0.3 / 9 / 0.1**2), 7 * weights / noise**2, np.full(3, 2)]),
        np.concatenate([np.full(9, 0.1**2), noise**2, np.zeros(3)]),
        decay,
    )
    assert_allclose(og.diagnose(problem, np.zeros(3)).standard_errors, expected, rtol=1e-8)


@pytest.mark.parametrize("decay", [0.0, 0.5])
@pytest.mark.parametrize("sample_count", [3, 9])
def test_unidentifiable_params_have_infinite_errors(rng, decay, sample_count):
    design = rng.normal(size=(sample_count, 3))[:, [0, 1, 2, 2, 2]] * [1, 1, 1, 2, 0]
    weights = rng.uniform(1, 2, sample_count)
    problem = og.squares(jnp.dot, design, noise=1, weights=weights, reduction="sum")
    expected = compute_sandwich_errors(design, weights, np.ones(sample_count), decay)
    errors = og.diagnose(problem + og.decay(decay), np.zeros(5)).standard_errors
    assert_allclose(errors, [*expected[:2], np.inf, np.inf, np.inf])


@pytest.mark.parametrize("kind", ["given noise", "estimated noise", "likelihood"])
def test_errors_match_the_scatter_of_repeated_fits(rng, kind):
    design, truth = rng.normal(size=(100, 2)), np.array([0.8, -0.5])

    def draw_problem():
        if kind == "likelihood":
            counts = rng.poisson(np.exp(design @ truth))
            return 3 * og.likelihoods.poisson(jnp.dot, design, counts) + og.decay(1.0)
        y = design @ truth + 0.1 * rng.normal(size=100)
        if kind == "given noise":
            return og.squares(linear, design, y, noise=0.1) + og.decay(100.0)
        return og.squares(linear, design, y) + og.decay(1.0)

    problems = [draw_problem() for _ in range(200)]
    estimates = [og.fit(problem, truth).params for problem in problems]
    errors = [og.diagnose(problems[index], estimates[index]).standard_errors for index in range(10)]
    assert_allclose(np.mean(errors, axis=0), np.std(estimates, axis=0), rtol=0.15)


def test_likelihood_weights_are_frequencies(rng):
    x, repeats, params = rng.normal(size=(6, 2)), np.arange(6), np.array([0.3, -0.2])
    problem = og.likelihoods.poisson(jnp.dot, x, np.ones(6), weights=repeats)
    information = x.T * (repeats * np.exp(x @ params)) @ x
    errors = og.diagnose(problem, params).standard_errors
    assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(information))))


def test_frozen_params_are_constants():
    problem = og.squares(lambda p, x: p["slope"] * x + p["offset"], X, noise=1)
    trainable = {"slope": True, "offset": False}
    errors = og.diagnose(
        problem, {"slope": 1.0, "offset": 0.0}, trainable=trainable
    ).standard_errors
    assert (errors["slope"], errors["offset"]) == pytest.approx((1 / np.linalg.norm(X), 0))
