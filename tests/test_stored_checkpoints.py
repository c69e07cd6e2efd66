"""Checkpoints that released versions wrote must open and resume."""

import shutil

import jax
import numpy as np
import pytest
from scipy.optimize import curve_fit
from stored_runs import DECAY_Y, HISTORY_FIELDS, NOISE, RUNS, STORED, X, make_decay_run

import orbigrad as og


def flatten(params):
    return np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(params)])


def open_stored_run(name, directory):
    """Check the stored params and history. Return the result and the arguments of `fit`."""
    path = shutil.copy(STORED / f"checkpoint-2-{name}.npz", directory)
    expected = dict(np.load(STORED / f"checkpoint-2-{name}-expected.npz"))
    arguments = RUNS[name][0]() | {"checkpoint": path}
    arguments.pop("memory", None)  # the stored minibatch plan overrides the default budget
    result = og.fit(**arguments, steps=len(expected["loss"]))
    np.testing.assert_array_equal(flatten(result.params), expected["params"], strict=True)
    for field in HISTORY_FIELDS:
        np.testing.assert_array_equal(getattr(result.history, field), expected[field])
    return result, arguments


@pytest.mark.parametrize("name", sorted(RUNS.keys() - {"converged", "noise", "integers"}))
def test_unfinished_run_opens_and_resumes(tmp_path, name):
    stored, arguments = open_stored_run(name, tmp_path)
    is_minibatch = "batch" in name
    resumed = og.fit(**arguments, steps=stored.steps + (60 if is_minibatch else 6))
    np.testing.assert_array_equal(resumed.history.loss[: stored.steps], stored.history.loss)
    assert resumed.steps > stored.steps
    problem = arguments.get("validation", arguments["problem"])
    assert problem.loss(resumed.params) < problem.loss(stored.params)
    if is_minibatch:
        assert set(resumed.history.rows) == set(stored.history.rows)


def test_converged_run_stays_converged(tmp_path):
    stored, arguments = open_stored_run("converged", tmp_path)
    resumed = og.fit(**arguments)
    assert (resumed.status, resumed.steps) == ("converged", stored.steps)
    with pytest.raises(ValueError, match="other data"):
        og.fit(**arguments | {"problem": 2 * arguments["problem"]})


def test_run_that_ignored_noise_resumes_to_the_weighted_fit(tmp_path):
    path = shutil.copy(STORED / "checkpoint-2-noise.npz", tmp_path)
    with pytest.raises(ValueError, match="other data"):
        og.fit(**make_decay_run(y=DECAY_Y + 0.1, noise=NOISE), checkpoint=path)
    _, arguments = open_stored_run("noise", tmp_path)
    expected, _ = curve_fit(
        lambda x, rate, scale: scale * np.exp(rate * x), X, DECAY_Y, (-1, 2), NOISE, xtol=1e-14
    )
    np.testing.assert_allclose(flatten(og.fit(**arguments).params), expected, rtol=1e-6)


def test_run_with_integer_overflow_resumes_to_the_float_fit(tmp_path):
    _, arguments = open_stored_run("integers", tmp_path)
    assert og.fit(**arguments).params == pytest.approx(2)
