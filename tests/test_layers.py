"""Layers beyond the plain matrix product, against an explicit Jacobian."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from oracle import gap

import orbigrad as og


def check_step_and_get_paths(fn, params, *data):
    real_fn, real, parts = oracle.real_form(fn, params)
    problem = og.squares(fn, *data)
    step = og.natural_gradient(problem, params, og.Damped(1e-3))
    assert gap(parts(step), oracle.step(*oracle.rows(real_fn, real, *data), 1e-3)) < 1e-9
    assert jax.tree.map(jnp.result_type, step) == jax.tree.map(jnp.result_type, params)
    return step, list(og.explain(problem, params).paths.values())


def draw_normal(rng, shape):
    return rng.normal(size=shape) / 4


@settings(max_examples=10)
@given(st.data(), st.integers(1, 2), st.booleans(), st.sampled_from([2, 40]))
def test_convolutions(data, rank, channels_last, channels):
    def draw_tuple(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    rng, window, space = np.random.default_rng(0), draw_tuple(1, 3), "HW"[:rank]
    padding = list(zip(draw_tuple(-1, 2), draw_tuple(1, 2), strict=True))
    geometry = draw_tuple(2, 3), padding, draw_tuple(1, 2), draw_tuple(1, 2)
    if channels_last:
        names, shape, image = (
            (f"N{space}C", f"{space}IO"),
            (*window, channels, 30),
            (*[5] * rank, channels),
        )
    else:
        names, shape, image = (
            (f"NC{space}", f"OI{space}"),
            (30, channels, *window),
            (channels, *[5] * rank),
        )

    def fn(kernel, x):
        outputs = lax.conv_general_dilated(x[None], kernel, *geometry, (*names, names[0])).ravel()
        return jnp.tanh(outputs) @ np.sin(np.arange(2 * len(outputs))).reshape(-1, 2)

    check_step_and_get_paths(fn, draw_normal(rng, shape), draw_normal(rng, (3, *image)))


def apply_convolution(kernel, x, groups=1):
    image = jnp.tile(x.reshape(1, 4, 2, 2), (1, 4 * groups, 1, 1))
    return lax.conv_general_dilated(image, kernel, (1, 1), "SAME", feature_group_count=groups)


IDS = np.array([[1, 4], [4, 4], [-1, 0], [7, 2], [2, 50]])  # 50 is out of range
LAYERS = {
    "convolution": ((24, 16, 3, 3), lambda w, x, i: apply_convolution(w, x), "factored"),
    "grouped": ((4, 16, 3, 3), lambda w, x, i: apply_convolution(w, x, 2), "dense"),
    "heads": ((2, 8, 20), lambda w, x, i: jnp.einsum("hd,hde->eh", x.reshape(2, 8), w), "factored"),
    "split heads": ((16, 3, 7), lambda w, x, i: jnp.einsum("dhe,d->eh", w, x), "factored"),
    "stacked": ((3, 16, 16), lambda w, x, i: jnp.tanh(x @ w[0]) @ w[2], "factored"),
    "interleaved": ((16, 32), lambda w, x, i: x @ w[:, :16] * (x @ w[:, 16:]), "dense"),
    "reshaped": ((256,), lambda w, x, i: w.reshape(16, 16) @ x, "factored"),
    "cast": ((16, 16), lambda w, x, i: jnp.abs((x + 1j) @ w.astype(complex)), "factored"),
    "embedding": ((20, 16), lambda w, x, i: w[i] * x, "factored"),
    "one token": ((20, 16), lambda w, x, i: w[i[1]] * x, "factored"),
    "filled": ((20, 16), lambda w, x, i: jnp.take(w, i, 0, fill_value=0) * x, "factored"),
    "clipped": ((16, 20), lambda w, x, i: x[:, None] * jnp.take(w, i, 1, mode="clip"), "factored"),
    "tied embedding": ((20, 16), lambda w, x, i: jnp.tanh(w[i] + x) @ w.T, "factored"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(rng, name):
    shape, layer, path = LAYERS[name]

    def fn(w, x, i):
        return jnp.sin(layer(w, x, i).ravel() + 1).sum()

    # JAX reads the last row for a plain index out of range, but gives it no gradient.
    ids = IDS if name in ("filled", "clipped") else IDS % 20
    step, paths = check_step_and_get_paths(
        fn, draw_normal(rng, shape), draw_normal(rng, (5, 16)), ids
    )
    assert paths == [path]
    if name == "embedding":
        assert set(np.flatnonzero(step.any(1))) == set(ids.ravel())


def test_complex_params_and_outputs(rng):
    params = {
        name: draw_normal(rng, (12, 12, 2)) @ [1, 1j] for name in ("both", "conjugated", "plain")
    }
    params |= {"real": draw_normal(rng, (12, 12)), "shift": draw_normal(rng, (12, 2)) @ [1, 1j]}

    def fn(p, x):
        h = jnp.tanh(x @ p["plain"] + p["shift"])
        h = jnp.tanh(p["conjugated"].conj().T @ h) @ p["real"]
        return jnp.tanh(h @ p["both"]) @ p["both"].conj() @ x - 1j

    assert check_step_and_get_paths(fn, params, draw_normal(rng, (9, 12)))[1] == [
        *4 * ["factored"],
        "dense",
    ]
    real = check_step_and_get_paths(
        lambda w, x: jnp.exp(1j * (x @ w)).sum(), params["real"], np.eye(12)
    )
    assert real[1] == ["factored"]


def test_equinox_transformer_with_a_scalar_leaf(rng):
    keys = jax.random.split(jax.random.key(0), 3)
    model = (
        eqx.nn.Embedding(30, 16, key=keys[0]),
        eqx.nn.LayerNorm(16),
        eqx.nn.MultiheadAttention(2, 16, key=keys[1]),
        eqx.nn.Conv1d(16, 12, 2, key=keys[2]),
        jnp.array(0.7),
    )
    params, static = eqx.partition(model, eqx.is_array)

    def fn(params, tokens):
        embed, norm, attend, convolve, scale = eqx.combine(params, static)
        h = jax.vmap(norm)(jax.vmap(embed)(tokens))
        return scale * jnp.tanh(convolve((h + attend(h, h, h)).T)).sum() - 1

    paths = check_step_and_get_paths(fn, params, rng.integers(20, size=(6, 3)))[1]
    assert paths == ["factored", "dense", "dense", *5 * ["factored"], "dense", "dense"]


def test_layers_under_scan_and_remat(rng):
    def fn(stack, x):
        return lax.scan(jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None)), x, stack)[0]

    check_step_and_get_paths(fn, draw_normal(rng, (3, 4, 4)), draw_normal(rng, (5, 4)))


def test_batch_norm_in_training_mode_raises(rng):
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")
    x = draw_normal(rng, (5, 3))

    def normalize_row(m, x):
        return m(x, jax.tree.map(jnp.asarray, state))[0]  # a state is valid for one call

    with pytest.raises(ValueError, match="batch norm does in training mode"):
        og.fit(og.squares(normalize_row, x), norm)

    def normalize_batch(m, x):
        return jax.vmap(lambda row: normalize_row(m, row), axis_name="batch")(x) - x

    assert og.fit(og.squares(normalize_batch, x[None]), norm).loss < 1e-20


def test_dropout_has_one_mask_for_the_step_and_its_trials(rng):
    def fn(w, x, y, key):
        return eqx.nn.Dropout(0.5)(x, key=key) @ w - y

    x, y, keys = (
        draw_normal(rng, (30, 4)),
        draw_normal(rng, 30),
        jax.random.split(jax.random.key(0), 30),
    )
    masked = jax.vmap(lambda x, key: eqx.nn.Dropout(0.5)(x, key=key))(x, keys)
    result = og.fit(og.squares(fn, x, y, keys), np.zeros(4))
    assert gap(result.params, np.linalg.lstsq(masked, y)[0]) < 1e-10
