"""A few weighted samples that represent a whole problem, and when to use more of them.

Samples with a large recent loss are the most likely to be drawn: there the model is wrong, or goes
wrong if they are left out. Priority sampling (Duffield, Lund and Thorup, 2007) draws a fixed number
without replacement, with weights that make the loss unbiased.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orbigrad.core.backend import AnyArray
from orbigrad.problems.problem import Problem
from orbigrad.training.config import SUBSAMPLING
from orbigrad.training.schedule import SampleCounts, SampleSizeSchedule
from orbigrad.training.state import LMState, StepInfo


class SampleLosses(NamedTuple):
    """The losses of a problem at one point."""

    losses: np.ndarray  # of each term
    weights: list[np.ndarray]  # of each sample in the total
    scores: list[np.ndarray]  # each sample's loss, relative to the mean of its term

    @staticmethod
    def create(
        losses: AnyArray, weights: Sequence[AnyArray], sample_losses: Sequence[AnyArray]
    ) -> SampleLosses:
        weights = [np.asarray(x, float) for x in weights]
        pairs = zip(sample_losses, weights, strict=True)
        with np.errstate(all="ignore"):  # the callers test the total loss first
            scores = [_normalize(np.where(w > 0, np.asarray(x, float), 0), w) for x, w in pairs]
        return SampleLosses(np.asarray(losses, float), weights, scores)

    @property
    def loss(self) -> float:
        return float(self.losses.sum())

    def smooth_scores(self, previous_scores: Sequence[np.ndarray]) -> SampleLosses:
        decay, pairs = SUBSAMPLING.score_decay, zip(previous_scores, self.scores, strict=True)
        return self._replace(scores=[decay * old + (1 - decay) * new for old, new in pairs])


def _normalize(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    total = np.sum(values * weights)
    return values / total * weights.sum() if total > 0 else np.ones_like(values)


def draw_by_priority(
    sizes: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` indices, drawn in proportion to `sizes`, and their inverse probabilities."""
    # The appended entry is the threshold if all samples are drawn.
    priorities = np.append(sizes / (1 - rng.random(len(sizes))), -1)
    order = np.argpartition(-priorities, count)
    indices, threshold = np.sort(order[:count]), priorities[order[count]]
    return indices, np.maximum(1, threshold / np.where(sizes[indices] > 0, sizes[indices], np.inf))


class Subsample(NamedTuple):
    """Some samples of each term, with weights that make up for the others."""

    indices: list[AnyArray]
    weights: list[AnyArray]

    @staticmethod
    def draw(losses: SampleLosses, counts: SampleCounts, rng: np.random.Generator) -> Subsample:
        subsample = Subsample([], [])
        for count, scores, weights in zip(counts, losses.scores, losses.weights, strict=True):
            sizes = weights * (_normalize(np.sqrt(scores), weights) + SUBSAMPLING.uniform_priority)
            indices, factors = draw_by_priority(sizes, count, rng)
            subsample.indices.append(indices)
            subsample.weights.append(weights[indices] * factors)
        return subsample

    def select(self, problem: Problem) -> Problem:
        triples = zip(problem.terms, self.indices, self.weights, strict=True)
        terms = tuple(term.take_samples(indices, weights) for term, indices, weights in triples)
        return dataclasses.replace(problem, terms=terms)


@dataclass(frozen=True)
class SubsamplingState:
    stage_index: int = 0  # it never decreases
    draw_count: int = 0
    generalization_gap: float = 0.0  # the running mean of log(full loss / subsample loss)

    def enter_stage(self, stage_index: int) -> SubsamplingState:
        return SubsamplingState(stage_index, self.draw_count)


@dataclass(frozen=True)
class Subsampler:
    schedule: SampleSizeSchedule
    seed: Sequence[int]

    def is_last_stage(self, state: SubsamplingState) -> bool:
        return state.stage_index >= self.schedule.last_index

    def count_rows(self, state: SubsamplingState) -> int:
        return self.schedule.count_rows(self.schedule.stages[state.stage_index])

    def draw(self, state: SubsamplingState, losses: SampleLosses) -> Subsample:
        rng = np.random.default_rng([*self.seed, state.draw_count])
        return Subsample.draw(losses, self.schedule.stages[state.stage_index], rng)

    def update(self, state: SubsamplingState, info: StepInfo, full_loss: float) -> SubsamplingState:
        """Record one iteration on a subsample, after which all samples had `full_loss`."""
        gap, subsample_loss = state.generalization_gap, float(info.total_loss[-1])
        if info.is_accepted[-1] and subsample_loss > 0 and 0 < full_loss < np.inf:
            observed = math.log(full_loss) - math.log(subsample_loss)
            gap += SUBSAMPLING.generalization_smoothing * (observed - gap)
        return SubsamplingState(state.stage_index, state.draw_count + 1, gap)

    def is_overfitting(self, state: SubsamplingState, lm_state: LMState) -> bool:
        """Whether the steps fit the subsample and not the problem, so that it has to grow."""
        is_saturated = lm_state.rank > SUBSAMPLING.max_rank_fraction * self.count_rows(state)
        max_gap = math.log(SUBSAMPLING.max_generalization_ratio)
        return bool(is_saturated and state.generalization_gap > max_gap)
