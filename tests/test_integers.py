"""Integer data give the result of float data, and an integer start value raises an error."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from numpy.testing import assert_allclose

import orbigrad as og

TABLE = np.linspace(1.0, 2.0, 4000)
INT32 = np.arange(0, 4000, 100, dtype=np.int32)
UINT8 = np.array([0, 1, 17, 200, 255], np.uint8)


def compute_outputs(fn, x, params=TABLE):
    return og.squares(fn, x, name="term").outputs(params)["term"]


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, np.ndarray.tolist])
def test_cubic_of_int32_gives_the_float_fit(convert, x64):
    with jax.enable_x64(x64):
        problem = og.squares(cubic, convert(INT32), 2e-9 * INT32.astype(float) ** 3)
        assert og.fit(problem, 1e-9).params == pytest.approx(2e-9, rel=1e-5)


def cubic(p, x, y):
    return p * x**3 - y


def sum_cubes(p, x):
    return lax.scan(lambda total, _: (total + p[0] * x**3, None), 0 * p[0], length=2)[0]


def sum_cubes_with_lookup(p, x):
    return lax.scan(lambda total, _: (total + p[x] * x**3, None), 0 * p[0], length=2)[0]


def lookup(x):
    return TABLE[x.astype(int)]


# The function, its data, and the expected outputs as a function of the data in float64.
CASES = {
    "negation": (lambda p, x: p[0] * -x, UINT8, lambda x: -x),
    "literal beyond the dtype": (lambda p, x: p[0] * (x - 300), UINT8, lambda x: x - 300),
    "comparison": (lambda p, x: p[0] * (x - 20 < 0), UINT8, lambda x: x < 20),
    "division": (lambda p, x: p[0] * jnp.sin(x / 7), UINT8, lambda x: np.sin(x / 7)),
    "beyond int64": (lambda p, x: p[0] * x**7, INT32, lambda x: x**7),
    "floor division": (lambda p, x: p[0] * (x**6 // 7), INT32, lambda x: x**6 // 7),
    "Vandermonde": (
        lambda p, x: p[0] * x ** jnp.arange(7),
        INT32,
        lambda x: x[:, None] ** np.arange(7),
    ),
    "exponent": (lambda p, x: p[0] * 3**x, np.array([2, 25, 45]), lambda x: 3**x),
    "dot product": (lambda p, x: p[0] * (x @ x), np.full((2, 3), 60000), lambda x: (x * x).sum(1)),
    "polyval": (lambda p, x: p[0] * jnp.polyval(jnp.ones(8, int), x), INT32, np.poly1d(8 * [1])),
    "negative power": (lambda p, x: p[0] * x**-2, INT32[1:], lambda x: x**-2),
    "derivative": (lambda p, x: p[0] * jax.grad(lambda x: x**3)(x), INT32, lambda x: 3 * x**2),
    "relu": (lambda p, x: p[0] * jax.nn.relu(x**3 - 5), INT32, lambda x: np.maximum(x**3 - 5, 0)),
    "loop": (sum_cubes, INT32, lambda x: 2 * x**3),
    "index and number": (lambda p, x: p[x] * x**6, INT32, lambda x: lookup(x) * x**6),
    "index and number in a loop": (sum_cubes_with_lookup, INT32, lambda x: 2 * lookup(x) * x**3),
    "index and number in a branch": (
        lambda p, x: lax.cond(x > 50, lambda: p[x] * x**6, lambda: p[0]),
        INT32,
        lambda x: np.where(x > 50, lookup(x) * x**6, 1),
    ),
    "index and number in a while loop": (
        lambda p, x: (
            p[x] * lax.while_loop(lambda c: c[0] < 5, lambda c: (c[0] + 1, c[1] * x), (0, x))[1]
        ),
        INT32,
        lambda x: lookup(x) * x**6,
    ),
    "index and number in stacked values": (
        lambda p, x: lax.scan(lambda c, i: (c * i, p[i] * c), x[0], x)[1],
        np.full((2, 3), 3000),
        lambda x: lookup(x) * np.cumprod(x, axis=1),
    ),
    "index and number in relu": (
        lambda p, x: p[x] * jax.nn.relu(x**6),
        INT32,
        lambda x: lookup(x) * x**6,
    ),
    "index column": (
        lambda p, x: p[x[0]] * x[1] ** 3,
        np.stack([INT32, INT32[::-1]], 1),
        lambda x: lookup(x[:, 0]) * x[:, 1] ** 3,
    ),
    "computed index": (lambda p, x: p[10 * x + 1], UINT8, lambda x: lookup(10 * x + 1)),
    "halved index": (lambda p, x: p[x // 2], INT32, lambda x: lookup(x // 2)),
    "bit mask": (lambda p, x: p[x & 15] * -x, UINT8, lambda x: lookup(x % 16) * -x),
    "bit inversion": (lambda p, x: p[0] * ~x, UINT8, lambda x: 255 - x),
    "hash": (
        lambda p, x: p[x * np.uint32(2654435761) % 1000],
        UINT8.astype(np.uint32),
        lambda x: lookup(x * 2654435761 % 2**32 % 1000),
    ),
    "dtype inspection": (
        lambda p, x: p[0] * -x / jnp.iinfo(x.dtype).max,
        UINT8,
        lambda x: -x / 255,
    ),
    "exact offset": (
        lambda p, x: p[0] * (x - 1_700_000_000),
        1_700_000_000 + np.arange(5),
        lambda x: x - 1_700_000_000,
    ),
}


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_integer_data_give_the_float_outputs(case, x64):
    fn, x, compute_expected = CASES[case]
    with jax.enable_x64(x64):
        actual = compute_outputs(fn, x)
    assert_allclose(actual, compute_expected(x.astype(float)), rtol=1e-13 if x64 else 1e-5)


def polynomial(p, x):
    return p[0] * (x**5 - 3 * x**2) - jnp.abs(-x) * p[x % 4]


@settings(max_examples=25)
@given(st.sampled_from([np.int8, np.uint16, np.int64]), st.data())
def test_any_integer_gives_the_float_outputs(dtype, data):
    integers = st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = np.array(data.draw(st.lists(integers, min_size=3, max_size=3)), dtype)
    real = x.astype(float)
    expected = real**5 - 3 * real**2 - np.abs(real) * TABLE[x % 4]
    assert_allclose(compute_outputs(polynomial, x), expected, rtol=1e-12)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_keys_and_seeds_are_unchanged(make_key):
    def draw(p, sample):
        return p[0] * jax.random.normal(jax.random.fold_in(sample["key"], sample["seed"] + 1))

    samples = {"key": jax.random.split(make_key(0), 5), "seed": INT32[:5]}
    assert_allclose(compute_outputs(draw, samples), jax.vmap(draw, (None, 0))(TABLE, samples))


def test_the_loss_of_an_objective_does_not_overflow():
    problem = og.objective(lambda p, y: p, UINT8, loss=lambda out, y: out * -y, reduction="sum")
    assert problem.loss(1.0) == -473


def test_an_integer_leaf_does_not_trace_a_lookup_again():
    calls = []

    def look_up(p, index):
        calls.append(index)
        return p[index]

    assert_allclose(compute_outputs(look_up, INT32), TABLE[INT32])
    assert len(calls) == 1


def test_timestamps_that_merge_in_float32_raise():
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"data\[0\].*jax_enable_x64"):
        compute_outputs(lambda p, t: p[0] * t, 1_700_000_000 + np.arange(50))


def growth(p, t, y):
    return p["size"] * t ** p["rate"] - y


TIMES = np.arange(1, 9)
GROWTH = og.squares(growth, TIMES, 40 * TIMES**0.7)


@pytest.mark.parametrize("integer", [np.int64(3), np.array(3), np.array([3]), jnp.array(3), 3])
@pytest.mark.parametrize("name", ["size", "rate"])
def test_an_integer_start_value_is_named(name, integer):
    with pytest.raises(TypeError, match=rf"uses params\['{name}'\] as a real parameter"):
        og.fit(GROWTH, {"size": 1.0, "rate": 1.0, name: integer})


def test_a_frozen_integer_is_a_constant():
    start, trainable = {"size": np.int64(40), "rate": 1.0}, {"size": False, "rate": True}
    assert og.fit(GROWTH, start, trainable=trainable).params["rate"] == pytest.approx(0.7)
    assert GROWTH.loss({"size": 40, "rate": 0.7}) == pytest.approx(0)


class Scaler(eqx.Module):
    weight: jax.Array
    count: jax.Array


def test_counters_indices_and_shapes_pass_through():
    def residual(p, x):
        repeated = jnp.ones(p["width"]).sum() * x[p["column"]]
        return p["module"].weight / p["module"].count * repeated - x[1]

    module = Scaler(jnp.array(1.0), jnp.array(6))
    params = {"module": module, "width": 3, "column": np.int32(1), "step": np.array(7)}
    result = og.fit(og.squares(residual, np.arange(6.0).reshape(3, 2)), params).params
    assert result["module"].weight == pytest.approx(2)
    assert (result["module"].count, result["width"], result["step"]) == (6, 3, 7)
