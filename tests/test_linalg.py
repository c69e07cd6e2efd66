"""Each solver against NumPy's SVD, traced and on the host."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import scipy.linalg
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import gap

import orbigrad as og
from orbigrad.core.backend import get_namespace
from orbigrad.linalg import dense
from orbigrad.linalg.chain import SolverChain
from orbigrad.linalg.cholesky import CholeskySolver
from orbigrad.linalg.operator import DenseOperator
from orbigrad.linalg.qr import CholeskyQRSolver, QRSolver, TriangularQRSolver
from orbigrad.linalg.sketched_qr import SketchedQRSolver
from orbigrad.linalg.solver import AbstractLinearSolver, Factorization
from orbigrad.linalg.system import LinearSystem
from orbigrad.training import levenberg_marquardt


def create_system(matrix, residual, relative_damping):
    scalars = np.array([0, relative_damping, 0], matrix.dtype)
    return LinearSystem(DenseOperator(matrix), residual, None, *scalars)


def solve(chain, system, pass_count=3):
    factorization, iterate = chain.factorize(system), chain.create_iterate(system)
    for _ in range(pass_count):
        defect = system.residual - system.operator.matvec(iterate.solution)
        iterate = chain.refine(factorization, system, iterate, defect)
    return iterate.solution, factorization


def get_preconditioned_spectrum(inverse, matrix, shift):
    """The singular values of X·(M + λI)^½, which are all 1 for an exact factor X."""
    _, values, vectors = np.linalg.svd(matrix if len(matrix) > matrix.shape[1] else matrix.T, False)
    return np.linalg.svd(np.asarray(inverse) @ vectors.T * np.sqrt(values**2 + shift))[1]


@pytest.mark.parametrize("is_traced", [False, True], ids=["host", "traced"])
@pytest.mark.parametrize("shape", [(40, 70), (70, 40)])
@pytest.mark.parametrize(
    ("solver", "damping"),
    [(CholeskySolver(), 1e-8), (QRSolver(), 1e-18), (CholeskyQRSolver(), 1e-18)],
    ids=["cholesky", "householder", "cholesky qr"],
)
def test_solution_equals_the_svds(rng, solver, damping, shape, is_traced):
    matrix = oracle.with_spectrum(rng, shape, np.logspace(0, -12, 40))
    residual, chain = matrix @ rng.normal(size=shape[1]), SolverChain((solver,))
    run = jax.jit(solve, static_argnums=0) if is_traced else solve
    solution, factorization = run(chain, create_system(matrix, residual, damping))
    assert factorization.shift == pytest.approx(damping * np.sum(matrix**2))
    assert gap(solution, oracle.step(matrix, residual, float(factorization.shift))) < 1e-6


@settings(max_examples=40)
@given(st.integers(2, 90), st.integers(2, 90), st.integers(0, 20), st.floats(1, 1.8), st.booleans())
def test_cholesky_qr_is_as_accurate_as_householder(rows, columns, decades, exponent, is_single):
    dtype = np.float32 if is_single else np.float64
    rng, damping = np.random.default_rng(rows), float(np.finfo(dtype).eps) ** exponent
    values = np.logspace(0, -decades, min(rows, columns))
    matrix = oracle.with_spectrum(rng, (rows, columns), values).astype(dtype)
    system, errors = create_system(matrix, np.zeros(rows, dtype), damping), []
    for solver in (CholeskyQRSolver(), QRSolver()):
        inverse, _, shift = solver.factorize(system)
        assert inverse.dtype == dtype
        spectrum = get_preconditioned_spectrum(inverse, matrix.astype(float), float(shift))
        errors.append(np.abs(spectrum - 1).max())
    # The error of Householder's factor is up to about eps/√λ.
    eps = np.finfo(dtype).eps
    assert errors[0] <= max(10 * errors[1], 30 * eps / damping**0.5)


@settings(max_examples=30)
@given(st.integers(1, 150), st.integers(1, 150), st.booleans(), st.sampled_from("CF"))
def test_triangular_qr_and_its_increased_shift(rows, columns, is_single, order):
    rng, dtype = np.random.default_rng(rows), np.float32 if is_single else np.float64
    solver, eps = TriangularQRSolver(), float(np.finfo(dtype).eps)
    values = np.logspace(0, -16, min(rows, columns))
    matrix = np.array(oracle.with_spectrum(rng, (rows, columns), values), dtype, order=order)
    original = solver.factorize(
        create_system(copy := matrix.copy(order), np.zeros(rows, dtype), eps**1.2)
    )
    for lower, _, shift in (original, solver.increase_shift(original, 100 * original.shift)):
        assert lower.dtype == dtype
        inverse = scipy.linalg.solve_triangular(lower.astype(float), np.eye(len(lower)), lower=True)
        spectrum = get_preconditioned_spectrum(inverse, matrix.astype(float), float(shift))
        np.testing.assert_allclose(spectrum, 1, atol=30 * eps**0.4)
    np.testing.assert_array_equal(copy, matrix)


def test_increased_shift_equals_a_new_factorization(rng):
    matrix, solver = oracle.with_spectrum(rng, (40, 30), np.logspace(0, -14, 30)), QRSolver()
    original = solver.factorize(create_system(matrix, np.zeros(40), 1e-22))
    inverse, _, shift = solver.increase_shift(original, 1e4 * original.shift)
    assert shift == pytest.approx(10001 * original.shift)
    np.testing.assert_allclose(get_preconditioned_spectrum(inverse, matrix, shift), 1, atol=1e-4)


@pytest.mark.parametrize("shape", [(30, 200), (200, 90)])
def test_sketch_moves_the_outputs_like_the_full_solution(rng, shape):
    matrix = oracle.with_spectrum(rng, shape, np.logspace(0, -6, 20))
    residual = matrix @ rng.normal(size=shape[1])
    chain = SolverChain((CholeskySolver(), SketchedQRSolver(40, CholeskyQRSolver())))
    solution, factorization = solve(chain, create_system(matrix, residual, 1e-18))
    assert factorization.solver_index == 1
    assert gap(matrix @ solution, residual) < 1e-10


@pytest.mark.parametrize("shape", [(30, 200), (60, 200), (200, 90)])
@pytest.mark.parametrize("inner", [QRSolver(), CholeskyQRSolver(), TriangularQRSolver()])
def test_sketch_increases_its_shift(rng, shape, inner):
    matrix, solver = rng.normal(size=shape), SketchedQRSolver(40, inner)
    original = solver.factorize(create_system(matrix, np.ones(shape[0]), 1e-6))
    factor, _, shift = solver.increase_shift(original, 1e4 * original.shift)
    image, vector = factor.sketch.image, rng.normal(size=min(shape[0], 40))
    gram = image @ image.T if shape[0] <= 40 else image.T @ image
    expected = np.linalg.solve(gram + shift * np.eye(len(gram)), vector)
    assert gap(solver.apply_inverse(factor, vector), expected) < 1e-10


@pytest.mark.parametrize("is_traced", [False, True], ids=["host", "traced"])
def test_chain_falls_back_from_an_indefinite_gram_matrix(rng, monkeypatch, is_traced):
    exact = DenseOperator.compute_gram
    monkeypatch.setattr(DenseOperator, "compute_gram", lambda self: exact(self) - 1e-3 * np.eye(20))
    matrix = oracle.with_spectrum(rng, (20, 30), np.logspace(0, -5, 20))
    residual, chain = rng.normal(size=20), SolverChain((CholeskySolver(), QRSolver()))
    run = jax.jit(solve, static_argnums=0) if is_traced else solve
    solution, factorization = run(chain, create_system(matrix, residual, 1e-9))
    assert factorization.solver_index == 1
    assert gap(solution, oracle.step(matrix, residual, float(factorization.shift))) < 1e-9


@pytest.mark.parametrize("order", "CF")
def test_host_kernels_accept_both_memory_orders(rng, order):
    left, right = (np.array(rng.normal(size=shape), order=order) for shape in [(4, 6), (6, 3)])
    lower = np.tril(rng.normal(size=(4, 4))) + 3 * np.eye(4)
    assert gap(dense.matmul(left, right), left @ right) < 1e-14
    assert gap(dense.rmatvec(left, lower[3]), lower[3] @ left) < 1e-14
    assert gap(dense.multiply_triangular(lower, left), lower @ left) < 1e-14
    assert gap(dense.left_divide(lower, left), np.linalg.solve(lower, left)) < 1e-14
    assert gap(np.tril(dense.add_gram(lower.copy(), left)), np.tril(lower + left @ left.T)) < 1e-14


class EigenSolver(AbstractLinearSolver):
    """The example of docs/architecture.md."""

    name, description, uses_gram = "eigh", "an eigendecomposition", True

    def factorize(self, system):
        gram = system.operator.compute_gram()
        xp = get_namespace(gram)
        values, vectors = xp.linalg.eigh(xp.tril(gram) + xp.tril(gram, -1).T)
        shift = system.compute_shift(gram.trace())
        return Factorization((xp.maximum(values, 0) + shift, vectors), gram.diagonal(), shift)

    def apply_inverse(self, factor, vector):
        values, vectors = factor
        return vectors @ (vector @ vectors / values)

    def is_accurate(self, factorization):
        return factorization.shift > 1e-15 * factorization.diagonal.sum()

    def estimate_bytes(self, shape, itemsize):
        return 4 * min(shape) ** 2 * itemsize


def test_a_new_solver_is_one_class(monkeypatch):
    chain = SolverChain((EigenSolver(), QRSolver()))
    monkeypatch.setattr(levenberg_marquardt, "select_solver", lambda *_: chain)
    t = np.linspace(0, 1, 13)
    problem = og.squares(lambda p, t: p[0] * jnp.cosh(p[1] * t) - 3 * jnp.cosh(0.7 * t), t)
    result = og.fit(problem, np.array([1.0, 0.5]))
    assert result.history.route[0] == "eigh"
    assert gap(result.params, [3, 0.7]) < 1e-12
