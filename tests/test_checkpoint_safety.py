"""A checkpoint never returns another run's result, and a file error never loses a run."""

import contextlib
import os
import resource
import stat

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from stored_runs import draw_problem, make_network_run, network_residual

import orbigrad as og

PROBLEM, START = make_network_run(30, 10).values()
X = np.linspace(-0.9, 0.9, 30)
VALIDATION = og.squares(network_residual, X, np.sin(5 * X))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.npz"


@contextlib.contextmanager
def restore_file_size_limit():
    """Yield a function that sets RLIMIT_FSIZE, above which writes fail as on a full disk."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)

    def set_limit(size=soft_limit):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard_limit))

    try:
        yield set_limit
    finally:
        set_limit()


def test_other_start_params_are_rejected(path):
    og.fit(PROBLEM, START, steps=3, checkpoint=path)
    content = path.read_bytes()
    other_start = jax.tree.map(lambda x: 2 * x, START)
    one_entry_changed = [START[0], (START[1][0], START[1][1] * (1 + 1e-6))]
    for params in (other_start, one_entry_changed, og.fit(PROBLEM, other_start, steps=3)):
        with pytest.raises(ValueError, match="other start params"):
            og.fit(PROBLEM, params, checkpoint=path)
    assert path.read_bytes() == content
    rounded_start = jax.tree.map(lambda x: np.nextafter(x, 0), START)
    assert og.fit(PROBLEM, rounded_start, steps=4, checkpoint=path).steps == 4


@pytest.mark.parametrize(
    "options",
    [{}, {"validation": VALIDATION}, {"batch_size": 20}, {"problem": draw_problem}],
    ids=["full-batch", "validation", "minibatch", "resampled"],
)
def test_any_result_of_the_run_resumes_it(path, options):
    def run(params, steps, checkpoint=path):
        arguments = {"problem": PROBLEM} | options
        return og.fit(**arguments, params=params, steps=steps, checkpoint=checkpoint)

    first = run(START, 2)
    second = run(first, 4)
    run(jax.tree.map(np.asarray, second.params), 6)
    run(first.params, 7)
    np.testing.assert_array_equal(run(START, 9).history.loss, run(START, 9, None).history.loss)


def test_other_validation_data_are_rejected(path):
    y = np.sin(5 * X)
    og.fit(PROBLEM, START, steps=3, validation=VALIDATION, checkpoint=path)
    for validation in (
        og.squares(network_residual, X, y + 1e-3 * (X > 0.85)),
        og.squares(network_residual, X, y[::-1]),
        og.squares(network_residual, X, y, weights=1 + X),
    ):
        with pytest.raises(ValueError, match="validation data"):
            og.fit(PROBLEM, START, validation=validation, checkpoint=path)
    shuffled = og.squares(network_residual, X[::-1], y[::-1])
    assert og.fit(PROBLEM, START, steps=4, validation=shuffled, checkpoint=path).steps == 4


def test_change_outside_the_last_minibatch_is_rejected(path):
    og.fit(VALIDATION, START, steps=2, batch_size=20, checkpoint=path)
    for index in range(len(X)):
        changed = og.squares(network_residual, X, np.sin(5 * X) + (X[index] == X))
        with pytest.raises(ValueError, match="other data"):
            og.fit(changed, START, steps=3, batch_size=20, checkpoint=path)


def test_second_live_run_is_rejected(path):
    alias = path.with_name("alias")
    alias.symlink_to(path)

    def start_second_run(progress):
        for checkpoint in (path, alias):
            with pytest.raises(ValueError, match="in use by another run"):
                og.fit(PROBLEM, START, checkpoint=checkpoint)
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        og.fit(PROBLEM, START, checkpoint=path, callback=start_second_run)
    assert og.fit(PROBLEM, START, steps=0, checkpoint=alias).steps == 1
    assert set(path.parent.iterdir()) == {path, alias}


@pytest.mark.parametrize("recovers", [False, True])
def test_full_disk_does_not_lose_the_run(path, recovers):
    expected = og.fit(PROBLEM, START, steps=12)
    og.fit(PROBLEM, START, steps=3, checkpoint=path)
    with restore_file_size_limit() as set_limit:

        def free_space(progress):
            if recovers and progress.step == 8:
                set_limit()

        set_limit(1000)
        result = og.fit(PROBLEM, START, steps=12, checkpoint=path, callback=free_space)
    assert (result.status, result.loss) == (expected.status, expected.loss)
    assert ("File too large" in result.reason and "holds step 3" in result.reason) != recovers
    assert og.fit(PROBLEM, START, steps=0, checkpoint=path).steps == (12 if recovers else 3)
    assert list(path.parent.iterdir()) == [path]


def test_mode_is_kept_and_read_only_file_is_not_replaced(path):
    og.fit(PROBLEM, START, steps=2, checkpoint=path)
    path.chmod(0o600)
    og.fit(PROBLEM, START, steps=3, checkpoint=path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o400)
    content = path.read_bytes()
    assert "read-only" not in og.fit(PROBLEM, START, steps=3, checkpoint=path).reason
    assert "read-only" in og.fit(PROBLEM, START, steps=4, checkpoint=path).reason
    assert path.read_bytes() == content


def test_fifo_is_rejected(path):
    os.mkfifo(path)
    with pytest.raises(ValueError, match="must be a regular file"):
        og.fit(PROBLEM, START, checkpoint=path)
    assert path.is_fifo()


def compute_nan_loss(params, x):
    return params - x + jnp.where(x > 1.995, jnp.nan, 0.0)


@jax.custom_jvp
def identity(value):
    """The derivative is NaN above 1."""
    return value


identity.defjvps(lambda tangent, _, value: tangent * jnp.where(value > 1, jnp.nan, 1.0))


def compute_nan_derivative(params, x):
    return identity(params) - x


@pytest.mark.parametrize("residual", [compute_nan_loss, compute_nan_derivative])
def test_failed_minibatch_run_resumes(path, residual):
    problem = og.squares(residual, np.linspace(1, 2, 200))
    failed = og.fit(problem, 0.0, batch_size=10, checkpoint=path)
    assert (failed.status, failed.steps > 0) == ("failed", True)
    resumed = og.fit(problem, 0.0, batch_size=10, checkpoint=path)
    assert (resumed.status, resumed.params) == ("failed", failed.params)
    np.testing.assert_array_equal(resumed.history.loss, failed.history.loss)
