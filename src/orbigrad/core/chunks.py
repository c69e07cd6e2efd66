"""Loops over an axis in equal chunks, so that memory stays bounded and code compiles once."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from orbigrad.core.trees import PyTree, select_tree


def slice_samples(xs: PyTree, start: ArrayLike, size: int) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), xs)


def split_evenly(length: int, max_size: int) -> tuple[int, int]:
    """Return the count and size of the fewest equal chunks of at most `max_size` entries."""
    chunk_count = -(-length // max(max_size, 1))
    return chunk_count, -(-length // chunk_count)


def fold_chunks[Carry](
    body_fn: Callable[[Carry, ArrayLike, int, Array], Carry],
    carry: Carry,
    length: int,
    max_size: int,
) -> Carry:
    """Run `body_fn(carry, start, size, is_new)` over chunks that cover `length`.

    The last chunk may overlap the previous one. `is_new` is False for the repeated entries.
    """
    chunk_count, size = split_evenly(length, max_size)
    if chunk_count == 1:
        return body_fn(carry, 0, size, jnp.ones(size, bool))

    def process_chunk(index: Array, carry: Carry) -> Carry:
        start = jnp.minimum(index * size, length - size)
        return body_fn(carry, start, size, start + jnp.arange(size) >= index * size)

    # Without remat, reverse mode would store the intermediate values of all chunks at once.
    return lax.fori_loop(0, chunk_count, jax.checkpoint(process_chunk, prevent_cse=False), carry)


def map_chunks(fn: Callable[[PyTree], PyTree], xs: PyTree, max_size: int) -> PyTree:
    """Return `vmap(fn)(xs)`, evaluated on at most `max_size` entries at a time.

    `lax.map` would compile `fn` a second time for the remainder.
    """
    length = len(jax.tree.leaves(xs)[0])
    chunk_count, size = split_evenly(length, max_size)
    if chunk_count == 1:
        return jax.vmap(fn)(xs)
    batched_fn = jax.jit(jax.vmap(fn))  # jit reuses the trace of `eval_shape`

    def write_chunk(outputs: PyTree, start: ArrayLike, _size: int, _is_new: Array) -> PyTree:
        chunk_outputs = batched_fn(slice_samples(xs, start, size))
        return jax.tree.map(
            lambda output, chunk: lax.dynamic_update_slice_in_dim(output, chunk, start, 0),
            outputs,
            chunk_outputs,
        )

    shapes = jax.eval_shape(batched_fn, slice_samples(xs, 0, size))
    zeros = jax.tree.map(lambda s: jnp.zeros((length, *s.shape[1:]), s.dtype), shapes)
    return fold_chunks(write_chunk, zeros, length, max_size)


@jax.custom_batching.custom_vmap
def _reduce_any(flag: Array) -> Array:
    return flag


@_reduce_any.def_vmap
def _reduce_over_batch(_size: int, _is_batched: Sequence[bool], flag: Array) -> tuple[Array, bool]:
    return _reduce_any(jnp.any(flag)), False


def replace_if[T](condition: Array, compute: Callable[[], T], default: T) -> T:
    """Return `compute()` if `condition` holds, and else `default`.

    Unlike a plain `cond`, this skips `compute` under `vmap` if `condition` is False everywhere.
    """
    computed = lax.cond(_reduce_any(condition), compute, lambda: default)
    return select_tree(condition, computed, default)
