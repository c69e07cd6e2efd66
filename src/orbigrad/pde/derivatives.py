"""Partial derivatives along one axis."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from orbigrad.core.validation import validate_count

type Field = Callable[[Array], Array]  # the value of a solution at one point


def differentiate(u: Field, axis: int, order: int = 1) -> Field:
    """Return the partial derivative of `u` along `axis`, as a function like `u`.

    It runs in forward mode, which is several times faster than nested `jax.grad`. For a mixed
    derivative, apply it twice.

    Args:
        u: A function of one point z, with a scalar or an array as its value.
        axis: The index of a coordinate of z. Time is -1.
        order: The order of the derivative.
    """
    if validate_count(order, "order", 0) == 0:
        return u
    inner = differentiate(u, axis, order - 1)

    def compute_derivative(z: Array) -> Array:
        z = jnp.asarray(z, jnp.result_type(jnp.asarray(z), float))
        if z.ndim != 1 or not -len(z) <= axis < len(z):
            raise ValueError(
                f"axis={axis} must index the coordinates of one point, which has shape {z.shape}."
            )
        return jax.jvp(inner, (z,), (jnp.eye(len(z), dtype=z.dtype)[axis],))[1]

    return compute_derivative
