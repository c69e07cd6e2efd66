"""Give a function the same result for integer data as for floats, while indices keep working.

The data keep their dtype. When the function is traced, its use of each integer leaf decides:

- Labels, indices, bit patterns and PRNG keys are passed unchanged.
- A leaf that enters arithmetic is widened, and `overflow.py` covers what still overflows.
- A leaf is converted to float if the function accepts only that. So is one that enters control
  flow, if the function accepts a float: `overflow.py` cannot enter a custom derivative.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from orbigrad.core.conversion import PRECISION_ADVICE, find_merged_values
from orbigrad.core.hosts import spans_hosts
from orbigrad.core.laplacian import TERM_PARAMS
from orbigrad.core.program import Program, trace
from orbigrad.core.trees import PyTree, is_concrete, pytree_dataclass
from orbigrad.problems.overflow import (
    CONTROL_FLOW,
    find_numeric_operations,
    get_bodies,
    get_operands,
    has_dtype,
    is_bitwise,
    is_integer_arithmetic,
    run_without_overflow,
)

type Dtypes = tuple[np.dtype, ...]


def guard_integers(
    fn: Callable[..., PyTree], data: Sequence[PyTree], labels: Sequence[str]
) -> Callable[..., PyTree]:
    """Wrap `fn(params, *sample)` if `data` has integer leaves. `labels` names the leaves."""
    leaves = jax.tree.leaves(data)
    if not any(map(_is_integer, leaves)):
        return fn
    indices = [i for i, leaf in enumerate(leaves) if _is_integer(leaf) and _needs_float64(leaf)]
    return _IntegerGuard(fn, tuple((index, labels[index]) for index in indices))


def remove_integer_guard(fn: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """Return the function that `guard_integers` wrapped, or else `fn` itself."""
    return fn.fn if isinstance(fn, _IntegerGuard) else fn


def _is_integer(leaf: Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.integer)


def _needs_float64(leaf: Array) -> bool:
    is_readable = is_concrete(leaf) and not spans_hosts(leaf)
    is_wide = leaf.dtype.itemsize >= 4
    return is_wide and is_readable and bool(find_merged_values(np.asarray(leaf), np.float32))


@pytree_dataclass
class _IntegerGuard:
    fn: Callable[..., PyTree]
    # The index and label of each leaf whose distinct values would merge in float32.
    large_leaves: tuple[tuple[int, str], ...] = jax.tree.static()

    def __call__(self, params: PyTree, *sample: PyTree) -> PyTree:
        tracer = _DtypeTracer(self.fn, params, sample)
        dtypes = tracer.choose_dtypes(dict(self.large_leaves))
        leaves = [
            leaf if leaf.dtype == dtype else leaf.astype(dtype)
            for leaf, dtype in zip(tracer.leaves, dtypes, strict=True)
        ]
        if (program := tracer.try_trace(dtypes)) is None:
            return self.fn(params, *sample)  # raises the function's own error
        for index, label in self.large_leaves:
            if dtypes[index] == np.float32 or _find_usage(program, index).rounds_raw_value:
                raise ValueError(
                    f"{label} has distinct integers that are equal in float32, to which the "
                    f"function converts them. {PRECISION_ADVICE}"
                )
        indices = [index for index, leaf in enumerate(leaves) if _is_integer(leaf)]
        if any(_find_usage(program, index).has_numeric_arithmetic for index in indices):
            return run_without_overflow(program, leaves)
        return tracer.call(leaves)


class _DtypeTracer:
    """Traces one call of the user's function with different dtypes of the sample's leaves."""

    def __init__(self, fn: Callable[..., PyTree], params: PyTree, sample: PyTree) -> None:
        self.leaves, structure = jax.tree.flatten(sample)
        param_dtypes = (getattr(leaf, "dtype", None) for leaf in jax.tree.leaves(params))
        is_double = any(dtype in (np.float64, np.complex128) for dtype in param_dtypes if dtype)
        is_double = is_double and jax.dtypes.canonicalize_dtype(float) == np.float64
        self.int_dtype = np.dtype(np.int64 if is_double else np.int32)
        self.float_dtype = np.dtype(np.float64 if is_double else np.float32)

        def call(leaves: Sequence[Array]) -> PyTree:
            # A stateful module may only be mutated in the trace that created it.
            token = TERM_PARAMS.set(copy := jax.tree.map(lambda leaf: leaf, params))
            try:
                return fn(copy, *structure.unflatten(leaves))
            finally:
                TERM_PARAMS.reset(token)

        self.call = jax.jit(call)  # so that the final call reuses the trace
        self.try_trace = functools.cache(self._try_trace)

    def _try_trace(self, dtypes: Dtypes) -> Program | None:
        pairs = zip(self.leaves, dtypes, strict=True)
        try:
            return trace(self.call, [jax.ShapeDtypeStruct(x.shape, dtype) for x, dtype in pairs])
        except Exception:  # the function may reject a dtype with any exception type
            return None

    def choose_dtypes(self, large_leaves: dict[int, str]) -> Dtypes:
        dtypes = tuple(leaf.dtype for leaf in self.leaves)
        indices = [index for index, leaf in enumerate(self.leaves) if _is_integer(leaf)]
        if self.try_trace(dtypes) is None:
            # For example, a derivative with respect to x, or a negative power of it.
            subsets = [[index] for index in indices]
            subsets += [[other for other in indices if other != index] for index in indices]
            candidates = (_replace_dtypes(dtypes, x, self.float_dtype) for x in [*subsets, indices])
            dtypes = next(filter(self.try_trace, candidates), dtypes)
        for index in indices:
            program = self.try_trace(dtypes)
            if program is None or dtypes[index].kind == "f":
                continue
            usage = _find_usage(program, index)
            is_exact = index not in large_leaves or self.float_dtype == np.float64
            as_float = _replace_dtypes(dtypes, [index], self.float_dtype)
            if usage.enters_control_flow and is_exact and self.try_trace(as_float):
                dtypes = as_float
            elif self._needs_widening(dtypes[index], usage):
                widened = _replace_dtypes(dtypes, [index], self.int_dtype)
                if _have_same_float_operations(program, self.try_trace(widened)):
                    dtypes = widened
        return dtypes

    def _needs_widening(self, dtype: np.dtype, usage: _Usage) -> bool:
        if dtype.itemsize >= self.int_dtype.itemsize or usage.depends_on_bit_width:
            return False
        # JAX computes x / 3 or sin(x) in float32 for integers of fewer than 64 bits.
        loses_precision = usage.converts_to_float32 and self.float_dtype == np.float64
        # A 32-bit index overflows only in a hash, which relies on wraparound.
        has_index_arithmetic = usage.has_arithmetic and dtype.itemsize < 4
        return loses_precision or has_index_arithmetic or usage.has_numeric_arithmetic


def _replace_dtypes(dtypes: Dtypes, indices: Sequence[int], new_dtype: np.dtype) -> Dtypes:
    return tuple(new_dtype if index in indices else dtype for index, dtype in enumerate(dtypes))


@dataclass
class _Usage:
    """What a program does with one integer argument and the integers computed from it."""

    has_arithmetic: bool = False
    has_numeric_arithmetic: bool = False  # whose result is not only an index or a bit pattern
    depends_on_bit_width: bool = False
    enters_control_flow: bool = False
    converts_to_float32: bool = False
    rounds_raw_value: bool = False  # converts to float32 before any arithmetic removes an offset

    def include(self, inner: _Usage, is_raw: bool) -> None:
        """Add the usage within a loop or a branch."""
        self.has_arithmetic |= inner.has_arithmetic
        self.has_numeric_arithmetic |= inner.has_numeric_arithmetic
        self.depends_on_bit_width |= inner.depends_on_bit_width
        self.converts_to_float32 |= inner.converts_to_float32
        self.rounds_raw_value |= inner.rounds_raw_value and is_raw


def _find_usage(program: Program, argument: int) -> _Usage:
    usage, numeric_operations = _Usage(), find_numeric_operations(program)
    derived, raw = {argument}, {argument}
    for operation in program.operations:
        if not (operands := derived.intersection(get_operands(operation))):
            continue
        name, outputs = operation.primitive.name, operation.outputs
        derived.update(i for i in outputs if not has_dtype(program, i, jnp.inexact))
        integers = {i for i in operands if has_dtype(program, i, jnp.integer)}
        if is_integer_arithmetic(program, operation):
            usage.has_arithmetic = True
            usage.has_numeric_arithmetic |= operation in numeric_operations
        elif not integers:
            continue
        elif is_bitwise(program, operation):
            # Masking and right shifts of the argument itself give the same result in any width.
            is_masking = name in ("and", "or", "shift_right_arithmetic", "shift_right_logical")
            usage.depends_on_bit_width |= not (is_masking and integers <= raw)
        elif name in CONTROL_FLOW:
            usage.enters_control_flow = True
            for body, inputs in get_bodies(operation):
                for index in (index for index, value in enumerate(inputs) if value in integers):
                    usage.include(_find_usage(body, index), inputs[index] in raw)
        elif name == "convert_element_type" and operation.params["new_dtype"] == np.float32:
            usage.converts_to_float32 = True
            usage.rounds_raw_value |= operation in numeric_operations and integers <= raw
        elif integers <= raw and name not in ("rem", "div"):
            raw.update(outputs)
    return usage


def _have_same_float_operations(original: Program, widened: Program | None) -> bool:
    """Return False if the function inspects the dtype, for example to scale uint8 images."""
    if widened is None:
        return False
    return _count_float_operations(original) == _count_float_operations(widened)


def _count_float_operations(program: Program) -> Counter[str]:
    """Count the primitives with floating-point results, and their scalar constants."""
    counts: Counter[str] = Counter()
    for operation in program.operations:
        if not any(has_dtype(program, value, jnp.inexact) for value in operation.outputs):
            continue
        if operation.primitive.name != "convert_element_type":
            counts[operation.primitive.name] += 1
        for value in get_operands(operation):
            if (constant := program.constants.get(value)) is None:
                continue
            if (
                has_dtype(program, value, jnp.number)
                and is_concrete(constant)
                and not np.ndim(constant)
            ):
                counts[f"{complex(constant):.4g}"] += 1
    return counts
