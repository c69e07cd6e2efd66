"""Every feature with JAX's default precision."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracle import gap

import orbigrad as og
from orbigrad.signals import cosine, triangle


@pytest.fixture(autouse=True)
def _without_x64():
    with jax.enable_x64(False):
        yield


def misfit(model, x, y):
    return model(x) - y


@pytest.fixture
def task(rng):
    x = rng.normal(size=(5, 3))
    return og.squares(misfit, x, np.sin(x[:, 0])), eqx.nn.MLP(
        3, "scalar", 8, 1, jnp.tanh, key=jax.random.key(0)
    )


def test_training_and_geometry(task):
    problem, model = task
    result = og.fit(problem, model)
    assert (result.status, result.loss < 1e-12) == ("converged", True)
    assert og.diagnose(problem, result.params).rank == 5
    assert og.compare_branches(problem, model, model).same_point
    change = lambda m: jax.tree.map(lambda x: jnp.sinh(x) if eqx.is_array(x) else x, m)  # noqa: E731
    assert og.check_invariance(problem, change, model).output_gap < 1e-5
    members = og.ensemble(problem, result.params, 2)
    assert max(problem.loss(member) for member in members) < 1e-10
    assert gap(*(member.layers[0].weight for member in members)) > 0.1


def test_forced_descent_of_a_module(task):
    problem, model = task
    forcing = og.Forcing(0.02, triangle(10 * np.pi), cosine(4 * np.pi))
    chain = optax.chain(optax.sgd(0.2), og.entrain(forcing, 0.2))
    state, stepped = chain.init(eqx.filter(model, eqx.is_array)), model
    for _ in range(9):
        updates, state = chain.update(eqx.filter_grad(problem.loss)(stepped), state)
        stepped = eqx.apply_updates(stepped, updates)
    run = og.simulate(problem, model, forcing, step_size=0.2, steps=20_000, record_every=9)
    assert_allclose(run.path.layers[0].weight[1], stepped.layers[0].weight, atol=1e-6)
    assert run.verdict.outputs.kind == "locked"
    found = og.sweep(problem, [model], forcing, amplitudes=[0, 0.02], step_size=0.2, steps=20_000)
    assert found.map().tolist() == [["."], ["1"]]


def test_orbits():
    field = og.flow(jnp.negative, og.Forcing(1, carrier=cosine(2 * np.pi)))
    orbit = og.find_orbit(field, 0)
    assert_allclose([orbit.state, *orbit.multipliers], [0.5, np.exp(-2 * np.pi)], rtol=1e-4)
    assert og.settle(field, 0, periods=20).verdict.params.kind == "locked"
