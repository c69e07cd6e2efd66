import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from oracle import flat, gap, linear

import orbigrad as og
from orbigrad.demos.network import apply_mlp, compute_residual, init_layers
from orbigrad.signals import cosine


def train(opt, params, problems, **static):
    """Under scan. `problems` is a function of each entry of the arrays in `static`."""

    def step(carry, item):
        params, state = carry
        problem = problems(**item)
        updates, state = opt.update(jax.grad(problem.loss)(params), state, params, problem=problem)
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (params, opt.init(params)), static)[0][0]


def test_after_adam_it_takes_the_steps_of_fit_and_compiles_once(rng, compilations):
    x = np.linspace(-1, 1, 40)[:, None]
    problem = og.squares(compute_residual, x, np.sin(3 * x[:, 0]))
    adam = optax.with_extra_args_support(optax.adam(0.01))
    params = start = train(adam, init_layers((1, 12, 1), rng), lambda k: problem, k=np.arange(500))
    opt, losses = og.optimizer(), []
    state = opt.init(params)
    for step in range(60):
        updates, state = opt.update(None, state, params, problem=problem, value=1.0)
        params = optax.apply_updates(params, updates)
        losses.append(float(state.loss))
        if step == 0:
            compilations.clear()
    assert not compilations
    assert losses[-1] < 1e-12
    np.testing.assert_allclose(losses[1:9], og.fit(problem, start, steps=8).history.loss, rtol=1e-6)


def test_minibatches_beat_adam_and_momentum_helps(rng):
    x = jnp.array(rng.uniform(-1, 1, (3000, 3)))
    truth = jnp.sin(2 * x[:, 0]) * x[:, 1] + jnp.abs(x[:, 2]) ** 3
    y, batch_indices = truth + 0.01 * rng.normal(size=3000), rng.integers(3000, size=(300, 32))
    start = init_layers((3, 16, 16, 1), rng)

    def compute_error(opt):
        params = train(
            opt, start, lambda i: og.squares(compute_residual, x[i], y[i]), i=batch_indices
        )
        return jnp.mean(compute_residual(params, x, truth) ** 2)

    plain, spring = jax.lax.map(lambda m: compute_error(og.optimizer(m)), jnp.array([0, 0.9]))
    assert 2 * spring < plain < compute_error(optax.with_extra_args_support(optax.adam(0.01)))
    assert spring < 3 * 0.01**2


def test_confident_classifier_is_stable_on_minibatches(rng):
    centres, labels = rng.normal(size=(6, 12)), rng.integers(6, size=1500)
    x, labels = jnp.array(centres[labels] + 0.8 * rng.normal(size=(1500, 12))), jnp.array(labels)

    def problem(i):
        return og.likelihoods.categorical(apply_mlp, x[i], labels[i])

    batch_indices = rng.integers(1000, size=(200, 16))
    params = train(og.optimizer(), init_layers((12, 16, 6), rng), problem, i=batch_indices)
    best = og.likelihoods.categorical(lambda c, x: -((x - c) ** 2).sum(1) / 1.28, x, labels)
    assert problem(np.arange(1000, 1500)).loss(params) < 3 * best.loss(centres)


def test_under_vmap_with_float32_params_and_float64_data(rng):
    x, truths = rng.normal(size=(20, 3)), rng.normal(size=(2, 3))

    def fit_params(truth):
        problem = og.squares(linear, x, x @ truth)
        return train(og.optimizer(), jnp.zeros(3, np.float32), lambda k: problem, k=np.arange(10))

    actual = jax.jit(jax.vmap(fit_params))(truths)
    assert actual.dtype == np.float32
    assert gap(actual, truths) < 1e-6


def test_a_chain_with_entrain_and_a_problem_that_changes_after_it_was_solved():
    forcing = og.Forcing(1.0, carrier=cosine(2 * np.pi))
    opt = optax.chain(og.optimizer(), optax.scale(0.5), og.entrain(forcing, 0.1))
    ones, state = np.ones((2, 1)), opt.init(1.0)
    problem = og.squares(lambda p, y: p - y, ones)
    for k in range(3):  # at the solution, only the forcing is left
        updates, state = opt.update(None, state, 1.0, problem=problem)
        assert updates == pytest.approx(0.1 * np.cos(0.1 * k))
    updates, state = opt.update(None, state, 3.0, problem=problem)
    assert updates - 0.1 * np.cos(0.3) == pytest.approx(-1, rel=0.1)


