import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import EPS, flat, gap, linear

import orbigrad as og
from orbigrad.demos.network import compute_residual, init_layers

SHAPES = [(6, 9), (9, 6), (60, 90), (90, 60)]


def create_linear_problem(matrix, residual):
    return og.squares(linear, matrix, -residual, reduction="sum"), np.zeros(matrix.shape[1])


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=40)
@given(st.floats(0, 10), st.integers(0, 3), st.integers(0, 999))
def test_moore_penrose_matches_svd_accuracy(shape, digits, rank_deficit, seed):
    rng = np.random.default_rng(seed)
    values = np.logspace(0, -digits, min(shape) - rank_deficit)
    matrix, residual = oracle.with_spectrum(rng, shape, values), rng.normal(size=shape[0])
    step, info = og.natural_gradient(*create_linear_problem(matrix, residual), return_info=True)
    assert gap(step, oracle.step(matrix, residual)) < 100 * 10**digits * EPS
    if rank_deficit or digits > 8 or min(shape) < 10:
        assert info.route == "svd"
    elif digits < 3:
        assert info.route == "cholesky"


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=25)
@given(st.floats(0, 12), st.floats(-14, 3), st.integers(0, 999))
def test_any_damping(shape, digits, power, seed):
    rng = np.random.default_rng(seed)
    matrix = oracle.with_spectrum(rng, shape, np.logspace(0, -digits, min(shape)))
    residual = rng.normal(size=shape[0])
    step = og.natural_gradient(*create_linear_problem(matrix, residual), og.Damped(10**power))
    assert gap(step, oracle.step(matrix, residual, 10**power)) < 1e-8


def test_svd_of_a_network_is_computed_in_chunks(rng):
    params, x = init_layers((2, 200, 200, 1), rng), rng.normal(size=(120, 2)) / 2
    jacobian, residual = oracle.rows(compute_residual, params, x, np.sin(x[:, 0]))
    problem = og.squares(compute_residual, x, np.sin(x[:, 0]))
    step, info = og.natural_gradient(problem, params, return_info=True)
    assert 1e7 < np.linalg.cond(jacobian) < 1e11
    assert gap(step, oracle.step(jacobian, residual)) < 100 * np.linalg.cond(jacobian) * EPS
    assert (info.route, og.explain(problem, params).paths["params[1][0]"]) == ("svd", "factored")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_repeated_samples(rng, dtype):
    params, x = init_layers((1, 32, 1), rng), np.repeat(np.linspace(-3, 3, 8), 4)[:, None]
    rows = oracle.rows(compute_residual, params, x, np.sin(x[:, 0]))
    params, x = jax.tree.map(lambda leaf: leaf.astype(dtype), (params, x))
    for damping in (0, 1e-12):
        step = og.natural_gradient(
            og.squares(compute_residual, x, np.sin(x[:, 0])), params, og.Damped(damping)
        )
        assert flat(step).dtype == dtype
        assert gap(step, oracle.step(*rows, damping)) < (1e-8 if dtype is np.float64 else 1e-2)


def test_rtol_cuts_singular_values_of_j():
    problem, params = create_linear_problem(np.diag([1, 1e-3, 1e-6]), np.ones(3))
    step = og.natural_gradient(problem, params, og.MoorePenrose(1e-4))
    np.testing.assert_allclose(step, [1, 1e3, 0], rtol=1e-13)


def test_a_zero_jacobian_gives_a_zero_step():
    assert not np.any(og.natural_gradient(*create_linear_problem(np.zeros((60, 90)), np.ones(60))))


@pytest.mark.parametrize("shape", SHAPES)
def test_decay(rng, shape):
    matrix, target, params = (
        rng.normal(size=shape),
        rng.normal(size=shape[0]),
        rng.normal(size=shape[1]),
    )
    problem = og.squares(linear, matrix, target, reduction="sum") + 2 * og.decay(0.05)
    ridge = np.linalg.solve(matrix.T @ matrix + 0.1 * np.eye(shape[1]), target @ matrix)
    assert gap(params - og.natural_gradient(problem, params), ridge) < 1e-10


