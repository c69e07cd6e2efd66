"""Conversion preserves the meaning of each value, or raises an error that names the cause."""

import datetime
import decimal

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import orbigrad as og
from orbigrad import likelihoods

X = np.linspace(0, 1, 12)
Y = 2 * X + 1 + 0.1 * np.sin(40 * X)
MASK = np.isin(np.arange(12), [0, 7])
START = np.array([0.3, -0.2])


def predict(p, x):
    return p[0] * x + p[1]


def line(p, x, y):
    return predict(p, x) - y


def identity(p, x):
    return p * x


def mask_values(values, fill=-999):
    return np.ma.array(np.where(MASK, fill, values), mask=MASK)


def read_back(x):
    return og.squares(identity, x).outputs(1.0)["identity"]


def mask_one_column():
    columns = np.ma.stack([mask_values(X, np.nan), np.ma.array(Y)], axis=1)
    return og.squares(lambda p, row: line(p, *row), columns)


MASKED_PROBLEMS = {
    "y": lambda: og.squares(line, X, mask_values(Y)),
    "NaN under the mask": lambda: og.squares(line, mask_values(X, np.nan), Y),
    "list": lambda: og.squares(line, X, list(mask_values(Y))),
    "weights": lambda: og.squares(line, X, Y, weights=mask_values(1)),
    "noise": lambda: og.squares(line, X, Y, noise=mask_values(0.5)),
    "weights and y": lambda: og.squares(line, X, mask_values(Y), weights=jnp.full(12, 3)),
    "partially masked row": mask_one_column,
    "pytree": lambda: og.squares(lambda p, s: line(p, **s), {"x": X, "y": mask_values(Y)}),
    "NaN of weight 0": lambda: og.squares(line, X, np.where(MASK, np.nan, Y), weights=~MASK),
}


@pytest.mark.parametrize("case", MASKED_PROBLEMS)
def test_masked_samples_have_no_weight(case):
    result = og.fit(MASKED_PROBLEMS[case](), START)
    assert_allclose(result.params, np.polyfit(X[~MASK], Y[~MASK], 1), rtol=1e-9)


def test_masked_samples_do_not_count_in_standard_errors():
    params, covariance = np.polyfit(X[~MASK], Y[~MASK], 1, cov=True)
    errors = og.diagnose(MASKED_PROBLEMS["y"](), params).standard_errors
    assert_allclose(errors, np.sqrt(np.diag(covariance)))


def test_masked_labels_and_energies_have_no_weight():
    logits, labels = predict(START, X), np.arange(12) % 2
    expected = np.mean((np.logaddexp(0, logits) - labels * logits)[~MASK])
    assert_allclose(likelihoods.bernoulli(predict, X, mask_values(labels)).loss(START), expected)
    gradient = jax.grad(og.vmc(predict, X, mask_values(Y)).loss)(START)
    assert_allclose(gradient, [2 * np.cov(X[~MASK], Y[~MASK], ddof=0)[0, 1], 0], atol=1e-14)


FRAME = pd.DataFrame({"real": [0.5, 1.5], "flag": [True, False], "count": [3, 4]})
FRAME_VALUES = [[0.5, 1, 3], [1.5, 0, 4]]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (FRAME, FRAME_VALUES),
        (FRAME.convert_dtypes(), FRAME_VALUES),
        (FRAME.convert_dtypes(dtype_backend="pyarrow"), FRAME_VALUES),
        (FRAME.to_numpy(), FRAME_VALUES),
        (pd.Series([True, False], dtype="boolean"), [1, 0]),
        (pd.Series([10, 30], dtype="category"), [10, 30]),
        ([decimal.Decimal("0.5"), 10**20], [0.5, 1e20]),
        (np.array([1.5, 2], ">f8"), [1.5, 2]),
    ],
)
def test_numeric_containers_are_read(values, expected):
    assert_array_equal(read_back(values), expected)


