"""The SVD of J, from its R factor: the only solver that can apply a cut-off. It runs traced."""

import functools
from dataclasses import dataclass
from typing import NamedTuple, override

import jax.numpy as jnp
from jax import Array
from jax.lax.linalg import SvdAlgorithm

from orbigrad.linalg import dense
from orbigrad.linalg.operator import LinearOperator
from orbigrad.linalg.solver import AbstractLinearSolver, Factorization
from orbigrad.linalg.system import LinearSystem

_MATRIX_COUNT = 5.5  # measured by benchmarks/scale.py: R, U, V and LAPACK's workspace
_QR_ITERATION_MATRIX_COUNT = 3.2  # slower than divide and conquer, but without its workspace


def get_default_rtol(shape: tuple[int, int], eps: float) -> float:
    """NumPy's cut-off for `matrix_rank`."""
    return max(shape) * eps


def get_cutoff(system: LinearSystem, rtol: Array | None, eps: float) -> Array:
    """With damping, only singular values that are themselves round-off error are dropped."""
    undamped = get_default_rtol(system.operator.shape, eps) if rtol is None else rtol
    return jnp.where(system.damping > 0, 4 * eps, undamped)


def compute_singular_system(
    operator: LinearOperator, algorithm: SvdAlgorithm | None = None
) -> tuple[Array, Array]:
    """Return the singular values of J, and as rows its singular vectors on the short side."""
    root = operator.compute_root()
    if root.shape[0] > root.shape[1]:
        root = jnp.linalg.qr(root, mode="r")
    _, values, vectors = dense.compute_svd(root, algorithm)
    return values, vectors


class SpectralFactor(NamedTuple):
    vectors: Array  # one singular vector in each row
    scales: Array  # 1/√(σ² + λ), or 0 below the cut-off

    def apply_inverse(self, vector: Array) -> Array:
        return (self.scales * (self.scales * (self.vectors @ vector))) @ self.vectors

    def project_truncated(self, vector: Array) -> Array:
        """Return the component of `vector` along the directions below the cut-off."""
        return jnp.where(self.scales == 0, self.vectors @ vector, 0) @ self.vectors


@dataclass(frozen=True)
class SVDSolver(AbstractLinearSolver[SpectralFactor]):
    name = "svd"
    description = "QR by blocks and an SVD"
    uses_root = True

    eps: float  # of the least precise arithmetic behind J
    rtol: Array | None = None  # the relative cut-off of an undamped system
    algorithm: SvdAlgorithm | None = None

    @override
    def factorize(self, system: LinearSystem) -> Factorization[SpectralFactor]:
        values, vectors = compute_singular_system(system.operator, self.algorithm)
        diagonal = values**2 @ vectors**2
        shift = system.compute_shift(diagonal.sum())
        is_kept = values > get_cutoff(system.with_shift(shift), self.rtol, self.eps) * values[0]
        scales = is_kept / jnp.where(is_kept, jnp.hypot(values, jnp.sqrt(shift)), 1)
        return Factorization(SpectralFactor(vectors, scales), diagonal, shift)

    @override
    def apply_inverse(self, factor: SpectralFactor, vector: Array) -> Array:
        return factor.apply_inverse(vector)

    @override
    def is_accurate(self, factorization: Factorization[SpectralFactor]) -> Array:
        return jnp.array(True)

    @override
    def estimate_bytes(self, shape: tuple[int, int], itemsize: int) -> int:
        count = _QR_ITERATION_MATRIX_COUNT if self.algorithm == SvdAlgorithm.QR else _MATRIX_COUNT
        return int(count * min(shape) ** 2 * itemsize)

    @override
    def solve(self, system: LinearSystem, eps: float) -> tuple[Array, Array]:
        factor = self.factorize(system).factor
        iterate, _ = system.solve_to_tolerance(
            functools.partial(self.apply_inverse, factor), 4 * eps, factor.project_truncated
        )
        return iterate.solution, jnp.array(True)
