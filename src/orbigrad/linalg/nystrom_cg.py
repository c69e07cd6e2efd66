"""Preconditioned conjugate gradients, where M does not fit in the memory budget. It runs traced.

A sketch gives the largest eigenvalues of M, and the preconditioner scales them down to the smallest
of those: Frangella, Tropp and Udell, "Randomized Nyström preconditioning" (2023).
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple, override

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.sparse.linalg import cg  # Lineax's gives NaN in float32 from about 42,000 unknowns

from orbigrad.core.budget import MEMORY, get_budget
from orbigrad.linalg import dense
from orbigrad.linalg.dense import compute_norm
from orbigrad.linalg.solver import AbstractLinearSolver, Factorization
from orbigrad.linalg.system import LinearSystem

_SKETCH_COPY_COUNT = 4  # measured: the sketch, U and LAPACK's workspace


class NystromFactor(NamedTuple):
    system: LinearSystem
    basis: Array  # orthonormal columns
    scales: Array  # of the preconditioner along them, minus 1
    operator_norm: Array  # an estimate of ‖J‖
    atol: Array  # the round-off level of a defect, below which it may have no solution


@dataclass(frozen=True)
class NystromCGSolver(AbstractLinearSolver[NystromFactor]):
    """It needs an absolute damping. The limits are tuned on benchmarks/scale.py."""

    name = "iterative"
    description = "conjugate gradients"

    max_iterations: int = 500  # in one refinement pass
    max_wide_rank: int = 1024
    max_tall_rank: int = 256  # a tall J costs one more product for each column of the sketch

    def get_sketch_size(self, shape: tuple[int, int], itemsize: int) -> int:
        available_bytes = int(MEMORY.nystrom_sketch_fraction * get_budget())
        affordable = available_bytes // (_SKETCH_COPY_COUNT * shape[0] * itemsize)
        max_rank = self.max_wide_rank if shape[0] <= shape[1] else self.max_tall_rank
        return max(1, min(affordable, min(shape) // 2, max_rank))

    @override
    def factorize(self, system: LinearSystem) -> Factorization[NystromFactor]:
        operator, damping = system.operator, system.damping
        size = self.get_sketch_size(operator.shape, system.residual.dtype.itemsize)
        basis, values, _ = dense.compute_svd(operator.compute_sketch(size, jnp.array(0)).image)
        if not operator.is_wide:
            basis, values, _ = dense.compute_svd(lax.map(operator.rmatvec, basis.T).T)
        # Scaling further down would amplify the round-off error in the kernel of J.
        is_kept = values > max(operator.shape) * system.eps * values[0]
        level = jnp.min(jnp.where(is_kept, values, values[0])) ** 2 + damping
        scales = jnp.where(is_kept, level / (values**2 + damping) - 1, 0)
        factor = NystromFactor(system, basis, scales, values[0], jnp.zeros_like(damping))
        return Factorization(factor, basis**2 @ values**2, damping)

    @override
    def apply_inverse(self, factor: NystromFactor, vector: Array) -> Array:
        """To a few digits, if `max_iterations` suffices. Refinement shows whether it did."""
        system, basis = factor.system, factor.basis
        inner, outer = system.operator.matvec, system.operator.rmatvec
        if system.operator.is_wide:
            inner, outer = outer, inner
        return cg(
            lambda v: outer(inner(v)) + system.damping * v,
            vector,
            tol=system.eps**0.4,
            atol=factor.atol,  # pyright: ignore[reportArgumentType]
            maxiter=self.max_iterations,
            M=lambda v: v + basis @ (factor.scales * (v @ basis)),
        )[0]

    @override
    def is_accurate(self, factorization: Factorization[NystromFactor]) -> Array:
        return jnp.isfinite(factorization.diagonal).all()

    @override
    def estimate_bytes(self, shape: tuple[int, int], itemsize: int) -> int:
        return _SKETCH_COPY_COUNT * shape[0] * self.get_sketch_size(shape, itemsize) * itemsize

    @override
    def solve(self, system: LinearSystem, eps: float) -> tuple[Array, Array]:
        """The flag says whether both the last correction and the defect are small."""
        operator, factor = system.operator, self.factorize(system).factor
        roundoff = eps**0.9 * compute_norm(system.residual)
        factor = factor._replace(atol=roundoff * (1 if operator.is_wide else factor.operator_norm))
        rtol = eps**0.35
        iterate, change = system.solve_to_tolerance(
            functools.partial(self.apply_inverse, factor), rtol
        )
        solution, gradient = iterate.solution, system.compute_gradient()
        defect = gradient - operator.rmatvec(operator.matvec(solution)) - system.damping * solution
        max_defect = eps**0.5 * compute_norm(gradient) + roundoff * factor.operator_norm
        has_settled = change <= rtol * compute_norm(solution)
        return solution, has_settled & (compute_norm(defect) <= max_defect)
