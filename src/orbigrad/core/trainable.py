"""Select the leaves of the user's params that are trained."""

import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from orbigrad.core.trees import PyTree

# As in Optax: a prefix of params with bool leaves, or a function of params that returns one.
type TrainableMask = PyTree | Callable[[PyTree], PyTree] | None


def find_trainable_leaves(params: PyTree, trainable: TrainableMask = None) -> list[bool]:
    """Return for each leaf whether it has a trainable type and `trainable` does not freeze it."""
    flags = _apply_predicate(params, _is_trainable)
    if not any(flags):
        raise ValueError(
            "params has nothing to train: none of its leaves is a floating-point array or a "
            "Python float. Write 1.0 for 1, or convert integer arrays with .astype(float)."
        )
    if trainable is None:
        return flags
    flags = list(map(operator.and_, flags, _broadcast_mask(params, trainable), strict=True))
    if not any(flags):
        raise ValueError("trainable freezes every leaf of params. Mark those to train as True.")
    return flags


def find_integer_leaves(params: PyTree, trainable: TrainableMask = None) -> tuple[int, ...]:
    """Return the indices of the integer leaves that no module owns and that are not frozen."""
    flags = _apply_predicate(params, _is_plain_integer)
    if trainable is not None:
        flags = list(map(operator.and_, flags, _broadcast_mask(params, trainable), strict=True))
    return tuple(index for index, flag in enumerate(flags) if flag)


def is_integer(leaf: Any) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.integer) if eqx.is_array(leaf) else type(leaf) is int


def _is_plain_integer(leaf: Any, in_module: bool) -> bool:
    return not in_module and is_integer(leaf)


def _is_trainable(leaf: Any, in_module: bool) -> bool:
    """Accept floats, except the Python floats of an Equinox module, which are hyperparameters."""
    if eqx.is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.inexact) and leaf.size > 0
    return not in_module and isinstance(leaf, float | complex)


def _apply_predicate(
    tree: PyTree, predicate: Callable[[Any, bool], bool], in_module: bool = False
) -> list[bool]:
    """Return `predicate(leaf, in_module)` for each leaf, but False for Flax's running state."""
    nnx = sys.modules.get("flax.nnx")  # already imported if params contains its types
    container_types = (eqx.Module, nnx.Variable) if nnx else eqx.Module
    if nnx and isinstance(tree, nnx.Variable) and not isinstance(tree, nnx.Param):
        return [False] * len(jax.tree.leaves(tree))
    in_module = in_module or isinstance(tree, eqx.Module)
    is_linen = isinstance(tree, Mapping) and "params" in tree and "batch_stats" in tree

    def is_container(node: Any) -> bool:
        if isinstance(node, Mapping):
            return node is not tree and "batch_stats" in node
        return node is not tree and isinstance(node, container_types)

    flags = []
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=is_container):
        if is_linen and getattr(path[0], "key", None) != "params":
            flags += [False] * len(jax.tree.leaves(node))
        elif is_container(node):
            flags += _apply_predicate(node, predicate, in_module)
        else:
            flags.append(predicate(node, in_module))
    return flags


def _broadcast_mask(params: PyTree, mask: TrainableMask) -> list[bool]:
    """Return the value of `mask` for each leaf of `params`."""
    if callable(mask) and jax.tree_util.all_leaves([mask]):  # a module of flags is callable too
        mask = mask(params)
    mask_leaves, structure = jax.tree.flatten(mask, is_leaf=lambda x: x is None)
    try:
        subtrees = structure.flatten_up_to(params)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"trainable must have the structure of params, or a prefix of it: {error}"
        ) from None
    flags = []
    for mask_leaf, subtree in zip(mask_leaves, subtrees, strict=True):
        if mask_leaf is not None and not isinstance(mask_leaf, bool | np.bool_):
            raise TypeError(
                f"trainable must hold True or False for whole leaves, but holds {mask_leaf!r}. "
                "To freeze part of an array, store that part as a separate leaf."
            )
        flags += [bool(mask_leaf)] * len(jax.tree.leaves(subtree))
    return flags
