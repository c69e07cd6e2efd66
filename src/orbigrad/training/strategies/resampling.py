"""Training on a problem that is drawn again at each step.

A step can fit its own samples far better than any others. So every loss that is recorded or
compared is that of the next draw, on which the params have not been trained.

After each window of steps, the params are compared with those of the last successful comparison. If
they are worse, the steps have fitted the noise of their draws. Then the subsample grows. On all
samples the steps are undone instead, and the damping gets a lower bound that progress reduces.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import override

import numpy as np

from orbigrad.inverses.arguments import raise_not_finite
from orbigrad.training.config import DAMPING, RESAMPLING
from orbigrad.training.executor import Executor, IterationResult, Leaves
from orbigrad.training.levenberg_marquardt import LevenbergMarquardt
from orbigrad.training.problem_function import ProblemSampler
from orbigrad.training.records import Records, create_records, create_restart_record
from orbigrad.training.state import Termination
from orbigrad.training.strategies.base import (
    Advance,
    InitialConditions,
    StrategyState,
    TrainingStrategy,
)
from orbigrad.training.subsampling import SampleLosses, Subsampler, SubsamplingState

_FINAL_TERMINATIONS = Termination.NOT_FINITE, Termination.ZERO_JACOBIAN


@dataclass(frozen=True)
class ResamplingState(StrategyState):
    draw_params: Leaves  # which the problem function was given
    executor: Executor  # of the current draw
    sample_losses: SampleLosses  # of the current draw at `params`
    rollback_params: Leaves  # at the last successful comparison
    window_dampings: np.ndarray  # of the steps since the last comparison; NaN for those to come
    subsampling: SubsamplingState = field(default_factory=SubsamplingState)
    step_count: int = 0
    stationary_count: int = 0  # consecutive draws on which no step reduced the loss
    min_damping: float = 0.0
    noisy_step_count: int = 0


class ResamplingStrategy(TrainingStrategy[ResamplingState]):
    settings = ("a problem function",)
    has_fixed_data = False

    def __init__(self, sampler: ProblemSampler, initial: InitialConditions, min_steps: int) -> None:
        """Where the user has set the number of steps, the problem may follow a schedule."""
        self.sampler, self.initial, self.min_steps = sampler, initial, min_steps
        self.problem = sampler.first
        self.first_executor = self._draw(0, initial.point.leaves)
        self.subsampler = Subsampler(self.first_executor.plan.schedule, initial.seed)

    @override
    def init(self, params: Leaves) -> ResamplingState:
        executor = self.first_executor
        losses = executor.compute_sample_losses(params)
        if not np.isfinite(losses.loss):
            raise_not_finite(self.problem, self.initial.point)
        common = params, losses.loss, Termination.NONE, self.initial.lm_state
        return ResamplingState(*common, params, executor, losses, params, _create_window())

    @override
    def advance(
        self, state: ResamplingState, max_iterations: float, max_steps: float
    ) -> Advance[ResamplingState]:
        damping = np.clip(state.lm_state.damping, state.min_damping, DAMPING.maximum)
        lm_state, subsampling = state.lm_state.clear_history(), state.subsampling
        is_last_stage = self.subsampler.is_last_stage(subsampling)
        result = state.executor.run_iterations(
            state.params,
            lm_state._replace(damping=damping),
            subsampling.stage_index,
            None if is_last_stage else self.subsampler.draw(subsampling, state.sample_losses),
            max_iterations=np.inf if is_last_stage else 1,
        )
        record = create_records(result.info, self.subsampler.count_rows(subsampling))[-1:]
        if is_last_stage and result.termination in _FINAL_TERMINATIONS:
            return Advance(replace(state, termination=result.termination), record[:0])

        window = np.append(state.window_dampings[1:], damping)
        state = replace(state, lm_state=result.lm_state, window_dampings=window)
        state, has_improved = self._redraw(state, result.params), True
        if np.isfinite(window).all() or not np.isfinite(state.loss):
            state, has_improved = self._compare_with_rollback(state)
        record["losses"] = state.sample_losses.losses
        if is_last_stage:
            return Advance(self._check_termination(state, result), record)
        subsampling = self.subsampler.update(subsampling, result.info, state.loss)
        is_overfitting = self.subsampler.is_overfitting(subsampling, result.lm_state)
        if is_overfitting or result.termination or not has_improved:
            subsampling = subsampling.enter_stage(subsampling.stage_index + 1)
        return Advance(replace(state, subsampling=subsampling), record)

    def _compare_with_rollback(self, state: ResamplingState) -> tuple[ResamplingState, bool]:
        """Return the state after a window, and whether its steps have reduced the loss."""
        reference = state.executor.compute_sample_losses(state.rollback_params).loss
        typical_damping = float(np.nanmedian(state.window_dampings))
        state = replace(state, window_dampings=_create_window())
        if state.loss <= reference:
            is_clear = reference - state.loss > RESAMPLING.clear_reduction * abs(reference)
            min_damping = 0.0 if is_clear else RESAMPLING.min_damping_decrease * state.min_damping
            return replace(state, rollback_params=state.params, min_damping=min_damping), True
        if is_last_stage := self.subsampler.is_last_stage(state.subsampling):
            increased = RESAMPLING.min_damping_increase * max(state.min_damping, typical_damping)
            state = replace(state, min_damping=min(increased, DAMPING.maximum))
        if is_last_stage or not np.isfinite(state.loss):
            state = _move_to(state, state.rollback_params)
        return state, False

    def _check_termination(
        self, state: ResamplingState, result: IterationResult
    ) -> ResamplingState:
        is_stationary = result.termination or not result.info.is_accepted[-1]
        stationary_count = state.stationary_count + 1 if is_stationary else 0
        noisy_step_count = state.noisy_step_count
        if state.min_damping >= RESAMPLING.noisy_damping:
            noisy_step_count += 1
        elif state.min_damping < RESAMPLING.recovered_damping:
            noisy_step_count = 0
        is_noise_limited = state.min_damping >= DAMPING.maximum or (
            self.min_steps > 0 and noisy_step_count >= RESAMPLING.max_noisy_steps
        )
        termination = Termination.NONE
        if state.step_count >= self.min_steps:
            if stationary_count >= RESAMPLING.max_stationary_draws:
                termination = result.termination or Termination.NO_PROGRESS
            elif is_noise_limited:
                termination = Termination.SAMPLING_NOISE
        return replace(
            state,
            termination=termination,
            stationary_count=stationary_count,
            noisy_step_count=noisy_step_count,
        )

    @override
    def finalize(self, state: ResamplingState) -> tuple[ResamplingState, Records | None]:
        rolled_back = _move_to(state, state.rollback_params)
        return state if state.loss <= rolled_back.loss else rolled_back, None

    @override
    def recompute_loss(self, state: ResamplingState) -> float:
        return state.sample_losses.loss if self.sampler.is_deterministic else state.loss

    @override
    def reset(self, state: ResamplingState, params: Leaves) -> ResamplingState:
        return self._redraw(replace(self.init(params), step_count=state.step_count - 1), params)

    @override
    def restore(self, state: ResamplingState) -> ResamplingState:
        if state.step_count < self.min_steps and state.termination not in _FINAL_TERMINATIONS:
            state = replace(state, termination=Termination.NONE)  # it had a lower step limit
        executor = self._draw(state.step_count, state.draw_params)
        losses = executor.compute_sample_losses(state.params)
        stage_index = min(state.subsampling.stage_index, self.subsampler.schedule.last_index)
        subsampling = replace(state.subsampling, stage_index=stage_index)
        return replace(state, executor=executor, sample_losses=losses, subsampling=subsampling)

    @override
    def get_program_key(self, state: ResamplingState) -> Hashable:
        stage_index = state.subsampling.stage_index
        return stage_index if state.executor.is_compiled(stage_index) else None

    @override
    def get_executor(self, state: ResamplingState) -> Executor:
        return state.executor

    @override
    def is_symmetry_check_due(self, state: ResamplingState) -> bool:
        # Noise keeps the other entries moving, and a schedule keeps a stationary run going.
        is_stationary = state.stationary_count == RESAMPLING.max_stationary_draws
        return is_stationary or state.step_count == RESAMPLING.symmetry_check_step

    @override
    def restart(self, state: ResamplingState, params: Leaves) -> Advance[ResamplingState]:
        state = replace(
            self._redraw(state, params),
            termination=Termination.NONE,
            lm_state=LevenbergMarquardt().init(self.initial.point.dtype),
            rollback_params=params,
            window_dampings=_create_window(),
            stationary_count=0,
            min_damping=0.0,
            noisy_step_count=0,
        )
        row_count = self.subsampler.count_rows(state.subsampling)
        return Advance(state, create_restart_record(state.sample_losses.losses, row_count))

    def _draw(self, step: int, params: Leaves) -> Executor:
        problem = self.sampler.draw(step, self.initial.point.with_leaves(params))
        return Executor.create(problem, self.initial.point)

    def _redraw(self, state: ResamplingState, params: Leaves) -> ResamplingState:
        step_count = state.step_count + 1
        executor = self._draw(step_count, params)
        state = replace(state, step_count=step_count, draw_params=params, executor=executor)
        return _move_to(state, params)


def _move_to(state: ResamplingState, params: Leaves) -> ResamplingState:
    losses = state.executor.compute_sample_losses(params)
    return replace(state, params=params, sample_losses=losses, loss=losses.loss)


def _create_window() -> np.ndarray:
    return np.full(RESAMPLING.window_size, np.nan)
