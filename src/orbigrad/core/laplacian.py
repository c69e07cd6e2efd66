"""The Laplacian in forward mode."""

import contextlib
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from orbigrad.core.forward_laplacian import UnsupportedProgramError, propagate_laplacian
from orbigrad.core.program import primitives, trace
from orbigrad.core.trees import PyTree, to_inexact

TERM_PARAMS: ContextVar[PyTree] = ContextVar("params")  # the params passed to a term's function


def laplacian(fn: Callable[..., PyTree], argnums: int | None = None) -> Callable[..., PyTree]:
    """Return a function with the signature of `fn` that computes Σᵢ ∂²/∂xᵢ² of each output.

    The result is the trace of `jax.hessian`. The gradient and the Laplacian are propagated forward
    through `fn`: d + 2 streams in d dimensions, where `jax.hessian` needs 2d + 2. Weight matrices
    stay on the factored path.

    Args:
        fn: Any JAX function.
        argnums: Which of its positional arguments is x: a number, an array or a pytree. The
            default is the first, unless that is the params of the problem being evaluated.
    """

    def compute_laplacian(*args: Any, **kwargs: Any) -> PyTree:
        if argnums is None and len(args) > 1 and args[0] is TERM_PARAMS.get(...):
            raise ValueError(
                "argnums is None, so this would be the Laplacian in the params. Give the "
                "position of the point x, as in laplacian(u, 1), or 0 to select the params."
            )
        index = argnums or 0
        if not isinstance(index, int) or not -len(args) <= index < len(args):
            raise ValueError(
                f"argnums is {argnums!r}, but the function was given {len(args)} positional "
                "arguments. Give the position of the point x, which holds all coordinates."
            )
        index %= len(args)

        def evaluate_at(x: PyTree) -> PyTree:
            return fn(*args[:index], x, *args[index + 1 :], **kwargs)

        return _compute_laplacian(evaluate_at, to_inexact(args[index]))

    return compute_laplacian


def _compute_laplacian(fn: Callable[[PyTree], PyTree], x: PyTree) -> PyTree:
    try:
        program = trace(fn, x)
    except jax.errors.ConcretizationTypeError, jax.errors.NonConcreteBooleanIndexError:
        # Outside jit, JAX differentiates Python control flow on the value of x.
        return _differentiate_twice(fn, x, _compute_reverse_jvp, _compute_forward_jvp)
    with contextlib.suppress(UnsupportedProgramError):
        return propagate_laplacian(program, jax.tree.leaves(x))
    inner_jvp = outer_jvp = _compute_forward_jvp
    if program.contains(primitives.custom_vjp_call_p):
        inner_jvp = _compute_reverse_jvp
        # A forward rule may call its own function, which forward mode cannot differentiate.
        if trace(lambda x: jax.vjp(fn, x)[0], x).contains(primitives.custom_vjp_call_p):
            outer_jvp = _compute_reverse_jvp
    return _differentiate_twice(fn, x, inner_jvp, outer_jvp)


def _differentiate_twice(
    fn: Callable[[PyTree], PyTree],
    x: PyTree,
    inner_jvp: Callable[..., PyTree],
    outer_jvp: Callable[..., PyTree],
) -> PyTree:
    """Sum the second derivatives of the whole function along each coordinate, as JAX gives them."""
    vector, unravel = ravel_pytree(x)

    def evaluate(vector: Array) -> PyTree:
        outputs = jax.tree.map(jnp.asarray, fn(unravel(vector)))
        return jax.tree.map(lambda y: y.astype(jnp.result_type(y, 0.0)), outputs)

    def differentiate_along(direction: Array) -> PyTree:
        return outer_jvp(lambda v: inner_jvp(evaluate, v, direction), vector, direction)

    # The sum gives the directions the type of `vector`, which matters inside shard_map.
    directions = jnp.eye(len(vector), dtype=vector.dtype) + jnp.zeros_like(vector)[None]
    curvatures = jax.vmap(differentiate_along)(directions)
    return jax.tree.map(lambda curvature: jnp.sum(curvature, 0), curvatures)


def _compute_forward_jvp(fn: Callable[[Array], PyTree], x: Array, direction: Array) -> PyTree:
    return jax.jvp(fn, (x,), (direction,))[1]


def _compute_reverse_jvp(fn: Callable[[Array], PyTree], x: Array, direction: Array) -> PyTree:
    """Use the rows of the Jacobian, because a `custom_vjp` need not be linear or transposable."""
    outputs, vjp_fn = jax.vjp(fn, x)
    vector, unravel = ravel_pytree(outputs)

    def compute_rows(unit: complex) -> Array:
        basis = unit * jnp.eye(len(vector), dtype=vector.dtype)
        return jax.vmap(lambda cotangent: vjp_fn(unravel(cotangent))[0])(basis)

    rows = compute_rows(1)
    if jnp.iscomplexobj(vector) and not jnp.iscomplexobj(x):
        rows = rows + 1j * compute_rows(-1j)
    return unravel((rows @ direction).astype(vector.dtype))
