"""Differentiation with respect to only those operands that have a tangent."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from orbigrad.core.trees import PyTree


def apply_sparse_jvp(
    fn: Callable[..., PyTree], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[PyTree, PyTree]:
    """Like `jax.jvp`, but an operand whose tangent is None or a symbolic zero is a constant.

    A tangent of zeros would still be multiplied by its partial derivative, which may be NaN.
    """
    perturbed = {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero | None)}
    values = {i: primals[i] for i in perturbed}
    return jax.jvp(_fix_operands(fn, primals), (values,), (perturbed,))


def borrow_derivative(
    fn: Callable[..., list[Any]], reference: Callable[..., list[Any]], *, reverse_only: bool
) -> Callable[..., list[Any]]:
    """Return a function that calls `fn`, or `reference` when it is differentiated."""
    if not reverse_only:
        call = jax.custom_jvp(fn)
        call.defjvp(lambda *args: apply_sparse_jvp(reference, *args), symbolic_zeros=True)
        return call

    def forward(*operands: Any) -> tuple[list[Any], Any]:
        values = {i: x.value for i, x in enumerate(operands) if x.perturbed}
        outputs, pull = jax.vjp(_fix_operands(reference, [x.value for x in operands]), values)
        return outputs, (pull, outputs, len(operands) * [None])

    def backward(residuals: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        pull, outputs, slots = residuals
        pairs = zip(outputs, cotangents, strict=True)
        (gradients,) = pull(
            [zero_from_primal(x) if isinstance(u, SymbolicZero) else u for x, u in pairs]
        )
        return tuple(map(gradients.get, range(len(slots))))

    call = jax.custom_vjp(fn)
    call.defvjp(forward, backward, symbolic_zeros=True)
    return call


def _fix_operands(fn: Callable[..., PyTree], operands: Sequence[Any]) -> Callable[..., PyTree]:
    """Return `fn` as a function of a dict that replaces some of `operands` by index."""
    return lambda replacements: fn(*(replacements.get(i, x) for i, x in enumerate(operands)))
