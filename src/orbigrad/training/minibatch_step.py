"""One training step as a pure function, on data that may be a new minibatch at each call.

On unchanged data it is the step of `fit`. But a step can fit its minibatch far better than any
other, so that its own gain ratio says little. There the next batch sets the damping.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from orbigrad.core.compile import compiled
from orbigrad.core.params import Parameters
from orbigrad.core.trees import select_tree
from orbigrad.jacobian.linearization import Tangent
from orbigrad.linalg.dense import compute_norm
from orbigrad.problems.problem import Problem
from orbigrad.training.batch_hash import hash_batch
from orbigrad.training.config import MINIBATCH
from orbigrad.training.executor import localize_problem
from orbigrad.training.levenberg_marquardt import LevenbergMarquardt
from orbigrad.training.state import LMState, LocalProblem, Step, StepInfo, Termination


class ResidualTrend(NamedTuple):
    """Of the logarithm of the mean absolute residual, which a few outliers hardly change."""

    mean: Array  # over the last few batches
    minimum: Array
    stall_count: Array  # the steps since the mean was that low

    def update(self, residual: Array, is_new_batch: Array) -> ResidualTrend:
        current = jnp.log(jnp.mean(jnp.abs(residual)) + jnp.finfo(residual.dtype).tiny)
        has_history, weight = is_new_batch & jnp.isfinite(self.mean), MINIBATCH.trend_smoothing
        mean = jnp.where(has_history, (1 - weight) * self.mean + weight * current, current)
        is_minimum = ~has_history | (mean < self.minimum - MINIBATCH.trend_tolerance)
        return ResidualTrend(
            mean,
            jnp.where(is_minimum, mean, self.minimum),
            jnp.where(is_minimum, 0, self.stall_count + 1),
        )


class OptimizerState(NamedTuple):
    """The state of `optimizer`. Only `loss` is public: the loss before the last update."""

    lm_state: LMState
    velocity: Array  # the last damped step before the line search, as one real vector
    trust_damping: Array  # a running mean, because a batch without a wrong label needs none
    batch_hash: Array
    loss: Array  # NaN if the derivatives were not finite
    trend: ResidualTrend

    @staticmethod
    def create(point: Parameters, lm_state: LMState) -> OptimizerState:
        zero, infinity = (jnp.full((), value, point.dtype) for value in (0, jnp.inf))
        return OptimizerState(
            LMState._make(jnp.asarray(value, point.dtype) for value in lm_state),
            velocity=jnp.zeros_like(point.to_vector()),
            trust_damping=zero,
            batch_hash=jnp.uint32(0),
            loss=infinity,
            trend=ResidualTrend(infinity, infinity, zero),
        )


@compiled("cholesky_only")
def step_on_batch(
    problem: Problem,
    point: Parameters,
    state: OptimizerState,
    momentum: ArrayLike,
    cholesky_only: bool = False,
) -> tuple[Step, OptimizerState]:
    """Iterate until a step is accepted, or none can be."""
    solver, local = (
        LevenbergMarquardt(cholesky_only=cholesky_only),
        localize_problem(problem, point),
    )
    linearization, previous, batch_hash = (
        local.linearization,
        state.lm_state,
        hash_batch(problem, point),
    )
    # A failed step sets only the loss to NaN, so the trend shows whether an earlier one succeeded.
    has_previous_batch = jnp.isfinite(state.loss) | jnp.isfinite(state.trend.mean)
    is_new_batch = (batch_hash != state.batch_hash) & has_previous_batch
    momentum = jnp.where(is_new_batch, momentum, 0).astype(point.dtype)
    # Momentum μ sums the noise of 1/(1 − μ) batches.
    step_size = MINIBATCH.step_size * jnp.sqrt(1 - momentum)
    step_size *= jnp.minimum(previous.damping, 1) ** MINIBATCH.step_size_exponent
    step_size = jnp.where(is_new_batch, jnp.minimum(step_size, 1), 1)

    velocity = linearization.compute_tangent(state.velocity)
    trend = state.trend.update(linearization.residual, is_new_batch)
    factor = _get_damping_factor(local, velocity.scale(step_size), previous, trend)
    damping = jnp.clip(previous.damping * factor, 4 * linearization.eps, 1)
    lm_state = select_tree(
        is_new_batch, previous.clear_history()._replace(damping=damping), previous
    )

    required, weight = _get_trust_damping(problem, local), MINIBATCH.trust_region_smoothing
    smoothed = (1 - weight) * state.trust_damping + weight * required
    trust_damping = jnp.where(is_new_batch, smoothed, required)
    extra_damping = (
        MINIBATCH.trust_region_scale / (1 - momentum) * jnp.maximum(required, trust_damping)
    )
    extra_damping = jnp.where(is_new_batch, extra_damping, 0)

    def body_fn(carry: tuple[Array, Step]) -> tuple[Array, Step]:
        attempt_count, last = carry
        drift = velocity.scale(jnp.where(attempt_count == 0, momentum, 0))
        step = solver.step(local, last.state, drift, step_size, extra_damping)
        # On a new batch, only the next batch may reduce the damping.
        floor = jnp.where(is_new_batch, last.state.damping, 0)
        step = step._replace(
            state=step.state._replace(damping=jnp.maximum(step.state.damping, floor))
        )
        return attempt_count + 1, jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), step, last)

    def cond_fn(carry: tuple[Array, Step]) -> Array:
        attempt_count, info = carry[0], carry[1].info
        is_pending = ~info.is_accepted & (info.termination == Termination.NONE)
        return is_pending & (attempt_count < MINIBATCH.max_attempts)

    zeros = jnp.zeros_like(local.params)
    initial = Step(zeros, zeros, lm_state, StepInfo.create_empty(len(problem.loss_names)))
    step = lax.while_loop(cond_fn, body_fn, (jnp.array(0), initial))[1]
    # A termination holds for this problem only. The next one may have other weights.
    damping = jnp.fmin(previous.damping, solver.damping.maximum)
    reset = step.state.clear_history()._replace(damping=damping)
    next_state = OptimizerState(
        select_tree(step.info.termination == Termination.NONE, step.state, reset),
        jnp.where(step.info.is_accepted, step.direction, 0),
        trust_damping,
        batch_hash,
        linearization.loss.astype(point.dtype),
        trend,
    )
    failed_state = state._replace(loss=jnp.full_like(state.loss, jnp.nan))
    return step, select_tree(
        step.info.termination == Termination.NOT_FINITE, failed_state, next_state
    )


def _get_damping_factor(
    problem: LocalProblem, previous_step: Tangent, state: LMState, trend: ResidualTrend
) -> Array:
    """Return the damping multiplier. It is below 1 if `previous_step` descends on this batch."""
    (step, output_change), scale = previous_step, state.curvature_scale
    residual, remainder = problem.linearization.residual, problem.linearization.gradient_remainder
    remainder_slope = 0 if remainder is None else remainder @ step
    curvature = scale * (output_change @ output_change)
    slope = residual @ output_change + remainder_slope + MINIBATCH.overshoot * curvature
    # In standard errors over the rows, so that a small batch has little influence.
    residual_norm, change_norm = compute_norm(residual), compute_norm(output_change)
    # The rows of a sample of weight 0 are zero, and do not count.
    row_count = jnp.sum((residual != 0) | (output_change != 0), dtype=residual.dtype)
    standard_error = (residual_norm * change_norm + jnp.abs(remainder_slope)) / jnp.sqrt(row_count)
    log_factor = -MINIBATCH.damping_rate * jnp.nan_to_num(slope / standard_error)
    log_factor = jnp.clip(log_factor, -MINIBATCH.max_log_decrease, MINIBATCH.max_log_increase)
    # A step that is long enough to need acceleration does not show in the slope, even if harmful.
    is_long = scale * change_norm > residual_norm / 2
    is_oscillating = is_long & (trend.stall_count > MINIBATCH.max_stalled_steps)
    return jnp.exp(jnp.where(is_oscillating, 2 * MINIBATCH.max_log_increase, log_factor))


def _get_trust_damping(problem: Problem, local: LocalProblem) -> Array:
    """Return the damping at which a step predicts at most one nat for each sample.

    A confident classifier has almost no curvature, so one wrong label would cause a huge step.
    """
    if not any(term.output_loss.loss_unit for term in problem.terms):
        return jnp.zeros((), local.params.dtype)
    squared_norm = compute_norm(local.linearization.compute_gradient()) ** 2
    return jnp.where(local.loss_unit > 0, squared_norm / local.loss_unit, 0).astype(
        local.params.dtype
    )
