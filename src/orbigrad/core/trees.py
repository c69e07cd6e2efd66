"""Pytree utilities: passing arbitrary objects through `jit`, and flattening to a real vector."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from orbigrad.core.backend import AnyArray

type PyTree = Any
type PyTreeDef = Any  # pyright rejects jax.tree_util.PyTreeDef as a type

_ARRAY_TYPES = np.ndarray, np.generic, jax.ShapeDtypeStruct, Array


@dataclass_transform(field_specifiers=(jax.tree.static,), frozen_default=True)
def pytree_dataclass[T](cls: type[T]) -> type[T]:
    """Register a frozen dataclass as a pytree. An Equinox module takes 50 µs to construct."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True, eq=False)(cls))


@pytree_dataclass
class Boxed:
    """A pytree whose arrays are dynamic, and whose other leaves, such as functions, are static."""

    arrays: tuple[AnyArray | None, ...]
    others: tuple[Hashable, ...] = jax.tree.static()
    structure: PyTreeDef = jax.tree.static()
    version: Hashable = jax.tree.static(default=None)  # of the Python state that its functions read

    @property
    def value(self) -> PyTree:
        pairs = zip(self.arrays, self.others, strict=True)
        return self.structure.unflatten(
            [other if array is None else array for array, other in pairs]
        )


def box(tree: PyTree, floats: bool = False) -> Boxed:
    """Box `tree`. With `floats`, Python floats are dynamic, so a new value does not recompile."""
    leaves, structure = jax.tree.flatten(tree)
    array_types = (*_ARRAY_TYPES, float) if floats else _ARRAY_TYPES
    is_dynamic = [isinstance(leaf, array_types) for leaf in leaves]
    arrays = tuple(leaf if flag else None for leaf, flag in zip(leaves, is_dynamic, strict=True))
    others = tuple(None if flag else leaf for leaf, flag in zip(leaves, is_dynamic, strict=True))
    return Boxed(arrays, others, structure)


def is_concrete(*trees: PyTree) -> bool:
    """Return whether no leaf is a tracer, so that the values can be read."""
    return not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def is_nested_numbers(node: object) -> bool:
    """Return whether `node` is a nested list of scalars, which is converted to one array."""
    return isinstance(node, list) and all(_is_scalar(x) or is_nested_numbers(x) for x in node)


def _is_scalar(item: object) -> bool:
    """Masked entries and dates count, so that conversion handles the list as one array."""
    return np.isscalar(item) or item is np.ma.masked or isinstance(item, date | timedelta)


def to_inexact(tree: PyTree) -> PyTree:
    """Convert integers to floats, and each nested list of scalars to one array."""
    return jax.tree.map(lambda x: 1.0 * jnp.asarray(x), tree, is_leaf=is_nested_numbers)


def select_tree(condition: Array, on_true: PyTree, on_false: PyTree) -> PyTree:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), on_true, on_false)


def to_real(leaf: Array) -> Array:
    """Stack the real and imaginary parts of a complex array on a new axis 0."""
    return jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf


def from_real(leaf: Array, is_complex: bool, axis: int = 0) -> Array:
    return jax.lax.complex(*jnp.unstack(leaf, axis=axis)) if is_complex else leaf


def concatenate(parts: Sequence[Array], axis: int = 0) -> Array:
    xp: Any = np if all(isinstance(part, np.ndarray) for part in parts) else jnp
    return parts[0] if len(parts) == 1 else xp.concatenate(parts, axis)


def split(vector: Array, sizes: Sequence[int]) -> list[Array]:
    """Split axis 0 into consecutive slices of the given `sizes`."""
    ends = np.cumsum(sizes).tolist()
    return [vector[end - size : end] for size, end in zip(sizes, ends, strict=True)]


def unravel(vector: Any, templates: Sequence[Array]) -> list[Array]:
    """Split `vector` into arrays with the shapes and dtypes of `templates`."""
    pieces = split(vector, [math.prod(leaf.shape) for leaf in templates])
    return [
        piece.reshape(x.shape).astype(x.dtype) for piece, x in zip(pieces, templates, strict=True)
    ]


def ravel_real(tree: PyTree) -> tuple[Array, Callable[[Array], PyTree]]:
    """Return all entries of `tree` as one real vector, and the inverse function."""
    leaves, structure = jax.tree.flatten(tree)
    real_leaves = [to_real(jnp.asarray(leaf)) for leaf in leaves]
    real_leaves = [
        x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float) for x in real_leaves
    ]

    def unravel_tree(vector: Array) -> PyTree:
        is_complex = map(jnp.iscomplexobj, leaves)
        return structure.unflatten(
            map(from_real, unravel(vector, real_leaves), is_complex, strict=True)
        )

    return concatenate([x.ravel() for x in real_leaves]), unravel_tree