@pytest.mark.parametrize("shape", [(12, 30), (30, 12)])
def test_the_preconditioner_is_spring(rng, shape):
    opt = og.scale_by_inverse_fisher(og.Damped(0.01), momentum=0.8)
    params, velocity = np.zeros(shape[1]), np.zeros(shape[1])
    state = opt.init(params)
    for _ in range(3):
        x, gradient = rng.normal(size=shape), rng.normal(size=shape[1])
        problem = og.squares(jnp.dot, x) + og.decay(0.1)
        updates, state = opt.update(gradient, state, params, problem=problem)
        damped = x.T @ x / len(x) + 0.11 * np.eye(shape[1])
        velocity = np.linalg.solve(damped, gradient + 0.01 * 0.8 * velocity)
        assert gap(updates, velocity) < 1e-11


def test_the_preconditioner_of_the_gradient_is_the_natural_gradient(rng):
    x, y = rng.normal(size=(2, 5, 8)), rng.normal(size=(2, 5))
    opt = optax.chain(og.scale_by_inverse_fisher(), optax.sgd(1.0))

    def fit_params(x, y):
        return train(opt, jnp.zeros(8), lambda k: og.squares(linear, x, y), k=np.arange(1))

    assert gap(jax.vmap(fit_params)(x, y), np.linalg.pinv(x) @ y[..., None]) < 1e-11


class Model(eqx.Module):
    net: eqx.nn.MLP
    counter: jax.Array
    key: jax.Array
    rate: float = 0.5


def test_module_with_a_frozen_layer(rng):
    net = eqx.nn.MLP(3, "scalar", 6, 1, jnp.tanh, key=jax.random.key(0))
    model, x, y = (
        Model(net, jnp.array(7), jax.random.key(1)),
        rng.normal(size=(9, 3)),
        rng.normal(size=9),
    )
    mask = eqx.tree_at(lambda m: m.net.layers[0], jax.tree.map(lambda _: True, model), False)
    problem = og.squares(lambda m, x, y: m.net(x) - y, x, y)
    features = np.c_[np.tanh(x @ net.layers[0].weight.T + net.layers[0].bias), np.ones(9)]
    expected = np.linalg.lstsq(features, y)[0]

    def assert_fitted(actual):
        assert gap(actual.net.layers[1], expected) < 1e-8
        assert flat(actual.net.layers[0]).tobytes() == flat(net.layers[0]).tobytes()
        assert (actual.counter, actual.key, actual.rate) == (7, model.key, 0.5)

    step = og.natural_gradient(problem, model, trainable=mask)
    assert gap(step.net.layers[1], oracle.step(features, jax.vmap(net)(x) - y)) < 1e-10
    assert_fitted(og.fit(problem, model, trainable=mask).params)
    decayed = og.fit(problem + og.decay(0.1), model, trainable=lambda _: mask, steps=2)
    assert decayed.loss == pytest.approx((problem + og.decay(0.1)).loss(decayed.params))

    # A later transformation has state for the float arrays only.
    opt = optax.chain(og.optimizer(trainable=mask), optax.trace(0.0))
    state = opt.init(eqx.filter(model, eqx.is_inexact_array))

    @eqx.filter_jit
    def update(model, state):
        updates, state = opt.update(
            eqx.filter_grad(problem.loss)(model), state, model, problem=problem
        )
        return eqx.apply_updates(model, updates), state

    actual = model
    for _ in range(20):
        actual, state = update(actual, state)
    assert_fitted(actual)


PARAMS = {"a": np.ones(2), "b": 1.0}
PROBLEM = og.squares(lambda p: p["a"] * p["b"])
OPT = og.optimizer()
BAD_INPUT = {
    "problem=problem": lambda: OPT.update(PARAMS, OPT.init(PARAMS), PARAMS),
    "the same params": lambda: OPT.update(PARAMS, OPT.init(1.0), PARAMS, problem=PROBLEM),
    r"momentum must be in \[0, 1\), got 1.0": lambda: og.optimizer(1.0),
    "must be an Inverse": lambda: og.scale_by_inverse_fisher(1e-3),
    "freezes every leaf": lambda: og.fit(PROBLEM, PARAMS, trainable=False),
    "structure of params": lambda: og.fit(PROBLEM, PARAMS, trainable={"a": True}),
    "whole leaves": lambda: og.fit(PROBLEM, PARAMS, trainable={"a": np.ones(2) > 0, "b": True}),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_invalid_input_error_names_the_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_INPUT[message]()
