"""Each Fisher matrix against the expectation that defines it, with SciPy's densities."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.flatten_util import ravel_pytree
from oracle import flat, gap
from scipy import special, stats

import orbigrad as og
from orbigrad.demos.network import apply_mlp, apply_scalar_mlp, compute_residual, init_layers


def predict_pair(params, x):
    return tuple(apply_mlp(params, x)[:2])


def enumerate_outcomes(kind, out):
    """Return observations, and their probabilities under the outputs `out`."""
    if kind == "gaussian":
        nodes, weights = np.polynomial.hermite_e.hermegauss(8)
        return out[0] + np.exp(out[1]) * nodes, weights / weights.sum()
    values = np.arange({"categorical": 3, "bernoulli": 2, "poisson": 80}[kind])
    return values, np.exp(compute_log_density(kind, out, values))


def compute_log_density(kind, out, y):
    if kind == "categorical":
        return special.log_softmax(out)[y]
    if kind == "bernoulli":
        return stats.bernoulli.logpmf(y, special.expit(out[0]))
    if kind == "poisson":
        return stats.poisson.logpmf(y, np.exp(out[0]))
    return stats.norm.logpdf(y, out[0], np.exp(out[1]))


def compute_scores(kind, out, y):
    """Return the score, by Richardson extrapolation of central differences."""

    def compute_central_difference(h):
        steps = h * np.eye(3)
        return np.array(
            [
                compute_log_density(kind, out + e, y) - compute_log_density(kind, out - e, y)
                for e in steps
            ]
        ) / (2 * h)

    return (4 * compute_central_difference(1e-3) - compute_central_difference(2e-3)) / 3


MODELS = {
    "categorical": apply_mlp,
    "bernoulli": apply_scalar_mlp,
    "poisson": apply_scalar_mlp,
    "gaussian": predict_pair,
}


@pytest.mark.parametrize("kind", MODELS)
def test_loss_fisher_and_step(rng, kind):
    params, x, y = init_layers((4, 8, 8, 3), rng), rng.normal(size=(6, 4)), rng.integers(2, size=6)
    weights = rng.uniform(size=6)
    problem = getattr(og.likelihoods, kind)(MODELS[kind], x, y, weights=weights)
    vector, unravel = ravel_pytree(params)
    derivatives = np.asarray(jax.jacrev(lambda v: apply_mlp(unravel(v), x))(vector))
    loss = gradient = fisher = 0
    for out, rows, observed, sample_weight in zip(
        np.asarray(apply_mlp(params, x)), derivatives, y, weights / weights.sum(), strict=True
    ):
        values, probabilities = enumerate_outcomes(kind, out)
        param_scores = rows.T @ compute_scores(kind, out, values)
        fisher += sample_weight * (param_scores * probabilities) @ param_scores.T
        gradient -= sample_weight * rows.T @ compute_scores(kind, out, observed)
        loss -= sample_weight * compute_log_density(kind, out, observed)
    assert problem.loss(params) == pytest.approx(loss, rel=1e-12)
    assert gap(og.fisher(problem, params), fisher) < 1e-9
    assert og.explain(problem, params).paths["params[1][0]"] == "factored"

    jacobian, residual = oracle.rows(compute_residual, params, x, y)
    total = fisher + 2 * jacobian.T @ jacobian + 0.01 * np.eye(len(vector))
    step = og.natural_gradient(
        problem + 2 * og.squares(compute_residual, x, y), params, og.Damped(0.01)
    )
    assert gap(step, np.linalg.solve(total, gradient + 2 * residual @ jacobian)) < 1e-8


def apply_affine(params, x):
    return x @ params["w"] + params["b"]


@pytest.mark.parametrize("column_count", [1, 30], ids=["tall", "wide"])
def test_a_true_class_of_tiny_probability(rng, column_count):
    x, y = rng.normal(size=(9, column_count)), np.arange(9) % 3
    problem = og.likelihoods.categorical(apply_affine, x, y)
    for probability in (1e-30, 1e-300):
        params = {"b": np.log([probability, 1, 0.5]), "w": np.zeros((column_count, 3))}
        p = special.softmax(params["b"])
        rows = [np.kron(np.append(1, row), np.eye(3)) for row in x]
        fisher = sum(row.T @ (np.diag(p) - np.outer(p, p)) @ row for row in rows) / 9
        gradient = sum((p - np.eye(3)[label]) @ row for row, label in zip(rows, y, strict=True)) / 9
        expected = np.linalg.solve(fisher + 1e-3 * np.eye(len(fisher)), gradient)
        assert gap(og.natural_gradient(problem, params, og.Damped(1e-3)), expected) < 1e-9
        assert og.fit(problem, params, steps=200).loss < np.log(3)


@pytest.mark.parametrize(("kind", "output"), [("bernoulli", 2000.0), ("poisson", -2000.0)])
def test_saturated_outputs(kind, output):
    problem = getattr(og.likelihoods, kind)(jnp.multiply, np.ones(2), np.array([0, 1]))
    step = og.natural_gradient(problem, output, og.Damped(0.1))
    assert step == pytest.approx(np.sign(output) * 5)
    assert og.fit(problem, output).params == pytest.approx(
        {"bernoulli": 0, "poisson": -np.log(2)}[kind], abs=1e-8
    )


def test_a_singular_metric_that_depends_on_the_outputs(rng):
    params, x, y = init_layers((4, 8, 3), rng), rng.normal(size=(5, 4)), rng.integers(3, size=5)

    def compute_metric(logits, *_):
        p = jax.nn.softmax(logits)
        return jnp.diag(p) - jnp.outer(p, p)

    general = og.objective(
        lambda p, x, _: apply_mlp(p, x),
        x,
        y,
        loss=lambda z, _, y: -jax.nn.log_softmax(z)[y],
        metric=compute_metric,
    )
    steps = [
        og.natural_gradient(p, params)
        for p in (general, og.likelihoods.categorical(apply_mlp, x, y))
    ]
    assert gap(*steps) < 1e-9


def test_the_gradient_outside_a_singular_metric_is_not_dropped_without_a_warning():
    problem = og.objective(lambda p: p, loss=jnp.sum, metric=lambda _: jnp.array([4.0, 0.0]))
    np.testing.assert_allclose(
        flat(og.natural_gradient(problem, np.ones(2), og.Damped(1))), [0.2, 1]
    )
    with pytest.warns(RuntimeWarning, match="where the metric vanishes"):
        np.testing.assert_allclose(og.natural_gradient(problem, np.ones(2)), [0.25, 0])
