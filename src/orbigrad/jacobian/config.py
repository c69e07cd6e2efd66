"""The constants that affect the speed of J. Those for memory are in `core/budget.py`.

All are heuristic. benchmarks/step.py measures their combined effect on a CPU.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class FactorConfig:
    max_pieces: int = 16  # matrices in one factored leaf; each adds to the compile time
    # Up to this count, an unrolled sum over streams fuses into one pass, and beats a reduction.
    max_unrolled_streams: int = 6
    elementwise_cost: int = 24  # of an elementwise multiply-add, relative to one in a matmul


@dataclass(frozen=True)
class GramConfig:
    # On a CPU the products of a tile should fit in the cache. An accelerator needs few, large
    # launches. A tile has one factor row for each row and stream.
    cpu_tile_rows: int = 256
    cpu_tile_factor_rows: int = 640
    accelerator_tile_factor_rows: int = 4096
    # A loop copies the rows of each tile repeatedly. Above this width, unrolling it costs less.
    max_looped_width: int = 8000
    unrolled_tile_count: int = 6  # along each axis
    min_unrolled_tile_rows: int = 160
    # Narrower dense blocks multiply faster if concatenated. For wider ones the copy costs more.
    min_separate_width: int = 200
    # A gathered block is at most this part of a shard, or it would undo the sharding.
    shard_divisor: int = 4


FACTORS = FactorConfig()
GRAM = GramConfig()
