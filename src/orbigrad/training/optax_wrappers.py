"""Support for the Optax wrappers around a transformation that evaluates a problem.

Optax assumes that a transformation reads only `updates` and the leaves that it trains, so a wrapper
passes on nothing about itself. The wrappers are therefore found on the call stack, at trace time.
"""

import inspect
import itertools
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

import jax
lazy import optax

from orbigrad.core.trainable import find_trainable_leaves
from orbigrad.core.trees import PyTree


def _iterate_wrapper_locals(*qualified_names: str) -> Iterator[Mapping[str, Any]]:
    """Yield the locals of each running Optax function with one of the names, innermost first."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "optax" and frame.f_code.co_qualname in qualified_names:
            yield frame.f_locals


def reject_gradient_accumulation() -> None:
    """Raise `ValueError` inside `optax.MultiSteps.init`, unless `every_k_schedule` is 1."""
    for variables in _iterate_wrapper_locals("MultiSteps.init"):
        schedule = variables["self"]._every_k_schedule
        constants = (
            inspect.getclosurevars(schedule).nonlocals if inspect.isfunction(schedule) else {}
        )
        if constants.get("every_k_schedule") != 1:
            raise ValueError(
                "optax.MultiSteps accumulates grads, but optimizer() computes its step from "
                "`problem`, so only the last micro-batch would count. Pass all micro-batches as "
                "one problem, and limit its memory with memory_budget(). To precondition "
                "accumulated grads, use scale_by_inverse_fisher."
            )


def reject_preceding_transformations() -> None:
    """Raise `ValueError` if an enclosing `optax.chain` has already run another transformation.

    A chain outside `optax.masked` is allowed, because its other links may train other leaves.
    """
    wrappers = _iterate_wrapper_locals(
        "chain.<locals>.update_fn", "named_chain.<locals>.update_fn", "masked.<locals>.update_fn"
    )
    chains = itertools.takewhile(lambda variables: "mask_tree" not in variables, wrappers)
    if any(variables.get("new_state") for variables in chains):
        raise ValueError(
            "optimizer() computes its step from `problem` and does not read grads, so the "
            "transformations before it in optax.chain would have no effect. Make it the first "
            "in the chain. For weight decay, add decay(strength) to the problem; to freeze "
            "leaves, pass trainable=."
        )


def require_grads_for_finite_check(grads: PyTree) -> None:
    """Raise `TypeError` if an enclosing `optax.apply_if_finite` has no `grads` to check."""
    if grads is None and list(_iterate_wrapper_locals("apply_if_finite.<locals>.update")):
        raise TypeError(
            "optax.apply_if_finite checks grads, but grads is None. Pass "
            "jax.grad(problem.loss)(params), or check the updates instead with "
            "optax.chain(optimizer(), optax.apply_if_finite(optax.identity(), n)). "
            "To freeze leaves, pass trainable=."
        )


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def unmask_params(params: PyTree, trainable: Any) -> tuple[PyTree, Any]:
    """Return `params` with the leaves that `optax.masked` removed, and flags that freeze those.

    `optax.partition` calls `optax.masked`. Without masked leaves, return the arguments.
    """
    nodes, structure = jax.tree.flatten(params, is_leaf=_is_masked)
    if not any(map(_is_masked, nodes)):
        return params, trainable
    wrappers = list(_iterate_wrapper_locals("masked.<locals>.update_fn"))
    full_params = wrappers[-1]["params"] if wrappers else None
    # Identity excludes a jit between the wrapper and this call, which would cache stale leaves.
    full_leaf_ids = set(map(id, jax.tree.leaves(full_params)))
    if not full_leaf_ids.issuperset(map(id, jax.tree.leaves(params))):
        raise ValueError(
            "params contains optax.MaskedNode, but the problem needs every leaf. Call update "
            "directly from optax.masked or optax.partition, or pass all params and select the "
            "trained leaves with trainable=."
        )
    leaf_flags = iter(find_trainable_leaves(params, trainable))
    flags = [False if _is_masked(node) else next(leaf_flags) for node in nodes]
    return full_params, structure.unflatten(flags)


def fill_masked(tree: PyTree, masked_params: PyTree, full_params: PyTree) -> PyTree:
    """Return `tree` with the subtree of `full_params` wherever `masked_params` is masked."""
    if masked_params is full_params:
        return tree
    return jax.tree.map(
        lambda node, value, full: full if _is_masked(node) else value,
        masked_params,
        tree,
        full_params,
        is_leaf=_is_masked,
    )


def apply_mask(tree: PyTree, masked_params: PyTree) -> PyTree:
    """Return `tree` with an `optax.MaskedNode` wherever `masked_params` has one."""
    return jax.tree.map(
        lambda node, value: node if _is_masked(node) else value,
        masked_params,
        tree,
        is_leaf=_is_masked,
    )