DATES = pd.date_range("2020-01-01", periods=2, unit="s")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (DATES.to_numpy(), r"dtype datetime64\[s\]"),
        (pd.Series(DATES.tz_localize("UTC")), r"dtype datetime64\[s, UTC\]"),
        (FRAME.assign(day=DATES), r"column 'day', has dtype datetime64"),
        (DATES - DATES[0], "dtype timedelta64"),
        (DATES.to_period("D"), "type Period"),
        ([datetime.date(2020, 1, 1)], "type date"),
        (FRAME.assign(code=["1", "2"]), "column 'code', is not a rectangular array of numbers"),
        (pd.Series([1, None], dtype="Int64"), "is nan at sample 1"),
        (pd.Series([True, None], dtype="boolean"), "is nan at sample 1"),
        (FRAME.assign(time=2**62 + np.arange(2)), "column 'time', has distinct values"),
        (np.ma.masked_all(3), "every sample is masked"),
    ],
)
def test_unreadable_values_name_their_cause(values, message):
    with pytest.raises((TypeError, ValueError), match=message):
        read_back(values)


@pytest.mark.parametrize(
    "values",
    [
        1_700_000_000_000 + np.arange(5),
        [2**31, 1],
        np.array([2**40], np.uint64),
        1.7e9 + np.arange(100_000.0),
        np.stack([X, 2_460_000.5 + X], axis=1),
        1j * (1 + 1e-9 * X),
        np.array([0, 2.0**24, 2.0**24 + 1]),
        np.array([1, 1e39]),
        1e-50 * Y,
    ],
)
def test_values_that_float32_or_int32_would_change_raise(values):
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"data\[0\].*jax_enable_x64"):
        og.squares(identity, values)


def test_rounding_to_float32_is_accepted(rng):
    samples = rng.normal(size=100_000)
    with jax.enable_x64(False):
        for values in (samples, 1013 + 5 * samples, np.exp(-100 * samples**2), [0.1 + 0.2, 0.3]):
            assert_allclose(read_back(values), values, rtol=1e-7, atol=1e-37)


@pytest.mark.parametrize(
    "leaf", [1e39, np.array([1e-50]), np.int64(2**40), np.ma.array([1.0], mask=True)]
)
def test_params_that_conversion_would_change_raise(leaf):
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"params\['b'\] has"):
        og.fit(og.squares(lambda p: p["a"]), {"a": 1.0, "b": leaf})


def compute_logits(p, x):
    return p * x


# A function that builds the problem, a valid argument, and an invalid one.
TRACED_CASES = {
    "NaN data": (
        lambda x: og.squares(lambda p, x: jnp.where(x > 0, p - x, p), x),
        X,
        np.where(MASK, np.nan, X),
    ),
    "infinite data": (
        lambda x: og.squares(lambda p, x: p - jnp.tanh(x), x),
        X,
        np.where(MASK, np.inf, X),
    ),
    "weights": (lambda w: og.squares(line, X, Y, weights=w), Y, -Y),
    "one weight": (lambda w: og.squares(line, X, Y, weights=w), Y, np.where(MASK, -1, Y)),
    "noise": (lambda noise: og.squares(line, X, Y, noise=noise), Y, -Y),
    "shared noise": (lambda noise: og.squares(line, X, Y, noise=noise), 1.0, -1.0),
    "term weight": (lambda factor: factor * og.squares(line, X, Y), 1.0, -1.0),
    "decay": (lambda strength: og.squares(line, X, Y) + og.decay(strength), 1.0, -1e-3),
    "bernoulli": (lambda y: likelihoods.bernoulli(predict, X, y), X, 2 * X - 1),
    "poisson": (lambda y: likelihoods.poisson(predict, X, y), X, X - 0.5),
    "labels": (lambda y: likelihoods.categorical(compute_logits, X, y), MASK * 1, MASK * 2),
    "probabilities": (
        lambda y: likelihoods.categorical(compute_logits, X, y),
        np.stack([X, 1 - X], 1),
        np.stack([2 * X, 1 - 2 * X], 1),
    ),
}


@pytest.mark.parametrize("case", TRACED_CASES)
def test_invalid_traced_values_give_nan(case):
    build_problem, valid, invalid = TRACED_CASES[case]

    @jax.jit
    def compute_loss_and_step(argument):
        problem = build_problem(argument)
        return jnp.append(problem.loss(START), og.natural_gradient(problem, START))

    assert np.isfinite(compute_loss_and_step(valid)).all()
    assert np.isnan(compute_loss_and_step(invalid)).all()
