import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracle import flat, linear

import orbigrad as og
from orbigrad import signals
from orbigrad.demos import relu
from orbigrad.demos.entrainment import EXAMPLES
from orbigrad.demos.network import apply_scalar_mlp, compute_residual, init_layers

DATA = relu.draw_data(10, 20, 3, 0)
NETWORK = relu.make_problem(*DATA)
COSINE = og.Forcing(1, carrier=signals.cosine(2 * np.pi))


@pytest.mark.parametrize(("amplitude", "seed"), EXAMPLES)
def test_the_examples_follow_the_printed_formulas(amplitude, seed):
    (x, y, a), w, h = DATA, relu.draw_weights(20, 3, seed), 0.15
    w[0] = 0  # where the slope of 1 matters
    run = og.simulate(NETWORK, w, relu.make_forcing(amplitude), step_size=h, steps=500)
    for k in range(501):
        v = np.maximum(x @ w.T, 0) @ a / 20**0.5 - y
        assert_allclose(
            flat([run.path[k], run.outputs["error"][k], run.losses[k]]),
            flat([w, v, v @ v / 2]),
            atol=1e-10,
            rtol=0,
        )
        gradient = np.einsum("i,r,ij,ir->rj", v, a, x, x @ w.T >= 0) / 20**0.5
        envelope = np.interp(h * k % (10 * np.pi), np.pi * np.array([0, 5, 10]), [0, 1, 0])
        w = w - h * gradient + h * amplitude * envelope * np.cos(h * k / 2)
    assert_allclose(run.params, run.path[-1])


def test_the_errors_lock_while_the_weights_drift():
    w, options = relu.draw_weights(20, 3, 0), {"step_size": 0.15, "steps": 40_000}
    verdict = og.simulate(NETWORK, w, relu.make_forcing(0.05), **options).verdict
    assert (verdict.outputs.kind, verdict.outputs.period, verdict.params.kind) == (
        "locked",
        1,
        "drifting",
    )
    verdict = og.simulate(NETWORK, w, relu.make_forcing(0), **options).verdict
    assert (verdict.outputs.kind, verdict.params.kind) == ("settled", "settled")


def first(p):
    return p[0]


FLAT = og.squares(first)  # y′ = −y + γ beside z′ = γ


def test_samples_amplitude_and_time_of_locking_in_closed_form():
    h = 0.03
    run = og.simulate(
        FLAT, np.array([1e5, 0]), COSINE, step_size=h, steps=20_000, record_every=7777
    )
    response = h / (np.exp(1j * h) - 1 + h)  # of Euler's method
    assert_allclose(run.times, h * np.array([0, 7777, 15554, 20_000]))
    assert_allclose(run.samples.times, 2 * np.pi * np.arange(96))
    assert_allclose(run.samples.outputs["first"][6:], response.real, atol=1e-7)
    outputs = run.verdict.outputs
    assert (outputs.kind, outputs.period, run.verdict.params.kind) == ("locked", 1, "locked")
    assert outputs.amplitude == pytest.approx(abs(response), rel=1e-3)
    assert outputs.time == pytest.approx(3 * 2 * np.pi)  # 1e5·exp(−t) is 0.35 after two periods


def test_a_forcing_with_a_mean_makes_flat_directions_drift():
    forcing = og.Forcing(0.2, envelope=signals.square(5))
    verdict = og.simulate(FLAT, np.ones(2), forcing, step_size=0.07, steps=9000).verdict
    assert (verdict.outputs.kind, verdict.params.kind) == ("locked", "drifting")
    assert verdict.params.drift == pytest.approx(0.5, rel=1e-2)


def test_a_run_stops_once_locked():
    run = og.simulate(FLAT, np.ones(2), COSINE, step_size=0.03, steps=10**9, until_locked=True)
    assert run.steps < 3000
    assert run.verdict.outputs.time < 15
    assert run.times[-1] == run.steps * 0.03


def test_unrelated_periods_never_lock():
    forcing = og.Forcing(1, signals.triangle(10), signals.cosine(2**0.5 * 3))
    run = og.simulate(FLAT, np.ones(2), forcing, step_size=0.05, steps=20_000)
    assert run.verdict.outputs.kind == "no period found"


def test_a_subharmonic():
    """With h = 1 this descent is the logistic map, in its window of period 3."""
    logistic = og.objective(
        lambda p: p, loss=lambda y, rate=3.83: y**2 / 2 - rate * (y**2 / 2 - y**3 / 3)
    )
    forcing = og.Forcing(1e-5, carrier=signals.cosine(4))
    verdict = og.simulate(logistic, 0.5, forcing, step_size=1, steps=2000).verdict
    assert (verdict.outputs.kind, verdict.outputs.period) == ("locked", 3)


def test_a_divergence_names_its_step():
    run = og.simulate(FLAT, np.ones(2), None, step_size=3, steps=5000, record_every=100)
    assert (run.verdict.diverged_at, run.steps) == (512, 511)  # the loss is 4ᵏ/2
    assert run.params[0] == -(2.0**511)
    assert "step 512" in repr(run)
    short = og.simulate(FLAT, np.ones(2), COSINE, step_size=3, steps=100)
    assert short.verdict.outputs.kind == "diverged"


