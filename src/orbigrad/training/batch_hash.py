"""A hash of a problem's samples, by which `optimizer` tells a new minibatch from the last one."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray

from orbigrad.core.params import Parameters
from orbigrad.core.program import trace
from orbigrad.core.trees import is_concrete, to_real
from orbigrad.problems.output_losses import Sample
from orbigrad.problems.problem import Problem
from orbigrad.problems.term import Term

# A function may close over a whole data set, of which a step must not read every entry.
MAX_CLOSURE_ENTRIES = 2**14


def hash_batch(problem: Problem, point: Parameters) -> Array:
    """Return a uint32 hash of each term's data, weights, noise and closed-over arrays.

    It does not depend on the order of the samples, on samples of weight 0, or on the terms' scales.
    """
    total = jnp.uint32(0)
    for term in problem.terms:
        total = _mix_bits(total + _hash_samples(term))
        total = _mix_bits(total + _hash_closure(_find_closure_arrays(term, point)))
    return total


def _hash_samples(term: Term) -> Array:
    hashes = jnp.zeros(term.count, np.uint32)
    for leaf in jax.tree.leaves((term.data, term.weights)):
        is_per_sample = leaf.shape[:1] == (term.count,)  # noise may be shared by all samples
        hashes = _mix_bits(hashes + (jax.vmap(_hash_array) if is_per_sample else _hash_array)(leaf))
    if term.weights is not None:
        hashes = jnp.where(term.weights > 0, hashes, 0)
    return jnp.sum(hashes, dtype=np.uint32)


def _find_closure_arrays(term: Term, point: Parameters) -> list[Any]:
    """Return the arrays that the term's loss reads, other than its params and its sample.

    Floating-point scalars are coefficients like the term's scale, and are left out.
    """

    def compute_loss(point: Parameters, sample: Sample) -> Array:
        return term.output_loss.loss(term.evaluate(point.to_tree(), sample), sample)

    program = trace(compute_loss, point, term.sample)
    used = {index for operation in program.operations for index in operation.inputs}
    return [
        value
        for index, value in program.constants.items()
        if index in used
        and isinstance(array_type := program.types[index], ShapedArray)
        and (array_type.ndim > 0 or not jnp.issubdtype(array_type.dtype, jnp.inexact))
    ]


def _hash_closure(arrays: list[Any]) -> Array:
    """Concrete arrays are hashed on the host, so that they add no operations to the program."""
    checksum, total = 0, jnp.uint32(0)
    for array in arrays:
        if is_concrete(array):
            with jax.ensure_compile_time_eval():
                checksum = zlib.crc32(np.asarray(_unwrap_keys(array)).tobytes(), checksum)
            continue
        if array.size > MAX_CLOSURE_ENTRIES:
            indices = np.random.default_rng(0).integers(array.size, size=MAX_CLOSURE_ENTRIES)
            array = array.ravel()[indices]
        total = _mix_bits(total + _hash_array(array))
    return total + np.uint32(checksum)


def _unwrap_keys(array: Any) -> Any:
    is_key = isinstance(array, Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


def _hash_array(array: Array) -> Array:
    array = to_real(_unwrap_keys(array))
    if array.dtype.itemsize < 4:
        array = array.astype(np.float32)
    words = lax.bitcast_convert_type(array, np.uint32).ravel()
    offsets = _mix_bits(jnp.arange(1, words.size + 1, dtype=np.uint32))
    return jnp.sum(_mix_bits(words + offsets), dtype=np.uint32)


def _mix_bits(words: Array) -> Array:
    """Apply the 32-bit finaliser of MurmurHash3, a bijection."""
    words = (words ^ (words >> 16)) * np.uint32(0x85EBCA6B)
    words = (words ^ (words >> 13)) * np.uint32(0xC2B2AE35)
    return words ^ (words >> 16)
