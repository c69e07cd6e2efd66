"""Validation of scalar arguments. `name` is the argument's name in error messages."""

import numbers

import jax
import jax.numpy as jnp
import numpy as np

from orbigrad.core.backend import AnyArray
from orbigrad.core.trees import is_concrete

_COUNT_LIMIT = 2**31  # derived: counts are stored as int32


def validate_count(value: AnyArray, name: str, minimum: int) -> int:
    """Return `value` as an int. A float with an integer value, such as 1e3, is accepted."""
    if (
        not isinstance(value, numbers.Real)
        or not minimum <= float(value) < _COUNT_LIMIT
        or value % 1
    ):
        raise ValueError(f"{name} must be an integer in [{minimum}, 2**31), got {value!r}.")
    return int(float(value))


def validate_key(key: jax.Array | int) -> list[int]:
    """Return the seed of a NumPy generator. An integer n gives that of `jax.random.key(n)`."""
    if isinstance(key, jax.Array):
        return jax.random.key_data(key).tolist()
    if not isinstance(key, int | np.integer) or key < 0:
        raise TypeError(f"key must be jax.random.key(...) or a non-negative seed, got {key!r}.")
    return [0, int(key)]


def validate_non_negative(value: AnyArray, name: str) -> AnyArray:
    """Return a finite scalar ≥ 0 as a Python float. An invalid traced value becomes NaN."""
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}.")
    if not is_concrete(value):
        return jnp.where((value >= 0) & jnp.isfinite(value), value, jnp.nan)
    if not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} must be finite and non-negative, got {value}.")
    return float(value)


def validate_fraction(value: AnyArray, name: str) -> AnyArray:
    """Return a scalar in [0, 1) as a Python float. An invalid traced value becomes NaN."""
    value = validate_non_negative(value, name)
    if not is_concrete(value):
        return jnp.where(value < 1, value, jnp.nan)
    if value >= 1:
        raise ValueError(f"{name} must be in [0, 1), got {value}.")
    return value
