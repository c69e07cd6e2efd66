"""The transformations inside Optax's wrappers, on a linear model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracle import gap

import orbigrad as og

X, Y = np.split(np.random.default_rng(0).normal(size=(12, 4)), [3], axis=1)
Y = Y[:, 0]
PARAMS = {"bias": jnp.array(0.5, float), "slope": jnp.zeros(3)}
MASK = {"bias": False, "slope": True}


def compute_residual(params, x, y):
    return x @ params["slope"] + params["bias"] - y


PROBLEM = og.squares(compute_residual, X, Y)


def create_step(optimizer):
    @jax.jit
    def step(params, state, problem):
        grads = jax.grad(problem.loss)(params)
        updates, state = optimizer.update(grads, state, params, problem=problem)
        return optax.apply_updates(params, updates), state

    return step


def train(optimizer, step_count):
    step, params, state = create_step(optimizer), PARAMS, optimizer.init(PARAMS)
    for _ in range(step_count):
        params, state = step(params, state, PROBLEM)
    return params


@pytest.mark.parametrize("every_k", [2, lambda step: 1 + step])
def test_multi_steps_raises(every_k):
    with pytest.raises(ValueError, match="only the last micro-batch"):
        optax.MultiSteps(optax.chain(og.optimizer(), optax.scale(0.5)), every_k).init(PARAMS)


def test_multi_steps_without_accumulation_is_allowed():
    params = train(optax.MultiSteps(og.optimizer(), 1), 8)
    assert gap(params, np.linalg.lstsq(np.c_[np.ones(12), X], Y)[0]) < 1e-8


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.chain(optax.add_decayed_weights(0.1), og.optimizer()),
        optax.named_chain(("clip", optax.clip(1.0)), ("step", optax.chain(og.optimizer()))),
    ],
)
def test_a_transformation_before_the_optimizer_raises(optimizer):
    with pytest.raises(ValueError, match="first in the chain"):
        train(optimizer, 1)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.partition({0: optax.sgd(0.5), 1: og.optimizer()}, {"bias": 0, "slope": 1}),
        optax.chain(
            optax.masked(optax.sgd(0.5), {"bias": True, "slope": False}),
            optax.masked(og.optimizer(), MASK),
        ),
    ],
    ids=["partition", "chain of masks"],
)
def test_each_group_trains_on_the_current_values_of_the_others(optimizer):
    params = train(optimizer, 80)
    assert gap(params, np.linalg.lstsq(np.c_[np.ones(12), X], Y)[0]) < 1e-7


def test_nested_masks_precondition_only_the_unmasked_leaves():
    optimizer = optax.masked(optax.masked(og.scale_by_inverse_fisher(), MASK), True)
    grads = jax.grad(PROBLEM.loss)(PARAMS)
    updates, _ = optimizer.update(grads, optimizer.init(PARAMS), PARAMS, problem=PROBLEM)
    assert gap(updates["slope"], np.linalg.lstsq(X, 0.5 - Y)[0]) < 1e-12
    assert updates["bias"] == grads["bias"]


def test_a_mask_of_whole_layers_in_a_module():
    layers = [eqx.nn.Linear(3, "scalar", key=jax.random.key(seed)) for seed in (0, 1)]
    problem = og.squares(lambda layers, x, y: layers[0](x) + layers[1](x) - y, X, Y)
    optimizer = optax.masked(og.scale_by_inverse_fisher(), [False, True])
    grads = jax.grad(problem.loss)(layers)
    updates, _ = optimizer.update(grads, optimizer.init(layers), layers, problem=problem)
    residuals = sum(X @ layer.weight[0] + layer.bias for layer in layers) - Y
    assert gap(updates[1], np.linalg.lstsq(np.c_[X, np.ones(12)], residuals)[0]) < 1e-12


def test_jit_inside_a_mask_raises_and_names_trainable():
    inner = og.optimizer()
    optimizer = optax.masked(inner._replace(update=jax.jit(inner.update)), MASK)
    with pytest.raises(ValueError, match="trainable"):
        optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS, problem=PROBLEM)


def create_non_finite_problem():
    return eqx.tree_at(lambda problem: problem.terms[0].data[0], PROBLEM, jnp.array(X * np.nan))


def test_traced_non_finite_derivatives_give_nan_updates():
    optimizer = og.optimizer()
    problem = og.squares(lambda params, x: x @ jnp.sqrt(params) - 1, X)
    params = jnp.zeros(3)
    updates, state = jax.jit(optimizer.update)(
        None, optimizer.init(params), params, problem=problem
    )
    assert np.isnan(updates).all()
    assert np.isnan(state.loss)


FINITE_CHECK = optax.apply_if_finite(optax.identity(), 3)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.apply_if_finite(og.optimizer(), 3),
        optax.chain(og.optimizer(), FINITE_CHECK),
        optax.chain(og.scale_by_inverse_fisher(og.Damped(0.1), 0.5), FINITE_CHECK, optax.sgd(0.5)),
    ],
    ids=["around", "after", "after the preconditioner"],
)
def test_apply_if_finite_skips_a_non_finite_batch(optimizer):
    step, next_problem = create_step(optimizer), og.squares(compute_residual, X, -Y)
    params, state = step(PARAMS, optimizer.init(PARAMS), PROBLEM)
    skipped_params, skipped_state = step(params, state, create_non_finite_problem())
    assert gap(skipped_params, params) == 0
    expected = step(params, state, next_problem)[0]
    assert gap(step(params, skipped_state, next_problem)[0], expected) == 0
    assert gap(expected, params) > 0


def test_apply_if_finite_without_grads_raises():
    optimizer = optax.apply_if_finite(og.optimizer(), 3)
    with pytest.raises(TypeError, match="grads is None"):
        optimizer.update(None, optimizer.init(PARAMS), PARAMS, problem=PROBLEM)


@pytest.mark.parametrize("transform", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_a_damping_schedule_follows_the_update_count(transform):
    optimizer = og.scale_by_inverse_fisher(og.Damped(optax.linear_schedule(1.0, 0.5, 2)))
    update, state = transform(optimizer.update), optimizer.init(PARAMS)
    jacobian, gradient = np.c_[np.ones(12), X], np.array([0.5, 0, 0, 0])
    for damping in (1.0, 0.75, 0.5, 0.5):
        updates, state = update(PARAMS, state, PARAMS, problem=PROBLEM)
        expected = np.linalg.solve(jacobian.T @ jacobian / 12 + damping * np.eye(4), gradient)
        assert gap(updates, expected) < 1e-12


def test_a_damping_schedule_without_a_step_count_raises():
    with pytest.raises(TypeError, match="scale_by_inverse_fisher"):
        og.natural_gradient(PROBLEM, PARAMS, og.Damped(optax.constant_schedule(1.0)))
