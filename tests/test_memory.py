"""The memory budget, and the routes for problems that exceed it."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import gap, linear

import orbigrad as og
from orbigrad.core.params import partition_params
from orbigrad.demos.network import apply_mlp, compute_residual, init_layers
from orbigrad.training.executor import _run_compiled
from orbigrad.training.levenberg_marquardt import LevenbergMarquardt


def get_allocated_bytes(compiled):
    analysis = compiled.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


@pytest.mark.parametrize("shape", [(32, 1_000_000), (200_000, 50)])
def test_very_wide_and_very_tall(rng, shape):
    rows, targets = rng.random(shape) - 0.5, rng.normal(size=shape[0])
    result = og.fit(og.squares(linear, rows, targets), np.zeros(shape[1]))
    is_wide = shape[0] < shape[1]
    gram = rows @ rows.T if is_wide else rows.T @ rows
    expected = (
        np.linalg.solve(gram, targets) @ rows if is_wide else np.linalg.solve(gram, targets @ rows)
    )
    assert result.status == "converged"
    assert gap(result.params, expected) < 1e-8


def compute_grid_residual(params, x, y):
    """2,500 × 1,000 activations are 20 MB."""
    grid = jnp.linspace(0, 1, 2500)[:, None] * x[0] + x[1]
    return jnp.mean(jnp.tanh(grid * params[0] + params[1]) @ params[2]) - y


def compute_long_layer_residual(params, x, y):
    """The activations are 20 MB, and J is 1.3 GB."""
    fine = jnp.tanh(jnp.linspace(0, 1, 2_500_000) * x[0] + x[1] * params[0])
    return fine.reshape(-1, 4).sum(1) @ params[1] ** 2 - y


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [(compute_grid_residual, 3 * [1000]), (compute_long_layer_residual, [(), 625_000])],
)
def test_every_stage_respects_the_budget(rng, fn, shapes):
    problem = og.squares(fn, rng.normal(size=(256, 2)), rng.normal(size=256))
    point = partition_params(params := [rng.normal(size=shape) for shape in shapes])
    with og.memory_budget("1 GB"):
        arguments = problem.prepare(point), None, point, np.zeros(7), LevenbergMarquardt()
        step = get_allocated_bytes(_run_compiled.jitted.lower(*arguments).compile())
        validation = get_allocated_bytes(jax.jit(problem.loss).lower(params).compile())
        estimate = og.explain(problem, params).fit_bytes
    assert max(step, validation, estimate) < 1e9
    assert step / 1.6 < estimate < 1.6 * step


@pytest.mark.parametrize(
    ("sizes", "samples", "memory"), [((3, 4, 3), 900, 2e5), ((3, 300, 3), 20, 7e5)]
)
def test_recomputed_likelihood_matches_the_dense_step(rng, sizes, samples, memory):
    x, labels, params = (
        rng.normal(size=(samples, 3)),
        rng.integers(3, size=samples),
        init_layers(sizes, rng),
    )
    x[0] *= 30
    weights = rng.uniform(size=samples)
    problem = og.likelihoods.categorical(
        lambda p, x: 9 * apply_mlp(p, x), x, labels, weights=weights
    )
    assert not og.explain(problem, params, memory=memory).held
    step, info = og.natural_gradient(
        problem, params, og.Damped(0.1), return_info=True, memory=memory
    )
    fisher, gradient = og.fisher(problem, params), oracle.flat(jax.grad(problem.loss)(params))
    assert gap(step, np.linalg.solve(fisher + 0.1 * np.eye(len(fisher)), gradient)) < 1e-10
    assert info.route == "cholesky"


def test_chunked_rows_retain_qr_accuracy(rng):
    rows = oracle.with_spectrum(rng, (5000, 12), np.logspace(0, -9, 12))
    problem = og.squares(linear, rows, rows @ (truth := rng.normal(size=12)))
    assert not og.explain(problem, truth, memory=5e5).held
    assert gap(og.natural_gradient(problem, 2 * truth, memory=5e5), truth) < 1e-6
    assert gap(og.fit(problem, 2 * truth, memory=1e6).params, truth) < 1e-6


@pytest.mark.parametrize(("sizes", "samples"), [((3, 30, 30, 1), 600), ((3, 20, 20, 1), 900)])
def test_conjugate_gradients_if_the_gram_matrix_exceeds_the_budget(rng, sizes, samples):
    x, params = rng.normal(size=(samples, 3)), init_layers(sizes, rng)
    problem, rows = (
        og.squares(compute_residual, x, x[:, 0]),
        oracle.rows(compute_residual, params, x, x[:, 0]),
    )
    assert og.explain(problem, params, memory=7e6).route == "conjugate gradients"
    solve = jax.jit(lambda **k: og.natural_gradient(problem, params, og.Damped(k["d"]), memory=7e6))
    assert gap(solve(d=1e-5), oracle.step(*rows, 1e-5)) < 1e-9
    assert np.isnan(oracle.flat(solve(d=0.0))).all()


def test_unconverged_solve_is_reported(rng):
    def create_problem(values):
        rows = oracle.with_spectrum(rng, (700, 600), values)
        return og.squares(linear, rows, targets := rng.normal(size=700)), rows, targets

    def compute_step(problem, **options):
        return og.natural_gradient(problem, np.zeros(600), memory=7e6, **options)

    easy, rows, targets = create_problem(np.logspace(0, -3, 50))
    actual, info = compute_step(easy, return_info=True)
    assert (info.route, info.converged) == ("iterative", True)
    assert gap(actual, oracle.step(rows, -targets)) < 1e-7
    hard = create_problem(np.logspace(0, -9, 600))[0]
    actual, info = compute_step(hard, return_info=True)
    assert np.isfinite(actual).all()
    assert not info.converged
    assert info.residual > 1e-12
    with pytest.raises(FloatingPointError, match="did not converge: the residual is"):
        compute_step(hard)


def test_fit_plans_minibatches_and_resumes_with_them(rng, tmp_path):
    x = rng.normal(size=(6000, 3))
    noisy = (truth := np.sin(x[:, 0]) * x[:, 1]) + 0.003 * rng.standard_t(2.5, 6000)
    problem, start = og.squares(compute_residual, x, noisy), init_layers((3, 30, 30, 1), rng)
    assert "minibatches of 128 rows" in og.explain(problem, start, memory=8e6).fit_route
    og.fit(problem, start, steps=2, memory=8e6, checkpoint=tmp_path / "run")
    result = og.fit(problem, start, steps=600, checkpoint=tmp_path / "run")
    assert set(result.history.rows) == {128}
    assert np.mean(compute_residual(result.params, x, truth) ** 2) < 2e-4


def test_exceeded_budget_raises_before_compilation(rng, compilations):
    problem, params = (
        og.squares(compute_grid_residual, np.ones((3000, 2)), np.ones(3000)),
        jnp.ones((3, 1000)),
    )
    compilations.clear()
    with pytest.raises(MemoryError, match=r"needs about [\d.]+ MB.*budget is 10 MB.*memory="):
        og.natural_gradient(problem, params, memory="10MB")
    with og.memory_budget(1e8), pytest.raises(MemoryError, match="3,000×3,000"):
        og.gram(problem, params)
    assert not compilations
    with pytest.raises(MemoryError, match="A step needs about"):
        og.fit(problem, params, memory=1e7)
    for memory in (-1, 6, "lots", np.inf):
        with pytest.raises(ValueError, match="memory must be a finite size"):
            og.fit(problem, params, memory=memory)


def test_the_model_is_traced_by_the_first_step_only(rng):
    traces = []

    def record_trace(params, x):
        traces.append(x)
        return compute_residual(params, x, jnp.sin(3 * x[0]))

    problem, start = (
        og.squares(record_trace, rng.normal(size=(200, 1))),
        init_layers((1, 6, 1), rng),
    )
    trace_counts = []
    for _ in range(2):
        og.fit(
            problem,
            start,
            steps=50,
            batch_size=10,
            callback=lambda _: trace_counts.append(len(traces)),
        )
    assert (len(trace_counts), len(set(trace_counts))) == (100, 1)


def lower_step(rows, inverse, memory, transform=lambda fn: fn):
    def compute_step(params, rows):
        problem = og.squares(linear, rows, rows[:, 0])
        return og.natural_gradient(problem, params, inverse, memory=memory)

    return jax.jit(transform(compute_step)).lower(np.zeros(rows.shape[1]), rows)


def test_cut_off_respects_the_budget(rng):
    values = np.r_[np.logspace(0, -3, 500), np.full(100, 1e-10)]
    rows = oracle.with_spectrum(rng, (700, 600), values)
    lowered = lower_step(rows, og.MoorePenrose(rtol=1e-8), 1.3e7)
    assert "gesdd" not in lowered.as_text()  # its workspace of 11 MB is not in XLA's count
    assert get_allocated_bytes(executable := lowered.compile()) < 1.3e7
    expected = np.linalg.lstsq(rows, -rows[:, 0], rcond=1e-8)[0]
    assert gap(executable(np.zeros(600), rows), expected) < 1e-9


@pytest.mark.parametrize(
    ("inverse", "memory", "transform"),
    [
        (og.MoorePenrose(rtol=1e-8), 1e7, lambda fn: fn),
        (og.MinimumNorm(np.ones(600), rtol=1e-8), 1e7, lambda fn: fn),
        (og.MinimumNorm(np.eye(600)), 1.3e7, lambda fn: fn),
        (og.MoorePenrose(rtol=1e-8), 1.3e7, lambda fn: jax.grad(lambda *a: fn(*a).sum())),
    ],
)
def test_step_beyond_the_budget_raises(inverse, memory, transform):
    with pytest.raises(MemoryError, match="needs about"):
        lower_step(np.ones((700, 600)), inverse, memory, transform)


@pytest.mark.parametrize("memory", [1.3e7, 3e7])
def test_gradient_of_a_step_respects_the_budget(rng, memory):
    def differentiate(step_fn):
        return jax.grad(lambda params, rows: step_fn(params, rows).sum())

    rows = rng.normal(size=(700, 600))
    lowered = lower_step(rows, og.Damped(0.5), memory, differentiate)
    assert get_allocated_bytes(executable := lowered.compile()) < memory
    fisher = rows.T @ rows / 700  # the step is (G + λI)⁻¹·G·(params − e₀)
    expected = np.linalg.solve(fisher + 0.5 * np.eye(600), fisher.sum(1))
    assert gap(executable(np.zeros(600), rows), expected) < 1e-7