def test_memory_and_compiling_do_not_follow_the_steps(compilations):
    peaks = []
    for steps in (10, 10**6, 10**7):
        compilations.clear()
        tracemalloc.start()
        run = og.simulate(FLAT, np.ones(2), COSINE, step_size=0.3 + 1 / steps, steps=steps)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert not compilations
    assert peaks[2] < 1.5 * peaks[1]
    assert run.verdict.outputs.time < 15


@pytest.mark.parametrize(
    "inverse", [None, og.MoorePenrose(), og.Damped(0.5)], ids=["plain", "natural", "damped"]
)
@pytest.mark.parametrize("space", ["parameters", "outputs", "kernel"])
def test_every_space_and_inverse(rng, space, inverse):
    matrix, target, w = rng.normal(size=(3, 5)), rng.normal(size=3), rng.normal(size=5)
    pseudo, direction = np.linalg.pinv(matrix), rng.uniform(-1, 1, 3 if space == "outputs" else 5)
    forcing = og.Forcing(1, carrier=signals.cosine(2 * np.pi), direction=direction)
    run = og.simulate(
        og.squares(linear, matrix, target),
        w,
        forcing,
        step_size=0.1,
        steps=30,
        inverse=inverse,
        space=space,
    )
    lift = {"parameters": np.eye(5), "outputs": pseudo, "kernel": np.eye(5) - pseudo @ matrix}[
        space
    ]
    fisher = matrix.T @ matrix / 3 + getattr(inverse, "damping", 0) * np.eye(5)
    for k in range(30):
        gradient = (matrix @ w - target) @ matrix / 3
        step = gradient if inverse is None else np.linalg.pinv(fisher, 1e-12) @ gradient
        w = w - 0.1 * step + 0.1 * np.cos(0.1 * k) * lift @ direction
    assert_allclose(run.params, w, atol=1e-12)


def test_pytrees_keep_their_structure_and_dtype():
    params = {
        "w": jnp.ones((2, 2), jnp.float32),
        "z": jnp.array(1j, jnp.complex64),
        "n": jnp.array(3),
    }
    problem = og.squares(lambda p: (p["w"] * (p["n"] == 3), p["z"]), name="both")
    forcing = og.Forcing(2, direction={"w": np.array([1, 0]), "z": 1, "n": 0})
    run = og.simulate(problem, params, forcing, step_size=0.5, steps=100)
    assert jax.tree.map(jnp.result_type, run.params) == jax.tree.map(jnp.result_type, params)
    assert_allclose(run.path["w"][-1], [[2, 0], [2, 0]], atol=1e-6)
    assert_allclose([run.path["z"][1], run.outputs["both"][1][1]], 1 + 0.5j)
    assert run.verdict.params.kind == "settled"


def test_too_many_records_are_refused():
    with pytest.raises(ValueError, match="Raise record_every"):
        og.simulate(FLAT, np.ones(2), COSINE, step_size=0.1, steps=10**9, record_every=1)


def test_a_sweep_equals_its_single_runs(tmp_path):
    problem = og.squares(lambda p: p[0] + p[0] ** 3 / 10, name="cubic")
    starts, amplitudes, periods = (
        [np.ones(2), np.array([-1.0, 3]), np.array([9.0, 0])],
        [0, 0.4],
        [3, 5.5],
    )
    options = {"step_size": 0.1, "steps": 3000}
    found = og.sweep(problem, starts, COSINE, amplitudes=amplitudes, periods=periods, **options)
    for a, p, s in np.ndindex(2, 2, 3):
        forcing = og.Forcing(amplitudes[a], carrier=signals.cosine(periods[p]))
        run = og.simulate(problem, starts[s], forcing, **options)
        assert found.verdicts[a, p, s].outputs.kind == run.verdict.outputs.kind
        if s < 2:
            assert_allclose(found.params[a, p, s], run.params, atol=1e-11)
    assert found.verdicts[1, 1, 2].outputs.kind == "diverged"
    assert found.map().tolist() == [[".", "."], ["1", "1"]]
    assert "5.5" in repr(found)
    found.plot().savefig(tmp_path / "map.png")


def test_an_ensemble_keeps_the_fit_and_differs_elsewhere(rng):
    x = np.array([-2, -1.5, -1, 1, 1.5, 2])[:, None]
    problem = og.squares(compute_residual, x, np.sin(2 * x[:, 0]))
    start = init_layers((1, 16, 1), rng)
    for params, limit in ((og.fit(problem, start).params, 1e-13), (start, 2e-2)):
        curves = np.array(
            [apply_scalar_mlp(p, np.vstack([x, 0])) for p in og.ensemble(problem, params, 5)]
        )
        assert np.abs(curves[:, :-1] - apply_scalar_mlp(params, x)).max() < limit
        assert np.ptp(curves[:, -1]) > 0.02


def test_a_model_without_a_kernel_has_no_ensemble(rng):
    matrix = rng.normal(size=(9, 2))
    with pytest.raises(ValueError, match="pin this model down"):
        og.ensemble(og.squares(linear, matrix, matrix.sum(1)), np.ones(2))
