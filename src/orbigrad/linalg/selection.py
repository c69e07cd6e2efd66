"""The one place that chooses solvers, from shapes and the memory budget."""

from dataclasses import dataclass

import numpy as np
from jax import Array
from jax.lax.linalg import SvdAlgorithm

from orbigrad.core.budget import MEMORY, get_budget, is_cpu_backend, require_memory
from orbigrad.linalg.chain import Solver, SolverChain
from orbigrad.linalg.cholesky import CholeskySolver
from orbigrad.linalg.nystrom_cg import NystromCGSolver
from orbigrad.linalg.qr import CholeskyQRSolver, QRSolver, TriangularQRSolver
from orbigrad.linalg.sketched_qr import SketchedQRSolver
from orbigrad.linalg.svd import SVDSolver


@dataclass(frozen=True)
class SelectionConfig:
    # Tuned on benchmarks/small.py: up to so many multiplications, a QR costs no more than the
    # accuracy check of a Cholesky solve.
    min_cholesky_flops: int = 50_000
    # Tuned on benchmarks/step.py: up to this dimension, compiling the SVD costs little.
    max_eager_fallback_dimension: int = 512
    max_triangular_aspect_ratio: int = 5  # tuned on benchmarks/solvers.py
    # Tuned on benchmarks/digits.py: a sketch pays from so many rows, and from P > 3N.
    min_sketch_rows: int = 256
    min_sketch_aspect_ratio: int = 3
    sketch_oversampling: float = 1.25
    max_random_rows_per_row: int = 8  # beyond, drawing Ω costs more than the sketch saves


CONFIG = SelectionConfig()


@dataclass(frozen=True)
class SolveRequest:
    """One solve to full precision, whose damping may be zero."""

    eps: float  # of the least precise arithmetic behind J
    rtol: Array | None = None  # an explicit cut-off
    cholesky_only: bool = False  # the caller repeats an inaccurate solve without this flag
    factorization_count: int = 1  # that share the budget; each order of differentiation adds one


@dataclass(frozen=True)
class FactorizationRequest:
    """One factorization with positive damping, for many solves."""

    is_host: bool = False
    is_dense: bool = False  # whether J is stored as a matrix
    cholesky_only: bool = False  # the caller keeps the damping above the round-off of M
    random_row_count: int | None = None  # `LinearOperator`'s; None if a sketch is not allowed
    sketch_size: int | None = None  # columns that are known to exceed the rank of J


def select_solver(
    shape: tuple[int, int], dtype: np.dtype, request: SolveRequest | FactorizationRequest
) -> SolverChain:
    """Return the solvers for a J of this shape, in the order in which they are tried."""
    suits_cholesky = min(shape) ** 2 * max(shape) > CONFIG.min_cholesky_flops
    if isinstance(request, FactorizationRequest):
        if not suits_cholesky:
            return SolverChain((QRSolver(),))
        fallbacks = () if request.cholesky_only else _select_qr_solvers(shape, request)
        return SolverChain((CholeskySolver(), *fallbacks))

    def fits_budget(solver: Solver, count: int = 1) -> bool:
        return (
            count * solver.estimate_bytes(shape, dtype.itemsize)
            <= MEMORY.solver_fraction * get_budget()
        )

    cholesky, fallback = CholeskySolver(request.rtol), SVDSolver(request.eps, request.rtol)
    if request.rtol is None and not fits_budget(fallback):
        fallback = NystromCGSolver()
    elif not fits_budget(fallback, request.factorization_count):
        fallback = SVDSolver(request.eps, request.rtol, SvdAlgorithm.QR)
        byte_count = request.factorization_count * fallback.estimate_bytes(shape, dtype.itemsize)
        require_memory(
            byte_count / MEMORY.max_solver_fraction,
            f"The SVD of the {shape[0]:,}×{shape[1]:,} Jacobian",
            "Use fewer samples or params, omit rtol to allow conjugate gradients",
        )
    if not (suits_cholesky and fits_budget(cholesky)):
        return SolverChain((fallback,))
    if request.cholesky_only and min(shape) > CONFIG.max_eager_fallback_dimension:
        return SolverChain((cholesky,))
    return SolverChain((cholesky, fallback))


def _select_qr_solvers(shape: tuple[int, int], request: FactorizationRequest) -> list[Solver]:
    """A trace compiles every solver, so it gets one. Small ones on a CPU compile Householder."""
    size = _get_sketch_size(shape, request)
    if request.is_host and (request.is_dense or size is not None):
        width, length = sorted((shape[0], size or shape[1]))
        is_compact = length <= CONFIG.max_triangular_aspect_ratio * width
        solvers = [TriangularQRSolver() if is_compact else QRSolver()]
    elif request.is_host:
        solvers = [CholeskyQRSolver(), QRSolver()]
    else:
        solvers = [QRSolver() if is_cpu_backend() else CholeskyQRSolver()]
    return [solver if size is None else SketchedQRSolver(size, solver) for solver in solvers]


def _get_sketch_size(shape: tuple[int, int], request: FactorizationRequest) -> int | None:
    row_count, column_count = shape
    if request.random_row_count is None or row_count < CONFIG.min_sketch_rows:
        return None
    if request.random_row_count > CONFIG.max_random_rows_per_row * row_count:
        return None
    if request.sketch_size is not None:
        return request.sketch_size
    # With more columns than J has rows, a sketch suits any rank.
    is_very_wide = column_count > CONFIG.min_sketch_aspect_ratio * row_count
    return int(CONFIG.sketch_oversampling * row_count) if is_very_wide else None
