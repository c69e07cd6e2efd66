"""The natural gradient as Optax transformations."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
lazy from optax import GradientTransformationExtraArgs, safe_increment

from orbigrad.core.params import Parameters, partition_params
from orbigrad.core.trees import PyTree, is_concrete
from orbigrad.inverses.arguments import prepare_arguments, raise_not_finite
from orbigrad.inverses.base import Inverse, require_inverse
from orbigrad.inverses.kinds import Damped, MoorePenrose
from orbigrad.inverses.natural import compute_step, validate_momentum
from orbigrad.problems.packing import merge_terms
from orbigrad.problems.problem import Problem
from orbigrad.problems.vmc import require_trial_loss
from orbigrad.training.config import MINIBATCH
from orbigrad.training.levenberg_marquardt import LevenbergMarquardt
from orbigrad.training.minibatch_step import OptimizerState, step_on_batch
from orbigrad.training.optax_wrappers import (
    apply_mask,
    fill_masked,
    reject_gradient_accumulation,
    reject_preceding_transformations,
    require_grads_for_finite_check,
    unmask_params,
)


class PreconditionerState(NamedTuple):
    velocity: Array  # the last finite result, as one real vector
    step_count: Array | None = None  # only where the damping is a schedule


def optimizer(
    momentum: ArrayLike = MINIBATCH.momentum, *, trainable: PyTree = None
) -> GradientTransformationExtraArgs:
    """`fit`'s step for Optax: `update(grads, state, params, problem=problem)`.

    It needs no learning rate, and must be first in a chain. The gradient comes from `problem`,
    so `grads` is not read and may be None. `state.loss` is the loss before the last update.
    If the loss or its derivatives are not finite, `update` raises an error. Where it is traced, it
    returns NaN updates and a NaN `state.loss` instead, and leaves the rest of the state unchanged.

    Args:
        momentum: SPRING momentum, in [0, 1). It retains information from earlier minibatches, so
            it has an effect only when the problem's samples or their weights have changed.
        trainable: As in `fit`.
    """
    momentum = validate_momentum(momentum)

    def init(params: PyTree) -> OptimizerState:
        reject_gradient_accumulation()
        point = partition_params(params, trainable)
        return OptimizerState.create(point, LevenbergMarquardt().init(point.dtype))

    def update(
        grads: PyTree,
        state: OptimizerState,
        params: PyTree = None,
        *,
        problem: Problem | None = None,
        **_: object,
    ) -> tuple[PyTree, OptimizerState]:
        reject_preceding_transformations()
        require_grads_for_finite_check(grads)
        full_params, trainable_mask = unmask_params(params, trainable)
        problem, point = _prepare_update(problem, full_params, trainable_mask, state.velocity)
        require_trial_loss(problem, "optimizer")
        result, state = step_on_batch(merge_terms(problem), point, state, momentum)
        if is_concrete(state) and jnp.isnan(state.loss):
            raise_not_finite(problem, point)
        step = jnp.where(jnp.isnan(state.loss), jnp.nan, -result.update)
        updates = _convert_to_updates(
            point.with_vector(step), fill_masked(grads, params, full_params)
        )
        return apply_mask(updates, params), state

    return GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def scale_by_inverse_fisher(
    inverse: Inverse = MoorePenrose(),  # noqa: B008
    momentum: ArrayLike = 0.0,
    *,
    trainable: PyTree = None,
) -> GradientTransformationExtraArgs:
    """An Optax preconditioner: `update(updates, state, params, problem=problem)` gives G⁻·updates.

    Follow it with a learning rate. As everywhere in Optax, conjugate `jax.grad` of complex params.

    Args:
        inverse: The generalised inverse. `problem` gives only the metric G. The damping of
            `Damped` may be an Optax schedule over the number of updates.
        momentum: SPRING momentum μ. With v the last result, the next is μv + G⁻(updates − Gμv).
        trainable: As in `fit`. The other leaves get no update.
    """
    inverse, momentum = require_inverse(inverse), validate_momentum(momentum)
    damping = inverse.damping if isinstance(inverse, Damped) else None
    schedule: Callable[..., Any] | None = damping if callable(damping) else None

    def init(params: PyTree) -> PreconditionerState:
        point = partition_params(params, trainable)
        if schedule is not None:
            return PreconditionerState(jnp.zeros_like(point.to_vector()), jnp.int32(0))
        inverse.check(point)
        return PreconditionerState(jnp.zeros_like(point.to_vector()))

    def update(
        updates: PyTree,
        state: PreconditionerState,
        params: PyTree = None,
        *,
        problem: Problem | None = None,
        **_: object,
    ) -> tuple[PyTree, PreconditionerState]:
        full_params, trainable_mask = unmask_params(params, trainable)
        problem, point = _prepare_update(problem, full_params, trainable_mask, state.velocity)
        updates = fill_masked(updates, params, full_params)
        update_vector = point.flatten_like(updates, "updates")
        current_inverse = inverse if schedule is None else Damped(schedule(state.step_count))
        step = compute_step(
            problem, point, current_inverse, update_vector, momentum * state.velocity
        )
        # A NaN velocity would make every later update NaN, also after optax.apply_if_finite.
        vector = step.to_vector()
        velocity = jnp.where(jnp.isfinite(vector).all(), vector, state.velocity)
        step_count = None if state.step_count is None else safe_increment(state.step_count)
        next_state = PreconditionerState(velocity, step_count)
        return apply_mask(_convert_to_updates(step, updates), params), next_state

    return GradientTransformationExtraArgs(init, update)  # pyright: ignore[reportArgumentType]


def _prepare_update(
    problem: Problem | None, params: PyTree, trainable: PyTree, velocity: Array
) -> tuple[Problem, Parameters]:
    if problem is None or params is None:
        raise TypeError(
            "The natural gradient needs the params and the problem. "
            "Call update(grads, state, params, problem=problem)."
        )
    problem, point = prepare_arguments(problem, params, trainable=trainable)
    if velocity.shape != (size := sum(point.sizes),):
        raise ValueError(
            f"state was initialised for {velocity.size:,} trainable entries, but params has "
            f"{size:,}. Pass the same params to init and update."
        )
    return problem, point


def _convert_to_updates(change: Parameters, grads: PyTree) -> PyTree:
    """Return the updates, with None for frozen leaves that are None in `grads`, as in Equinox."""
    updates = change.to_update()
    try:
        grad_leaves = change.structure.flatten_up_to(grads)
    except ValueError, TypeError:  # grads are not read, so they may be anything
        return updates
    pairs = enumerate(zip(change.structure.flatten_up_to(updates), grad_leaves, strict=True))
    leaves = [
        None if grad is None and i not in change.leaf_indices else update
        for i, (update, grad) in pairs
    ]
    return jax.tree.unflatten(change.structure, leaves)
