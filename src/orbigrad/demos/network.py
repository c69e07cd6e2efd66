"""The plain tanh network of the demos, the tests and the benchmarks."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

Layers = list[tuple[Array, Array]]


def init_layers(sizes: Sequence[int], rng: np.random.Generator) -> Layers:
    """Draw weights from N(0, 1/fan-in) and biases from N(0, 0.01)."""
    return [
        (jnp.array(rng.normal(size=(m, n)) / m**0.5), jnp.array(0.1 * rng.normal(size=n)))
        for m, n in itertools.pairwise(sizes)
    ]


def apply_mlp(params: Layers, x: Array) -> Array:
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ params[-1][0] + params[-1][1]


def apply_scalar_mlp(params: Layers, x: Array) -> Array:
    """Return the first output, for one input or for a batch."""
    return apply_mlp(params, x)[..., 0]


def compute_residual(params: Layers, x: Array, y: Array) -> Array:
    return apply_scalar_mlp(params, x) - y