@pytest.mark.parametrize("kind", ["matrix", "diagonal"])
def test_minimum_norm(rng, kind):
    params, x, y = init_layers((2, 6, 6, 1), rng), rng.normal(size=(5, 2)), rng.normal(size=5)
    jacobian, residual = oracle.rows(compute_residual, params, x, y)
    metric_argument = jax.tree.map(lambda leaf: rng.uniform(0.1, 10, leaf.shape), params)
    metric = np.diag(flat(metric_argument))
    if kind == "matrix":
        metric_argument = metric = metric + np.cov(rng.normal(size=(len(metric), 9)))
    lifted = np.linalg.solve(metric, jacobian.T)
    step = og.natural_gradient(
        og.squares(compute_residual, x, y), params, og.MinimumNorm(metric_argument)
    )
    assert gap(step, lifted @ np.linalg.solve(jacobian @ lifted, residual)) < 1e-10


def test_custom_inverse(rng):
    class Ridge(og.Inverse):
        strength: float

        def solve(self, system):
            fisher = system.fisher()
            return jnp.linalg.solve(
                fisher + self.strength * jnp.eye(len(fisher)), system.gradient()
            )

    matrix, residual = rng.normal(size=(3, 5)), rng.normal(size=3)
    step, info = og.natural_gradient(
        *create_linear_problem(matrix, residual), Ridge(0.5), return_info=True
    )
    assert gap(step, oracle.step(matrix, residual, 0.5)) < 1e-13
    assert info.route == "custom"


def test_under_jit_and_vmap(rng):
    matrices = np.stack(
        [oracle.with_spectrum(rng, (60, 90), np.logspace(0, d, 60)) for d in (-1, -9)]
    )
    residual = rng.normal(size=60)
    steps = jax.jit(jax.vmap(lambda m: og.natural_gradient(*create_linear_problem(m, residual))))(
        matrices
    )
    for step, matrix in zip(steps, matrices, strict=True):
        assert gap(step, oracle.step(matrix, residual)) < 100 * np.linalg.cond(matrix) * EPS


@pytest.mark.parametrize("inverse", [og.MoorePenrose(), og.Damped(0.1)])
def test_the_derivative_of_a_singular_step(rng, inverse):
    x = np.repeat(rng.normal(size=(3, 4)), 2, 0)
    problem = og.squares(lambda p, x, y: jnp.sin(x @ p) - y, x, rng.normal(size=6))
    params, direction, weights = rng.normal(size=(3, 4)) / 3

    def project_step(p):
        return weights @ og.natural_gradient(problem, p, inverse)

    expected = (
        project_step(params + 1e-6 * direction) - project_step(params - 1e-6 * direction)
    ) / 2e-6
    assert jax.grad(project_step)(params) @ direction == pytest.approx(float(expected), rel=1e-6)


def test_module_preserves_untrained_leaves(rng):
    model = (eqx.nn.MLP(3, "scalar", 16, 2, jnp.tanh, key=jax.random.key(0)), jnp.array(7))
    x, y = rng.normal(size=(6, 3)), rng.normal(size=6)
    problem = og.squares(lambda m, x, y: m[0](x) - y, x, y)
    assert og.explain(problem, model).paths["params[0].layers[1].weight"] == "factored"
    trained, counter = og.fit(problem, model).params
    assert gap(jax.vmap(trained)(x), y) < 1e-12
    assert (counter, counter.dtype, trained.activation) == (7, model[1].dtype, jnp.tanh)


def test_complex_params(rng):
    matrix, target = (rng.normal(size=(*s, 2)) @ [1, 1j] for s in ((3, 5), (3,)))
    step = og.natural_gradient(og.squares(linear, matrix, target), np.zeros(5, complex))
    assert gap(-step, np.linalg.pinv(matrix) @ target) < 1e-13


def test_new_data_and_damping_compile_nothing(rng, compilations):
    def compute_step(damping):
        problem, params = create_linear_problem(rng.normal(size=(4, 7)), rng.normal(size=4))
        return og.natural_gradient(damping * problem, params, og.Damped(damping))

    compute_step(1.0)
    assert compilations
    compilations.clear()
    compute_step(0.01)
    assert not compilations


@pytest.mark.parametrize(
    ("inverse", "dtype"),
    [
        (og.Damped(0), np.float64),
        (og.Damped(np.zeros(())), np.float64),
        (og.Damped(1e-60), np.float32),
        (og.MinimumNorm(np.ones(2)), np.float64),
    ],
)
def test_undamped_step_warns_of_the_gradient_outside_a_singular_metric(inverse, dtype):
    metric = np.array([4, 0], dtype)
    problem = og.objective(lambda p: p, loss=jnp.sum, metric=lambda _: metric)
    with pytest.warns(RuntimeWarning, match="71% of the gradient lies where the metric vanishes"):
        step = og.natural_gradient(problem, np.ones(2, dtype), inverse)
    np.testing.assert_allclose(step, [0.25, 0])
