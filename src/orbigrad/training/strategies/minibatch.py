"""Training on minibatches, with the step of `optimizer`. Each recorded loss is the next batch's.

The loss of a batch is too noisy to rank params, so the best ones are chosen by the loss on all
samples. That is evaluated at intervals that keep its cost a small fraction of that of the steps.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from orbigrad.core.backend import JAX_BACKEND
from orbigrad.core.compile import compiled
from orbigrad.core.devices import replicate_like
from orbigrad.core.params import Parameters
from orbigrad.core.trees import select_tree
from orbigrad.inverses.arguments import raise_not_finite
from orbigrad.problems.problem import Problem
from orbigrad.training.config import EXECUTION, MINIBATCH
from orbigrad.training.executor import Executor, Leaves
from orbigrad.training.minibatch_step import OptimizerState, step_on_batch
from orbigrad.training.plan import RunPlan
from orbigrad.training.records import Records, create_records
from orbigrad.training.schedule import SampleCounts
from orbigrad.training.state import StepInfo, Termination
from orbigrad.training.strategies.base import (
    Advance,
    InitialConditions,
    StrategyState,
    TrainingStrategy,
)
from orbigrad.training.subsampling import Subsample


class BestParams(NamedTuple):
    params: Leaves
    loss: Array  # on all samples


@dataclass(frozen=True)
class MinibatchState(StrategyState):
    draw_count: int
    optimizer_state: OptimizerState
    best: BestParams


class MinibatchStrategy(TrainingStrategy[MinibatchState]):
    def __init__(
        self, problem: Problem, initial: InitialConditions, plan: RunPlan, setting: str
    ) -> None:
        assert plan.batch_counts is not None
        self.problem, self.initial, self.settings = problem, initial, (setting,)
        self.plan = plan
        self.counts, self.row_count = plan.batch_counts, plan.schedule.count_rows(plan.batch_counts)
        self.key = jax.random.key(np.random.default_rng(initial.seed).integers(2**31))

    @override
    def init(self, params: Leaves) -> MinibatchState:
        point, lm_state = self.initial.point.with_leaves(params), self.initial.lm_state
        best = BestParams(point.leaves, jnp.full((), np.inf, float))
        traced = replicate_like(self.problem, (OptimizerState.create(point, lm_state), best))
        return MinibatchState(point.leaves, np.nan, Termination.NONE, lm_state, 0, *traced)

    @override
    def advance(
        self, state: MinibatchState, max_iterations: float, max_steps: float
    ) -> Advance[MinibatchState]:
        count = max(1, int(min(max_iterations, max_steps, EXECUTION.max_iterations_per_call)))
        point, first = self.initial.point.with_leaves(state.params), state.draw_count
        carry = state.optimizer_state, state.best
        final = _run_steps(self.problem, point, carry, self.key, first, first + count, self.counts)
        draw_count, has_failed = int(final.draw_count), np.isnan(float(final.optimizer_state.loss))
        if has_failed and draw_count == 1:
            raise_not_finite(self.problem, self.initial.point)
        table = np.asarray(final.table, float)[: draw_count - first - has_failed]
        info = StepInfo.unpack(table)
        state = MinibatchState(
            final.params,
            float(info.total_loss[-1]) if len(table) else state.loss,
            Termination.NOT_FINITE if has_failed else Termination.NONE,
            final.optimizer_state.lm_state,
            draw_count,
            final.optimizer_state,
            final.best,
        )
        return Advance(state, create_records(info, self.row_count), draw_count - first)

    @override
    def finalize(self, state: MinibatchState) -> tuple[MinibatchState, Records | None]:
        def compute_loss(params: Leaves) -> float:
            return np.nan_to_num(self.get_final_loss(params, np.nan), nan=np.inf)

        candidates = state.params, state.best.params, self.initial.point.leaves
        return replace(state, params=min(candidates, key=compute_loss)), None

    @override
    def recompute_loss(self, state: MinibatchState) -> float:
        # A failed step consumed the batch on which the loss was recorded.
        draw_index = state.draw_count - (state.termination == Termination.NOT_FINITE)
        batch = _draw_batch(self.problem, self.key, draw_index, self.counts)
        return float(batch.loss(self.initial.point.with_leaves(state.params).to_tree()))

    @override
    def restore(self, state: MinibatchState) -> MinibatchState:
        optimizer_state, best = replicate_like(self.problem, (state.optimizer_state, state.best))
        return replace(state, optimizer_state=optimizer_state, best=best)

    @override
    def get_executor(self, state: MinibatchState) -> Executor:
        return Executor(self.problem, self.initial.point, self.plan)

    @override
    def get_final_loss(self, params: Leaves, recorded_loss: float) -> float:
        return float(self.problem.loss(self.initial.point.with_leaves(params).to_tree()))


def _draw_batch(
    problem: Problem, key: Array, draw_index: ArrayLike, counts: SampleCounts
) -> Problem:
    subsample = Subsample([], [])
    keys = jax.random.split(jax.random.fold_in(key, draw_index), len(counts))
    for term, count, key in zip(problem.terms, counts, keys, strict=True):
        is_whole = count == term.count
        indices = (
            jnp.arange(count) if is_whole else jax.random.randint(key, (count,), 0, term.count)
        )
        subsample.indices.append(indices)
        subsample.weights.append(term.compute_weights(float)[indices] * (term.count / count))
    return subsample.select(problem)


class _LoopState(NamedTuple):
    draw_count: Array
    params: Leaves
    optimizer_state: OptimizerState
    best: BestParams
    table: Array  # a packed StepInfo in each row


@compiled("counts")
def _run_steps(
    problem: Problem,
    point: Parameters,
    carry: tuple[OptimizerState, BestParams],
    key: Array,
    start: ArrayLike,
    stop: ArrayLike,
    counts: SampleCounts,
) -> _LoopState:
    affordable_count = MINIBATCH.batches_per_evaluation * sum(counts)
    affordable_count += MINIBATCH.negligible_flops / sum(point.sizes)
    interval = math.ceil(sum(term.count for term in problem.terms) / affordable_count)
    # In float32, even a minibatch soon needs less damping than Cholesky allows.
    cholesky_only = point.dtype == np.float64

    def body_fn(state: _LoopState) -> _LoopState:
        current, draw_count = point.with_leaves(state.params), state.draw_count + 1
        batch = _draw_batch(problem, key, state.draw_count, counts)
        step, optimizer_state = step_on_batch(
            batch, current, state.optimizer_state, MINIBATCH.momentum, cholesky_only
        )
        moved = current.with_vector(current.to_vector() - step.update)
        losses, _ = _draw_batch(problem, key, draw_count, counts).evaluate(moved)
        table = state.table.at[state.draw_count - start].set(
            step.info._replace(losses=losses).pack()
        )
        full_loss = lax.cond(
            draw_count % interval == 0,
            lambda: problem.evaluate(moved)[0].sum().astype(float),
            lambda: state.best.loss,
        )
        best = select_tree(
            full_loss < state.best.loss, BestParams(moved.leaves, full_loss), state.best
        )
        return _LoopState(draw_count, moved.leaves, optimizer_state, best, table)

    def cond_fn(state: _LoopState) -> Array:
        return (state.draw_count < stop) & ~jnp.isnan(state.optimizer_state.loss)

    table = StepInfo.create_table(len(problem.loss_names), JAX_BACKEND)
    initial = _LoopState(jnp.asarray(start), point.leaves, *carry, table)
    return lax.while_loop(cond_fn, body_fn, initial)
