"""Array operations and control flow that run either traced by JAX, or on the host in NumPy.

An algorithm that is written against a `Backend` is one compiled program for a small problem. For a
large problem the host drives it and calls BLAS, so that a new size compiles nothing.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, override

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A JAX array, a tracer, or a NumPy array or scalar. No static type covers their common operations.
type AnyArray = Any


class Backend(abc.ABC):
    xp: ClassVar[Any]  # jax.numpy or numpy
    is_host: ClassVar[bool]

    @abc.abstractmethod
    def while_loop[T](
        self, cond_fn: Callable[[T], AnyArray], body_fn: Callable[[T], T], state: T
    ) -> T: ...

    @abc.abstractmethod
    def switch[T](self, index: AnyArray, branches: Sequence[Callable[[], T]]) -> T: ...

    @abc.abstractmethod
    def cond[T](self, flag: AnyArray, true_fn: Callable[[], T], false_fn: Callable[[], T]) -> T: ...

    @abc.abstractmethod
    def select[T](self, flag: AnyArray, on_true: T, on_false: T) -> T:
        """Return one of two pytrees of the same structure."""

    @abc.abstractmethod
    def compute_if[T](self, flag: AnyArray, compute: Callable[[], T]) -> T | None:
        """Return `compute()` if `flag` is true. Otherwise None on the host, and NaN in a trace."""

    @abc.abstractmethod
    def map(self, fn: Callable[[AnyArray], AnyArray], rows: AnyArray) -> AnyArray:
        """Apply `fn` to one row at a time, and stack the results."""

    @abc.abstractmethod
    def set_row(self, matrix: AnyArray, index: AnyArray, row: AnyArray) -> AnyArray:
        """Return `matrix` with one row replaced. The argument may be overwritten."""


class _JaxBackend(Backend):
    xp, is_host = jnp, False

    @override
    def while_loop[T](
        self, cond_fn: Callable[[T], AnyArray], body_fn: Callable[[T], T], state: T
    ) -> T:
        return lax.while_loop(cond_fn, body_fn, state)

    @override
    def switch[T](self, index: AnyArray, branches: Sequence[Callable[[], T]]) -> T:
        return lax.switch(index, branches)

    @override
    def cond[T](self, flag: AnyArray, true_fn: Callable[[], T], false_fn: Callable[[], T]) -> T:
        return lax.cond(flag, true_fn, false_fn)

    @override
    def select[T](self, flag: AnyArray, on_true: T, on_false: T) -> T:
        return jax.tree.map(lambda left, right: jnp.where(flag, left, right), on_true, on_false)

    @override
    def compute_if[T](self, flag: AnyArray, compute: Callable[[], T]) -> T:
        compute = jax.jit(compute)  # caches the trace from which eval_shape reads the shapes
        shapes = jax.eval_shape(compute)
        return lax.cond(
            flag, compute, lambda: jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), shapes)
        )

    @override
    def set_row(self, matrix: AnyArray, index: AnyArray, row: AnyArray) -> AnyArray:
        return matrix.at[index].set(row)

    @override
    def map(self, fn: Callable[[AnyArray], AnyArray], rows: AnyArray) -> AnyArray:
        return lax.map(fn, rows)


class _HostBackend(Backend):
    xp, is_host = np, True

    @override
    def while_loop[T](
        self, cond_fn: Callable[[T], AnyArray], body_fn: Callable[[T], T], state: T
    ) -> T:
        while cond_fn(state):
            state = body_fn(state)
        return state

    @override
    def switch[T](self, index: AnyArray, branches: Sequence[Callable[[], T]]) -> T:
        return branches[int(index)]()

    @override
    def cond[T](self, flag: AnyArray, true_fn: Callable[[], T], false_fn: Callable[[], T]) -> T:
        return true_fn() if flag else false_fn()

    @override
    def select[T](self, flag: AnyArray, on_true: T, on_false: T) -> T:
        return on_true if flag else on_false

    @override
    def compute_if[T](self, flag: AnyArray, compute: Callable[[], T]) -> T | None:
        return compute() if flag else None

    @override
    def set_row(self, matrix: AnyArray, index: AnyArray, row: AnyArray) -> AnyArray:
        matrix[index] = row
        return matrix

    @override
    def map(self, fn: Callable[[AnyArray], AnyArray], rows: AnyArray) -> AnyArray:
        return np.stack([fn(row) for row in rows])


JAX_BACKEND, HOST_BACKEND = _JaxBackend(), _HostBackend()


def get_backend(array: AnyArray) -> Backend:
    return HOST_BACKEND if isinstance(array, np.ndarray | np.generic) else JAX_BACKEND


def get_namespace(array: AnyArray) -> Any:
    """Return numpy for a NumPy array, and jax.numpy otherwise."""
    return get_backend(array).xp
