"""JJᵀ for factors that are sharded over devices, or too large to hold at once.

Each device computes the rows of its local samples. A narrow column block of every shard is
all-gathered, and multiplied with half of the local samples: those that follow its index
cyclically. Symmetry gives the other entries, so the work is that of a triangle, and is the same on
every device.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from orbigrad.core.budget import MEMORY, get_element_limit
from orbigrad.core.chunks import slice_samples, split_evenly
from orbigrad.core.devices import all_gather, get_device_count, map_devices
from orbigrad.core.trees import PyTree
from orbigrad.jacobian.config import GRAM
from orbigrad.jacobian.gram import compute_cross_gram, count_operand_elements
from orbigrad.jacobian.row_blocks import RowBlock, Shapes


class _TermRows(NamedTuple):
    row_block: RowBlock
    shape: tuple[int, int]  # (samples, rows per sample)


def compute_distributed_gram(
    row_blocks: Sequence[RowBlock], shapes: Shapes, dtype: DTypeLike
) -> Array:
    """Return a matrix whose lower triangle is that of JJᵀ."""
    terms = list(map(_TermRows, row_blocks, shapes, strict=True))

    def compute_block(i: int, j: int) -> Array:
        if j > i:
            return jnp.zeros((np.prod(shapes[i]), np.prod(shapes[j])), dtype)
        return _compute_term_pair(terms[i], terms[j], i == j, dtype)

    return jnp.block([[compute_block(i, j) for j in range(len(terms))] for i in range(len(terms))])


def _get_sample_limit(term: _TermRows, dtype: DTypeLike) -> int:
    """Return the maximum samples of `term` in one operand of a tile."""
    sample_count, rows_per_sample = term.shape
    element_count = max(
        1, count_operand_elements([term.row_block.get_block_shapes()], [term.shape])
    )
    limit = get_element_limit(MEMORY.gram_block_fraction, dtype) * sample_count // element_count
    if term.row_block.max_chunk_size is None:
        return min(limit, MEMORY.max_cached_gram_block_rows // rows_per_sample)
    return limit


def _compute_term_pair(
    left: _TermRows, right: _TermRows, is_diagonal: bool, dtype: DTypeLike
) -> Array:
    """Return the inner products of the rows of `left` with those of `right`."""
    device_count = get_device_count()
    left_count, left_rows = left.shape
    right_count, right_rows = right.shape
    left_shard_size = -(-left_count // device_count)
    right_shard_size = -(-right_count // device_count)
    shard_limit = right_shard_size // GRAM.shard_divisor if device_count > 1 else right_shard_size
    gathered_limit = min(_get_sample_limit(right, dtype), shard_limit)
    block_count, width = split_evenly(right_shard_size, gathered_limit // device_count)
    span = min(left_shard_size, left_shard_size // 2 + width) if is_diagonal else left_shard_size
    tile_count, height = split_evenly(span, _get_sample_limit(left, dtype))
    tile_shapes = (height, left_rows), (device_count * width, right_rows)

    def compute_shard(left_samples: PyTree, right_samples: PyTree) -> Array:
        def write_column_block(block_index: Array, shard: Array) -> Array:
            start = jnp.minimum(block_index * width, right_shard_size - width)
            right_blocks = right.row_block.compute_blocks(
                slice_samples(right_samples, start, width)
            )
            right_blocks = all_gather(right_blocks) if device_count > 1 else right_blocks

            def compute_tile(indices: Array) -> Array:
                tile_samples = jax.tree.map(lambda x: x[indices], left_samples)
                left_blocks = left.row_block.compute_blocks(tile_samples)
                return compute_cross_gram(left_blocks, right_blocks, tile_shapes, dtype)

            offsets = jnp.arange(tile_count * height).reshape(tile_count, height)
            tiles = lax.map(compute_tile, (start + offsets) % left_shard_size)
            columns = tiles.reshape(tile_count * height, left_rows, device_count, -1)[:span]
            columns = jnp.pad(columns, [(0, left_shard_size - span), (0, 0), (0, 0), (0, 0)])
            columns = jnp.roll(columns, start, 0)
            return lax.dynamic_update_slice_in_dim(shard, columns, start * right_rows, 3)

        shape = left_shard_size, left_rows, device_count, right_shard_size * right_rows
        shard = lax.fori_loop(0, block_count, write_column_block, jnp.zeros(shape, dtype))
        return shard.reshape(left_shard_size * left_rows, -1)

    samples = left.row_block.samples, right.row_block.samples
    if device_count == 1:
        gram = compute_shard(*samples)
    else:
        padded_gram = map_devices(compute_shard, *samples)
        gram = padded_gram[: left_count * left_rows, : right_count * right_rows]
    sample_indices = jnp.arange(len(gram)) // left_rows
    cyclic_distances = (sample_indices[:, None] - sample_indices[None]) % left_shard_size
    is_computed = cyclic_distances <= left_shard_size // 2
    return jnp.where(is_computed, gram, gram.T) if is_diagonal else gram
