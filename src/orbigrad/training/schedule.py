"""How many samples of each term a step reads, and how many columns its sketch has.

A damped J has a numerical rank far below its dimensions, above all early in a run. A step needs
only about twice as many rows or columns as that rank.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from orbigrad.training.config import SUBSAMPLING

type SampleCounts = tuple[int, ...]  # one for each term


@dataclass(frozen=True)
class SampleSizeSchedule:
    """The sample counts of each stage. The last stage has all samples."""

    stages: tuple[SampleCounts, ...]
    rows_per_sample: tuple[int, ...]
    parameter_count: int

    @staticmethod
    def create(
        counts: SampleCounts, rows_per_sample: tuple[int, ...], parameter_count: int
    ) -> SampleSizeSchedule:
        stages, size = [], float(SUBSAMPLING.min_rows)
        max_rows = SUBSAMPLING.max_fraction * math.sumprod(counts, rows_per_sample)
        while size <= SUBSAMPLING.max_rows_per_parameter * parameter_count:
            stage = allocate_rows(size, counts, rows_per_sample)
            if math.sumprod(stage, rows_per_sample) > max_rows:
                break
            if stage not in stages:
                stages.append(stage)
            size *= SUBSAMPLING.growth_factor
        return SampleSizeSchedule((*stages, counts), rows_per_sample, parameter_count)

    @property
    def last_index(self) -> int:
        return len(self.stages) - 1

    def count_rows(self, counts: SampleCounts) -> int:
        return int(math.sumprod(counts, self.rows_per_sample))

    def get_sketch_size(self, rank: float) -> int | None:
        """Return the columns of a sketch of all rows for this rank, or None if none saves work."""
        size = SUBSAMPLING.min_rows
        while size < SUBSAMPLING.sketch_oversampling * rank:
            size = round(size * SUBSAMPLING.growth_factor)
        dimension = min(self.count_rows(self.stages[-1]), self.parameter_count)
        return size if size <= SUBSAMPLING.max_fraction * dimension else None


def allocate_rows(
    row_count: float, counts: Sequence[int], rows_per_sample: Sequence[int]
) -> SampleCounts:
    """Divide rows among the terms in proportion to the square roots of their sizes."""
    roots = {i: math.sqrt(count * rows_per_sample[i]) for i, count in enumerate(counts)}
    min_rows = SUBSAMPLING.min_term_fraction * SUBSAMPLING.min_rows / len(counts)
    allocation = list(counts)
    for index in sorted(roots, key=roots.__getitem__):
        proportional = row_count * roots[index] / sum(roots.values())
        quota = max(proportional, min(row_count / len(roots), min_rows)) / rows_per_sample[index]
        allocation[index] = min(counts[index], max(1, math.ceil(quota)))
        row_count -= allocation[index] * rows_per_sample[index]
        del roots[index]
    return tuple(allocation)
