import jax
import jax.numpy as jnp
import nist
import numpy as np
import oracle
import pytest
from oracle import flat, gap

import orbigrad as og
from orbigrad.demos.network import apply_scalar_mlp, compute_residual, init_layers


@pytest.mark.parametrize("shape", [(30, 50), (50, 30)])
def test_rank_spectrum_and_kernel(rng, shape):
    values = np.logspace(0, -10, 20)
    matrix = oracle.with_spectrum(rng, shape, values)
    found = og.diagnose(og.squares(jnp.dot, matrix, reduction="sum"), np.ones(shape[1]))
    assert (found.rank, found.rank_drops) == (20, False)
    np.testing.assert_allclose(found.singular_values[:20], values, rtol=1e-5)
    assert found.redundant["params"] == pytest.approx(shape[1] - 20, abs=1e-3)
    kernel = np.array(found.redundant_directions(4))
    np.testing.assert_allclose(kernel @ kernel.T, np.eye(4), atol=1e-9)
    np.testing.assert_allclose(kernel @ matrix.T, 0, atol=1e-13)


def product(p, x, y):
    return p["a"] * p["b"] * x + p["c"] - y


def test_a_product_is_not_identifiable(rng):
    x = rng.normal(size=20)
    y = 6 * x + rng.normal(size=20)
    (slope, offset), covariance = np.polyfit(x, y, 1, cov=True)
    problem = og.squares(product, x, y)
    found = og.diagnose(problem, {"a": 2.0, "b": slope / 2, "c": offset})
    errors = found.standard_errors
    assert (errors["a"], errors["b"]) == (np.inf, np.inf)
    assert errors["c"] == pytest.approx(covariance[1, 1] ** 0.5)
    assert list(found.redundant) == ["params['a']", "params['b']"]
    assert "Not identifiable" in repr(found)
    assert not found.rank_drops

    at_zero = og.diagnose(problem, {"a": 0.0, "b": 0.0, "c": 0.0})
    assert (at_zero.rank, at_zero.nearby_rank) == (1, 2)
    assert "singular point" not in repr(at_zero)


def test_dead_and_equal_units_lower_the_rank(rng):
    (w, b), (v, c) = params = init_layers((2, 3, 1), rng)
    problem = og.squares(apply_scalar_mlp, 2 * rng.normal(size=(60, 2)))
    dead = [(w, b), (v.at[0].set(0), c)]
    equal = [(w.at[:, 0].set(w[:, 1]), b.at[0].set(b[1])), (v, c)]
    ranks = [
        (d.rank, d.rank_drops) for d in (og.diagnose(problem, p) for p in (params, dead, equal))
    ]
    assert ranks == [(13, False), (10, True), (9, True)]


@pytest.mark.parametrize("name", sorted(nist.MODELS))
def test_certified_standard_errors(data, name):
    found = nist.read(data, name)
    # The printed parameters of Lanczos1 leave a residual far above the certified one.
    noise = found.deviation if name == "Lanczos1" else None
    problem = og.squares(found.residual, found.x, found.y, noise=noise)
    assert nist.digits(og.diagnose(problem, found.certified).standard_errors, found.errors) >= 5


def test_a_likelihood_knows_its_noise(rng):
    x, params = rng.normal(size=(30, 2)), np.array([0.3, -0.2])
    errors = og.diagnose(og.likelihoods.poisson(jnp.dot, x, np.ones(30)), params).standard_errors
    assert gap(errors, np.diag(np.linalg.inv(x.T * np.exp(x @ params) @ x)) ** 0.5) < 1e-12


def test_collocation_points_are_not_measurements(rng):
    """u′ = −k·u, with the error bar of k from the closed form u = A·exp(−kt)."""

    def ode(params, t):
        u, slope = jax.value_and_grad(apply_scalar_mlp, 1)(params["net"], t)
        return slope[0] + params["k"] * u

    def measured(params, t, y):
        return compute_residual(params["net"], t, y)

    t = np.linspace(0, 1, 12)
    seen = og.squares(measured, t[:, None], np.exp(-2 * t) + 0.01 * rng.normal(size=12), noise=0.01)
    physics = [og.squares(ode, np.linspace(0, 1, count)[:, None]) for count in (60, 240)]
    params = og.fit(
        seen + 1e6 * physics[0], {"net": init_layers((1, 10, 1), rng), "k": 1.0}, steps=200
    ).params
    u = np.asarray(apply_scalar_mlp(params["net"], t[:, None]))
    rows = np.stack([u, -t * u], 1) / 0.01
    expected = np.linalg.inv(rows.T @ rows)[1, 1] ** 0.5
    for problem in (seen + 1e6 * physics[0], seen + 1e8 * physics[1]):
        errors = og.diagnose(problem, params).standard_errors
        assert errors["k"] == pytest.approx(expected, rel=0.02)
    # With a small weight on the equation, the network follows the noise and k scatters more.
    assert og.diagnose(seen + physics[0], params).standard_errors["k"] > 1.3 * expected


def test_without_a_noise_level_the_error_says_what_to_supply(rng):
    x = rng.normal(size=(4, 3))
    several = og.squares(jnp.dot, x) + og.squares(jnp.dot, x)
    for problem in (several, og.squares(jnp.dot, x[:3])):
        with pytest.raises(ValueError, match=r"noise=σ"):
            flat(og.diagnose(problem, np.ones(3)).standard_errors)
