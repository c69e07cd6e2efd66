"""Batch norm written by hand is detected, and other normalisations are accepted."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import orbigrad as og


def standardise(h, axis):
    return (h - h.mean(axis, keepdims=True)) * lax.rsqrt(h.var(axis, keepdims=True) + 1e-5)


BATCH_NORMS = {
    "centred": lambda h: h[None] - h[None].mean(0),
    "standardised": lambda h: standardise(h[None], 0),
    "nn_standardize": lambda h: jax.nn.standardize(h[None], 0),
    "divided_by_std": lambda h: h / (1e-5 + h[None].std(0)),
    "sum_over_len": lambda h: h[None] - h[None].sum(0) / len(h[None]),
    "scalar": lambda h: (lambda s: s - jnp.mean(s))(h[0]),
    "convolutional": lambda h: standardise(h.reshape(1, 2, 2, 2), (0, 1, 2)),
    "scan": lambda h: lax.scan(lambda c, _: (standardise(c, 0), None), h[None], length=2)[0],
}
OTHER_LAYERS = {
    "layer_norm": lambda h: standardise(h[None], -1),
    "layer_norm_of_all_axes": lambda h: standardise(h[None], None),
    "equinox_layer_norm": eqx.nn.LayerNorm(8),
    "instance_norm": lambda h: standardise(h.reshape(1, 2, 2, 2), (1, 2)),
    "softmax": lambda h: jax.nn.softmax(h[None], 0) + jax.nn.log_softmax(h[None]),
    "pooling": lambda h: h[None].mean(0) - 1,
    "relative_change": lambda h: h[0] - h[0] / 1,
}


def compute_gram(layer, rng):
    problem = og.squares(lambda w, x: layer(w @ x), rng.normal(size=(3, 2)))
    return og.gram(problem, rng.normal(size=(8, 2)))


@pytest.mark.parametrize("name", BATCH_NORMS)
def test_batch_norm_raises(name, rng):
    with pytest.raises(ValueError, match="statistics over a batch"):
        compute_gram(BATCH_NORMS[name], rng)


@pytest.mark.parametrize("name", OTHER_LAYERS)
def test_other_normalisation_is_accepted(name, rng):
    assert np.isfinite(compute_gram(OTHER_LAYERS[name], rng)).all()
