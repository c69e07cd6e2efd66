"""A QR factorization of JΩ in place of J, for a random Ω with few columns.

All generalised inverses move the outputs alike, and Ω(JΩ)⁺ is one if JΩ has the rank of J.
"""

from dataclasses import dataclass
from typing import NamedTuple, override

import numpy as np

from orbigrad.core.backend import AnyArray, get_namespace
from orbigrad.linalg.dense import compute_norm
from orbigrad.linalg.operator import DenseOperator, Sketch
from orbigrad.linalg.qr import QRSolver
from orbigrad.linalg.solver import AbstractLinearSolver, Factorization
from orbigrad.linalg.system import Iterate, LinearSystem


class SketchFactor(NamedTuple):
    sketch: Sketch
    inverse: AnyArray  # the QR solver's factor for JΩ


@dataclass(frozen=True)
class SketchedQRSolver(AbstractLinearSolver[SketchFactor]):
    """It cannot represent a `gradient_remainder`, which may lie outside the range of Ω."""

    name = "sketch"
    description = "QR of a random sketch"

    column_count: int
    inner: QRSolver

    @override
    def factorize(self, system: LinearSystem) -> Factorization[SketchFactor]:
        xp, (_, parameter_count) = get_namespace(system.residual), system.operator.shape
        # A function of the system, so that each step has a new Ω and a run is reproducible.
        entropy = xp.log(system.relative_damping) + xp.log(compute_norm(system.residual))
        seed = xp.asarray(entropy, np.float32).view(np.uint32)
        sketch = system.operator.compute_sketch(self.column_count, seed)
        inner = self.inner.factorize(system._replace(operator=DenseOperator(sketch.image)))
        if system.operator.is_wide:
            diagonal = xp.einsum("ij,ij->i", sketch.image, sketch.image)
        else:  # Ω mixes the columns, so only the mean of their squared norms is known
            diagonal = xp.full(parameter_count, inner.diagonal.sum() / parameter_count)
        return Factorization(SketchFactor(sketch, inner.factor), diagonal, inner.shift)

    @override
    def apply_inverse(self, factor: SketchFactor, vector: AnyArray) -> AnyArray:
        """M is that of JΩ here."""
        return self.inner.apply_inverse(factor.inverse, vector)

    @override
    def is_accurate(self, factorization: Factorization[SketchFactor]) -> AnyArray:
        return self.inner.is_accurate(_get_inner(factorization))

    @override
    def estimate_bytes(self, shape: tuple[int, int], itemsize: int) -> int:
        sketch_shape = shape[0], self.column_count
        return shape[0] * self.column_count * itemsize + self.inner.estimate_bytes(
            sketch_shape, itemsize
        )

    @override
    def get_dimension(self, shape: tuple[int, int]) -> int:
        return min(shape[0], self.column_count)

    @override
    def increase_shift(
        self, factorization: Factorization[SketchFactor], increment: AnyArray
    ) -> Factorization[SketchFactor]:
        inverse, diagonal, shift = self.inner.increase_shift(_get_inner(factorization), increment)
        return Factorization(factorization.factor._replace(inverse=inverse), diagonal, shift)

    @override
    def refine(
        self, factor: SketchFactor, system: LinearSystem, iterate: Iterate, defect: AnyArray
    ) -> Iterate:
        subspace, image = factor.sketch
        correction, dual = system._replace(operator=DenseOperator(image)).compute_correction(
            lambda vector: self.apply_inverse(factor, vector),
            defect,
            iterate.coefficients,
            iterate.dual,
        )
        solution = iterate.solution + subspace.matvec(correction)
        return Iterate(solution, dual, iterate.coefficients + correction)


def _get_inner(factorization: Factorization[SketchFactor]) -> Factorization[AnyArray]:
    return Factorization(factorization.factor.inverse, factorization.diagonal, factorization.shift)
