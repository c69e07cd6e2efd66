"""Stochastic reconfiguration against its definition in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import flat, gap

import orbigrad as og


def log_psi(params, spins):
    return jnp.log(jnp.cosh(spins @ params["w"] + params["b"])).sum()


def create_inputs(rng, count, dtype, width=12):
    def draw_normal(*shape):
        return rng.normal(size=(*shape, 2)) @ [1, 1j if dtype is complex else 0]

    params = {"w": draw_normal(10, width) / 5, "b": draw_normal(width) / 5}
    return params, rng.choice([-1, 1], (count, 10)), draw_normal(count) - 20


def compute_reference(fn, params, samples, energies, weights):
    """Return the centred, weighted J and r."""
    real_fn, real, to_real_parts = oracle.real_form(fn, params)
    rows = oracle.rows(real_fn, real, samples)[0] * len(samples) ** 0.5
    rows, sample_weights = rows.reshape(len(samples), -1, rows.shape[1]), weights / weights.sum()
    rows = np.sqrt(sample_weights)[:, None, None] * (rows - np.tensordot(sample_weights, rows, 1))
    force = 2 * np.sqrt(sample_weights) * (energies - sample_weights @ energies)
    return np.vstack(rows), np.c_[force.real, force.imag][:, : rows.shape[1]].ravel(), to_real_parts


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("count", [40, 300], ids=["wide", "tall"])
def test_the_step_and_the_metric(rng, dtype, count):
    params, spins, energies = create_inputs(rng, count, dtype)
    weights = rng.uniform(size=count)
    jacobian, residual, to_real_parts = compute_reference(log_psi, params, spins, energies, weights)
    chains = [x.reshape(4, -1, *x.shape[1:]) for x in (spins, energies, weights)]
    problem = og.vmc(log_psi, *chains[:2], weights=chains[2])
    step, info = og.natural_gradient(problem, params, og.Damped(1e-3), return_info=True)
    assert gap(to_real_parts(step), oracle.step(jacobian, residual, 1e-3)) < 1e-10
    assert (info.route, og.explain(problem, params).paths["params['w']"]) == (
        "cholesky",
        "factored",
    )
    assert gap(og.gram(problem, params), jacobian @ jacobian.T) < 1e-13
    assert problem.loss(params) == pytest.approx(np.average(energies.real, weights=weights))
    forces = jax.tree.map(jnp.conj, jax.grad(problem.loss)(params))
    assert gap(to_real_parts(forces), residual @ jacobian) < 1e-12


@pytest.mark.parametrize("mean", [1e2, 1e6])
@pytest.mark.parametrize("count", [40, 300], ids=["wide", "tall"])
def test_error_grows_at_most_linearly_with_the_mean_gradient(rng, mean, count):
    def shifted_log_psi(params, spins):  # changes only the norm, which must not affect the step
        return log_psi(params, spins) + mean * (jnp.ones(10) @ params["w"] + params["b"]).sum()

    params, spins, energies = create_inputs(rng, count, float, 20)
    problem = og.vmc(shifted_log_psi, spins, energies)
    expected = oracle.step(
        *compute_reference(log_psi, params, spins, energies, np.ones(count))[:2], 1e-2
    )
    assert og.explain(problem, params).paths["params['w']"] == "factored"
    assert gap(og.natural_gradient(problem, params, og.Damped(1e-2)), expected) < 1e-13 * mean


def test_the_undamped_step(rng):
    params, spins, energies = create_inputs(rng, 15, float)
    expected = oracle.step(*compute_reference(log_psi, params, spins, energies, np.ones(15))[:2])
    assert gap(og.natural_gradient(og.vmc(log_psi, spins, energies), params), flat(expected)) < 1e-9


def test_invalid_arguments_raise(rng):
    params, spins, energies = create_inputs(rng, 6, float)
    problem, optimizer = og.vmc(log_psi, spins, energies), og.optimizer()
    for invalid_call in (
        lambda: og.fit(problem, params),
        lambda: og.fit(lambda *_: problem, params),
        lambda: optimizer.update(None, optimizer.init(params), params, problem=problem),
    ):
        with pytest.raises(TypeError, match="scale_by_inverse_fisher"):
            invalid_call()
    with pytest.raises(ValueError, match="one local energy for each sample"):
        og.vmc(log_psi, spins, energies[:5])
    with pytest.raises(ValueError, match="local_energies is nan at sample 0"):
        og.vmc(log_psi, spins, energies * np.nan)
    with pytest.raises(ValueError, match="one number for one sample"):
        og.natural_gradient(og.vmc(lambda p, s: s @ p["w"], spins, energies), params)
