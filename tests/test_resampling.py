"""`fit` with a problem that is a function of (key, step, params)."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import gap, linear

import orbigrad as og

TRUTH = np.arange(1.0, 6.0)


def draw_batch(key, noise=0.0, rows=32):
    x, errors = jnp.split(jax.random.normal(key, (rows, 6)), [5], 1)
    return x, x @ TRUTH + noise * errors[:, 0]


def test_each_loss_is_that_of_the_next_draw_and_nothing_compiles_again(compilations):
    draws, records = {}, []

    def draw_problem(key, step, params):
        draws[step] = params, draw_batch(key, 0.1)
        return (1 + step) * og.squares(linear, *draws[step][1])

    def record_progress(progress):
        records.append((progress, len(compilations)))

    result = og.fit(draw_problem, np.zeros(5), steps=4, callback=record_progress)
    assert (result.status, sorted(draws)) == ("max_steps", [0, 1, 2, 3, 4])
    assert records[0][1] == records[-1][1]
    for progress, _ in records:
        params, (x, y) = draws[progress.step]
        np.testing.assert_array_equal(params, progress.params)
        assert progress.loss == pytest.approx(
            (1 + progress.step) * np.mean((x @ params - y) ** 2) / 2
        )
    np.testing.assert_array_equal(
        result.history.losses["linear"], [progress.loss for progress, _ in records]
    )
    repeated, other = (
        og.fit(draw_problem, np.zeros(5), steps=4, key=k) for k in (jax.random.key(0), 1)
    )
    np.testing.assert_array_equal(repeated.params, result.params)
    assert gap(other.params, result.params) > 1e-4


def test_underdetermined_draws_converge(rng):
    def draw_problem(*_):
        x = rng.normal(size=(3, 5))
        return og.squares(linear, x, x @ TRUTH)

    result = og.fit(draw_problem, np.zeros(5))
    assert result.status == "converged"
    assert gap(result.params, TRUTH) < 1e-13


def test_noisy_draws_are_averaged_and_the_run_ends():
    result = og.fit(lambda key, *_: og.squares(linear, *draw_batch(key, 0.1)), np.zeros(5))
    assert (result.status, result.steps < 500) == ("stalled", True)
    # The fit to one draw has an error of 0.1·√(5/32) = 0.04.
    assert np.linalg.norm(result.params - TRUTH) < 0.025


def test_new_lambdas_are_traced_and_a_schedule_completes(compilations):
    def draw_problem(key, step, params):
        shift = jnp.where(step < 40, 0, 1)
        return og.squares(lambda p, x, y: x @ (p - shift) - y, *draw_batch(key))

    counts = []
    result = og.fit(
        draw_problem, np.zeros(5), steps=70, callback=lambda _: counts.append(len(compilations))
    )
    assert counts[0] == counts[-1]
    assert (result.status, result.steps) == ("converged", 70)
    assert gap(result.params, TRUTH + 1) < 1e-13


def test_large_draws_start_on_a_subsample(rng):
    truth, scales = rng.normal(size=800), np.logspace(0, -40, 800)

    def draw_problem(*_):
        x = rng.normal(size=(800, 800)) * scales
        return og.squares(linear, x, x @ truth)

    history = og.fit(draw_problem, np.zeros(800), steps=10).history
    assert set(history.rows) == {256}
    assert history.loss[-1] < 1e-9


@pytest.mark.parametrize(
    ("problem", "error", "message"),
    [
        (
            lambda key, step, _: og.squares(linear, *draw_batch(key, rows=8 + step)),
            ValueError,
            "shapes",
        ),
        (lambda key, *_: draw_batch(key), TypeError, "must return a Problem"),
        (lambda params: params, TypeError, "orbigrad.squares"),
    ],
)
def test_invalid_problem_functions_raise(problem, error, message):
    with pytest.raises(error, match=message):
        og.fit(problem, np.ones(5))


def test_inner_functions_may_draw_from_numpy(rng, compilations):
    def draw_problem(*_):
        x = rng.normal(size=(8, 5))
        return og.squares(lambda p, x, y: x @ p - y, x, x @ TRUTH)

    counts = []
    result = og.fit(draw_problem, np.zeros(5), callback=lambda _: counts.append(len(compilations)))
    assert counts[4] == counts[-1]
    assert gap(result.params, TRUTH) < 1e-13


def test_invalid_key_raises():
    with pytest.raises(TypeError, match="key must be"):
        og.fit(og.squares(jnp.sin), 1.0, key="seed")


def draw_noisy_problem(key, *_):
    return og.squares(linear, *draw_batch(key, 0.1))


@pytest.mark.parametrize("seed", range(4))
def test_a_step_limit_reached_at_the_noise_floor_is_a_stall(seed):
    result = og.fit(draw_noisy_problem, np.zeros(5), steps=200, key=seed)
    assert (result.status, result.steps) == ("stalled", 200)


def test_a_stall_at_the_step_limit_resumes_with_a_higher_limit(tmp_path):
    path = tmp_path / "run.npz"
    assert og.fit(draw_noisy_problem, np.zeros(5), steps=150, checkpoint=path).status == "stalled"
    resumed = og.fit(draw_noisy_problem, np.zeros(5), steps=170, checkpoint=path)
    expected = og.fit(draw_noisy_problem, np.zeros(5), steps=170)
    np.testing.assert_array_equal(resumed.history.loss, expected.history.loss)


def test_a_schedule_that_removes_the_noise_recovers_from_the_noise_floor():
    def draw_problem(key, step, params):
        return og.squares(linear, *draw_batch(key, 0.1 if step < 120 else 0.0))

    result = og.fit(draw_problem, np.zeros(5), steps=220)
    assert result.status == "converged"
    assert gap(result.params, TRUTH) < 1e-13
