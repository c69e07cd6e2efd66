"""The interface of a linear solver."""

import abc
import functools
from typing import ClassVar, NamedTuple

from jax import Array

from orbigrad.core.backend import AnyArray, get_namespace
from orbigrad.linalg.system import Iterate, LinearSystem

# The name of each solver class. A traced program reports its route as an index into this list.
ROUTE_NAMES = ["custom"]
CUSTOM_ROUTE = 0


class Factorization[Factor](NamedTuple):
    """A solver's representation of (M + λI)⁻¹. It is a pytree of floating-point arrays."""

    factor: Factor
    diagonal: AnyArray  # of M, exact or estimated
    shift: AnyArray  # λ


class AbstractLinearSolver[Factor](abc.ABC):
    """Factorizes M + λI once and applies its inverse many times. M is the smaller of JJᵀ and JᵀJ.

    A subclass is a frozen dataclass of static settings. It implements the four abstract methods
    with `linalg.dense` and `core.backend`, so that it runs both traced and on the host.
    """

    name: ClassVar[str]  # reported in `history.route` and `SolveInfo.route`
    description: ClassVar[str]  # reported by `explain`
    # Whether it calls `compute_gram` or `compute_root`, whose workspace counts against the budget.
    uses_gram: ClassVar[bool] = False
    uses_root: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.name not in ROUTE_NAMES:
            ROUTE_NAMES.append(cls.name)

    @abc.abstractmethod
    def factorize(self, system: LinearSystem) -> Factorization[Factor]: ...

    @abc.abstractmethod
    def apply_inverse(self, factor: Factor, vector: AnyArray) -> AnyArray:
        """Return (M + λI)⁻¹·vector."""

    @abc.abstractmethod
    def is_accurate(self, factorization: Factorization[Factor]) -> AnyArray:
        """Whether refinement with it converges. If not, the next solver of the chain is used."""

    @abc.abstractmethod
    def estimate_bytes(self, shape: tuple[int, int], itemsize: int) -> int:
        """Return its peak memory for a J of this shape, without J and its workspace."""

    def is_applicable(self, system: LinearSystem) -> AnyArray:
        """Return False where `is_accurate` is known to fail, to skip the factorization."""
        return True

    def get_dimension(self, shape: tuple[int, int]) -> int:
        """Return the length of the vectors that `apply_inverse` takes."""
        return min(shape)

    def increase_shift(
        self, factorization: Factorization[Factor], increment: AnyArray
    ) -> Factorization[Factor]:
        """Return the factorization for λ + increment if that is cheap, and else the argument."""
        return factorization

    def refine(
        self, factor: Factor, system: LinearSystem, iterate: Iterate, defect: AnyArray
    ) -> Iterate:
        """Run one refinement pass on an `iterate` that leaves `defect` of the residual."""
        apply_inverse = functools.partial(self.apply_inverse, factor)
        correction, dual = system.compute_correction(
            apply_inverse, defect, iterate.solution, iterate.dual
        )
        return Iterate(iterate.solution + correction, dual, iterate.coefficients)

    def solve(self, system: LinearSystem, eps: float) -> tuple[Array, Array]:
        """Return the solution to the precision `eps` of J, and whether it has that precision."""
        factorization = self.factorize(system)
        apply_inverse = functools.partial(self.apply_inverse, factorization.factor)
        iterate, _ = system.solve_to_tolerance(apply_inverse, 4 * eps)
        return iterate.solution, self.is_accurate(factorization)


def has_finite_corner(matrix: AnyArray) -> AnyArray:
    """Whether a triangular factorization succeeded: NaN propagates to its last diagonal entry."""
    return get_namespace(matrix).isfinite(matrix[-1, -1])
