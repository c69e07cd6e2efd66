"""The interface of a generalised inverse, and the system that it solves."""

import abc
import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from orbigrad.core.params import Parameters
from orbigrad.core.staging import box_with_fingerprint
from orbigrad.core.trees import Boxed, pytree_dataclass
from orbigrad.jacobian.linearization import Linearization
from orbigrad.jacobian.plan import Plan
from orbigrad.linalg.selection import SolveRequest
from orbigrad.linalg.solver import CUSTOM_ROUTE
from orbigrad.linalg.system import LinearSystem


@pytree_dataclass
class System:
    """The equations G·y = ∇L that an `Inverse` solves, on flat vectors of the trained entries."""

    linearization: Linearization
    point: Parameters
    cholesky_only: bool = jax.tree.static(default=False)  # see `SolveRequest`

    def gradient(self) -> Array:
        """Return ∇L."""
        return self.linearization.compute_gradient()

    def fisher(self) -> Array:
        """Return G as a P×P matrix."""
        fisher, decay = self.linearization.jacobian.compute_fisher(), self.linearization.decay
        return fisher if decay is None else fisher + jnp.diag(jnp.full(len(fisher), decay))

    def fisher_times(self, vector: Array) -> Array:
        """Return G·vector, without forming G."""
        jacobian, decay = self.linearization.jacobian, self.linearization.decay
        product = jacobian.rmatvec(jacobian.matvec(vector))
        return product if decay is None else product + decay * vector

    def solve(self, inverse: Inverse) -> Array:
        """Return the step of another inverse. It is NaN if that has not converged."""
        solution = inverse.compute_solution(dataclasses.replace(self, cholesky_only=False))
        return jnp.where(solution.converged, solution.step, jnp.nan)

    def to_linear_system(self, damping: ArrayLike = 0.0) -> LinearSystem:
        linearization = self.linearization
        shift = jnp.asarray(damping, linearization.residual.dtype)
        if linearization.decay is not None:
            shift += linearization.decay
        return LinearSystem(
            linearization.jacobian, linearization.residual, linearization.gradient_remainder, shift
        )


class Solution(NamedTuple):
    step: Array
    route: Array  # an index into ROUTE_NAMES
    damping: ArrayLike = 0.0
    converged: ArrayLike = True


class Inverse(eqx.Module):
    """A way to solve G·y = ∇L. Subclass it, with settings as dataclass fields, and write `solve`.

    >>> class Pseudo(Inverse):
    ...     def solve(self, system):
    ...         return jnp.linalg.pinv(system.fisher()) @ system.gradient()
    """

    @abc.abstractmethod
    def solve(self, system: System) -> Array:
        """Return the flat step. This method is traced, so write it in JAX."""

    def check(self, point: Parameters) -> None:
        """Raise an error if the settings do not suit these params. It is called before tracing."""

    def compute_solution(self, system: System) -> Solution:
        step, size = jnp.asarray(self.solve(system)), sum(system.point.sizes)
        if step.shape != (size,):
            raise ValueError(
                f"{type(self).__name__}.solve returned shape {step.shape}. Return one flat vector "
                f"of {size} entries, like system.gradient()."
            )
        return Solution(step.astype(system.point.dtype), jnp.array(CUSTOM_ROUTE))

    def to_boxed(self) -> Boxed:
        """A user's settings stay Python values, because `solve` may branch on them."""
        return box_with_fingerprint(self)

    def get_request(self, eps: float, cholesky_only: bool = False) -> SolveRequest | None:
        """Return what it asks of `select_solver`, or None if it solves the system itself."""
        return None

    def estimate_extra_bytes(self, plan: Plan) -> int:
        """Return the memory that it needs in addition to that of its solver."""
        return 0

    def has_positive_damping(self) -> bool:
        """The settings must be concrete."""
        return False

    def is_exact_and_undamped(self, dtype: jnp.dtype) -> bool:
        """Whether it has neither damping nor an explicit cut-off. The settings must be concrete."""
        return False


def require_inverse(inverse: object) -> Inverse:
    if not isinstance(inverse, Inverse):
        raise TypeError(
            f"inverse must be an Inverse, such as MoorePenrose() or Damped(1e-6), got {inverse!r}."
        )
    return inverse
