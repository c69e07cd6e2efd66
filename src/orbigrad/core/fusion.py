"""Expand small matrix products into multiply and sum, which XLA fuses on a CPU."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from orbigrad.core.budget import is_cpu_backend
from orbigrad.core.program import Operation, primitives, trace
from orbigrad.core.trees import PyTree

# Heuristic: a product with more multiplications than this amortises the cost of a library call.
_MAX_FUSED_MULTIPLICATIONS = 2048


def call_fused(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `fn(*args)` with small products expanded, which halves a small model's step time."""
    if not is_cpu_backend():
        return fn(*args)
    outputs, _ = trace(fn, *args).run(jax.tree.leaves(args), _apply_fused)
    return outputs


class _OperandAxes(NamedTuple):
    """The axes of one operand of `dot_general`, by role."""

    batch: Sequence[int]
    contracted: Sequence[int]
    free: Sequence[int]


def _classify_axes(operand: Array, contracted: Sequence[int], batch: Sequence[int]) -> _OperandAxes:
    free = [axis for axis in range(operand.ndim) if axis not in (*contracted, *batch)]
    return _OperandAxes(batch, contracted, free)


def _apply_fused(operation: Operation, *values: Array) -> Sequence[Array]:
    if operation.primitive is primitives.dot_general_p:
        left, right = values
        contracted, batch = operation.params["dimension_numbers"]
        left_axes, right_axes = map(_classify_axes, values, contracted, batch, strict=True)
        shared_axes = (*left_axes.contracted, *left_axes.batch)
        shared_size = math.prod(left.shape[axis] for axis in shared_axes)
        has_one_dtype = left.dtype == right.dtype == operation.params["preferred_element_type"]
        if has_one_dtype and 0 < left.size * right.size <= _MAX_FUSED_MULTIPLICATIONS * shared_size:
            return [_expand_product(left, right, left_axes, right_axes)]
    return operation.apply(*values)


def _expand_product(
    left: Array, right: Array, left_axes: _OperandAxes, right_axes: _OperandAxes
) -> Array:
    """Broadcast both operands to the axes (batch, left free, contracted, right free), and sum."""
    start = len(left_axes.batch) + len(left_axes.free)
    left = jnp.transpose(left, (*left_axes.batch, *left_axes.free, *left_axes.contracted))
    left = left[(..., *[None] * len(right_axes.free))]
    right = jnp.transpose(right, (*right_axes.batch, *right_axes.contracted, *right_axes.free))
    right = jnp.expand_dims(right, range(len(left_axes.batch), start))
    summed_axes = tuple(range(start, start + len(left_axes.contracted)))
    return jnp.sum(left * right, summed_axes, left.dtype)
