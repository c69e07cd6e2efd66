"""QR factorizations of J stacked on √λ·I. They are accurate down to λ = eps²·trace(M).

In a trace, the factor is X = R⁻ᵀ, with XᵀX = (M + λI)⁻¹, so that a solve is two matrix products.
"""

from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np

from orbigrad.core.backend import AnyArray, get_backend, get_namespace
from orbigrad.linalg import dense
from orbigrad.linalg.solver import AbstractLinearSolver, Factorization, has_finite_corner
from orbigrad.linalg.system import LinearSystem

_MATRIX_COUNT = 6  # measured by benchmarks/scale.py, with the Cholesky factor that it replaces
# Cholesky succeeds from about eps/4 times the trace (`CholeskySolver.is_accurate`).
_SHIFT_SAFETY_FACTOR = 4


@dataclass(frozen=True)
class QRSolver(AbstractLinearSolver[AnyArray]):
    """Householder QR."""

    name = "qr"
    description = "Householder QR"
    uses_root = True

    @override
    def factorize(self, system: LinearSystem) -> Factorization[AnyArray]:
        root = system.operator.compute_root()
        xp = get_namespace(root)
        diagonal = xp.sum(root**2, 0)
        shift = system.compute_shift(diagonal.sum())
        upper = dense.update_qr(root, xp.sqrt(shift) * xp.eye(len(diagonal), dtype=root.dtype))
        return Factorization(dense.invert_triangular(upper.T), diagonal, shift)

    @override
    def apply_inverse(self, factor: AnyArray, vector: AnyArray) -> AnyArray:
        return dense.rmatvec(factor, dense.matvec(factor, vector))

    @override
    def is_accurate(self, factorization: Factorization[AnyArray]) -> AnyArray:
        return has_finite_corner(factorization.factor)

    @override
    def estimate_bytes(self, shape: tuple[int, int], itemsize: int) -> int:
        return _MATRIX_COUNT * min(shape) ** 2 * itemsize

    @override
    def increase_shift(
        self, factorization: Factorization[AnyArray], increment: AnyArray
    ) -> Factorization[AnyArray]:
        """X⁻¹X⁻ᵀ + μI = X⁻¹(I + μXXᵀ)X⁻ᵀ, and the middle factor suits Cholesky if μ/λ ≪ 1/eps."""
        inverse, diagonal, shift = factorization
        lower = dense.compute_cholesky(dense.add_gram(None, increment**0.5 * inverse), 1)
        return Factorization(dense.left_divide(lower, inverse), diagonal, shift + increment)


@dataclass(frozen=True)
class TriangularQRSolver(QRSolver):
    """Householder QR on the host. Its factor is Rᵀ, since BLAS solves triangles as fast as it
    multiplies. LAPACK's `tpqrt` skips the zeros of √λ·I, and is mostly matrix products.
    """

    description = "triangular Householder QR"

    @override
    def factorize(self, system: LinearSystem) -> Factorization[AnyArray]:
        root = system.operator.compute_root()
        diagonal = np.einsum("ij,ij->j", root, root)
        shift = system.compute_shift(diagonal.sum())
        upper = dense.update_triangle(_create_diagonal(shift, diagonal), root)
        return Factorization(upper.T, diagonal, shift)

    @override
    def apply_inverse(self, factor: AnyArray, vector: AnyArray) -> AnyArray:
        return dense.solve_triangular(factor, dense.solve_triangular(factor, vector), True)

    @override
    def increase_shift(
        self, factorization: Factorization[AnyArray], increment: AnyArray
    ) -> Factorization[AnyArray]:
        lower, diagonal, shift = factorization
        # Within a sketch, `diagonal` is that of the full J, and has another length.
        upper = dense.update_triangle(_create_diagonal(increment, lower[0]), lower.T, True)
        return Factorization(upper.T, diagonal, shift + increment)


def _create_diagonal(shift: AnyArray, like: np.ndarray) -> np.ndarray:
    """Return √shift·I in column-major order."""
    return np.diag(np.full_like(like, np.sqrt(shift))).T


class _Pass(NamedTuple):
    inverse: AnyArray
    shift: AnyArray


@dataclass(frozen=True)
class CholeskyQRSolver(QRSolver):
    """Shifted CholeskyQR, which consists almost entirely of matrix products.

    After Fukaya, Kannan, Nakatsukasa, Yamamoto and Yanagisawa (2020). The first pass factorizes
    M + sI for the smallest s that Cholesky allows. Each further pass preconditions J by the factor
    so far, and can then lower s by a factor of about eps. Two passes reach λ ≈ 1e-28·trace(M).
    """

    description = "shifted CholeskyQR"
    uses_gram = True

    @override
    def factorize(self, system: LinearSystem) -> Factorization[AnyArray]:
        gram = system.operator.compute_gram()
        backend, diagonal = get_backend(gram), gram.diagonal().copy()
        xp, margin = backend.xp, _SHIFT_SAFETY_FACTOR * system.eps
        target = system.compute_shift(diagonal.sum())
        shift = xp.maximum(target, margin * diagonal.sum())
        initial = _Pass(dense.invert_triangular(dense.compute_cholesky(gram, shift)), shift)
        del gram

        def cond_fn(state: _Pass) -> AnyArray:
            return (state.shift > target) & has_finite_corner(state.inverse)

        def body_fn(state: _Pass) -> _Pass:
            gram = system.operator.compute_gram(state.inverse)
            ratio = xp.minimum(margin * xp.maximum(gram.trace(), 1), 0.5)
            shift = xp.maximum(target, ratio * state.shift)
            gram = dense.add_gram(gram, xp.sqrt(shift) * state.inverse)
            return _Pass(dense.left_divide(dense.compute_cholesky(gram, 0), state.inverse), shift)

        return Factorization(
            backend.while_loop(cond_fn, body_fn, initial).inverse, diagonal, target
        )
