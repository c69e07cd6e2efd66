"""The built-in generalised inverses."""

import abc
import functools
from collections.abc import Callable
from typing import Any, override

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike

from orbigrad.core.params import Parameters
from orbigrad.core.trees import Boxed, PyTree, box, is_concrete
from orbigrad.core.validation import validate_fraction, validate_non_negative
from orbigrad.inverses.base import Inverse, Solution, System
from orbigrad.jacobian.plan import Plan
from orbigrad.linalg.minimum_norm import solve_minimum_norm
from orbigrad.linalg.operator import DenseOperator
from orbigrad.linalg.selection import SolveRequest
from orbigrad.linalg.system import LinearSystem


def validate_rtol(rtol: ArrayLike | None) -> Any:
    return None if rtol is None else validate_fraction(rtol, "rtol")


class _BuiltInInverse(Inverse):
    rtol: eqx.AbstractVar[Array | None]

    @override
    def solve(self, system: System) -> Array:
        return system.solve(self)

    @abc.abstractmethod
    @override
    def compute_solution(self, system: System) -> Solution: ...

    @override
    def to_boxed(self) -> Boxed:
        return box(self, floats=True)

    @override
    def get_request(self, eps: float, cholesky_only: bool = False) -> SolveRequest:
        return SolveRequest(eps, self.rtol, cholesky_only)

    @override
    def is_exact_and_undamped(self, dtype: jnp.dtype) -> bool:
        return self.rtol is None

    def _solve_linear(self, linear_system: LinearSystem, system: System) -> Solution:
        options = system.linearization.eps, system.cholesky_only, 1
        step, route, is_accurate = solve_minimum_norm(linear_system, self.rtol, *options)
        return Solution(step, route.astype(int), converged=is_accurate > 0)


class MoorePenrose(_BuiltInInverse):
    """The minimum-norm solution, G⁺∇L.

    Args:
        rtol: Singular values of J (not of G) up to this fraction of the largest count as zero.
            The default is max(N, P)·eps.
    """

    rtol: Array | None

    def __init__(self, rtol: ArrayLike | None = None) -> None:
        self.rtol = validate_rtol(rtol)

    @override
    def compute_solution(self, system: System) -> Solution:
        return self._solve_linear(system.to_linear_system(), system)


class Damped(_BuiltInInverse):
    """(G + damping·I)⁻¹∇L, the Levenberg–Marquardt step. Zero damping is Moore–Penrose."""

    damping: Any  # a float, a tracer or a schedule

    def __init__(self, damping: ArrayLike | Callable[[Array], ArrayLike]) -> None:
        self.damping = damping if callable(damping) else validate_non_negative(damping, "damping")

    @property
    def rtol(self) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        return None

    @override
    def check(self, point: Parameters) -> None:
        if callable(self.damping):
            raise TypeError(
                "damping is a schedule, but only scale_by_inverse_fisher has a step count to "
                "evaluate it at. Pass Damped(schedule(step))."
            )

    @override
    def compute_solution(self, system: System) -> Solution:
        solution = self._solve_linear(system.to_linear_system(self.damping), system)
        return solution._replace(damping=jnp.asarray(self.damping, solution.step.dtype))

    @override
    def has_positive_damping(self) -> bool:
        return bool(self.damping > 0)

    @override
    def is_exact_and_undamped(self, dtype: jnp.dtype) -> bool:
        return float(self.damping) < float(jnp.finfo(dtype).tiny)  # subnormals are flushed to zero


class MinimumNorm(_BuiltInInverse):
    """The solution of G·y = ∇L with the least yᵀMy.

    Args:
        metric: M, positive definite. Either a P×P matrix over the trained entries in the order
            of `jax.tree.leaves`, or its diagonal as a pytree shaped like params.
        rtol: As in `MoorePenrose`, for the singular values of J·M^(−1/2).
    """

    metric: PyTree
    rtol: Array | None

    def __init__(self, metric: PyTree, rtol: ArrayLike | None = None) -> None:
        self.metric, self.rtol = metric, validate_rtol(rtol)

    def _get_metric(self, point: Parameters) -> Array:
        """Return M as a matrix or as a flat diagonal."""
        size = sum(point.sizes)
        if eqx.is_array(self.metric) and self.metric.shape in ((size,), (size, size)):
            return jnp.asarray(self.metric, point.dtype)
        metric = self.metric
        if any(point.is_complex):  # the real and imaginary parts share an entry
            metric = jax.tree.map(lambda x: x * (1 + 1j) if eqx.is_array_like(x) else x, metric)
        return point.flatten_like(metric, f"metric, unless it is a {size}×{size} array,")

    @override
    def check(self, point: Parameters) -> None:
        if not is_concrete(metric := self._get_metric(point)):
            return
        metric = eigenvalues = np.asarray(metric, float)
        if metric.ndim == 2 and np.isfinite(metric).all():
            tolerance = np.finfo(point.dtype).eps ** 0.5 * np.abs(metric).max()
            if np.abs(metric - metric.T).max() > tolerance:
                raise ValueError("metric is not symmetric. Pass (M + Mᵀ)/2 if that is intended.")
            eigenvalues = np.linalg.eigvalsh(metric)
        if not np.all(np.isfinite(eigenvalues) & (eigenvalues > 0)):
            raise ValueError(
                "metric is not positive definite: its smallest eigenvalue is "
                f"{eigenvalues.min():.3g}. Give every direction a finite, positive weight."
            )

    @override
    def estimate_extra_bytes(self, plan: Plan) -> int:
        """A dense M needs its Cholesky factor L, J and J·L⁻ᵀ."""
        column_count = plan.shape[1]
        if getattr(self.metric, "shape", ()) != (column_count, column_count):
            return 0
        return 2 * column_count * sum(plan.shape) * np.dtype(plan.dtype).itemsize

    @override
    def compute_solution(self, system: System) -> Solution:
        """With M = LLᵀ and y = L⁻ᵀz, z is the minimum-norm solution for the Jacobian J·L⁻ᵀ."""
        metric, jacobian = self._get_metric(system.point), system.linearization.jacobian
        if metric.ndim == 1:
            scales = 1 / jnp.sqrt(metric)
            operator = jacobian.scale_columns(scales)
            apply_inverse = apply_inverse_transpose = functools.partial(jnp.multiply, scales)
        else:
            lower = jnp.linalg.cholesky(metric)
            apply_inverse = functools.partial(solve_triangular, lower, lower=True)
            apply_inverse_transpose = functools.partial(apply_inverse, trans="T")
            operator = DenseOperator(apply_inverse(jacobian.to_dense().T).T)
        original = system.to_linear_system()
        remainder = original.gradient_remainder
        transformed = original._replace(
            operator=operator,
            gradient_remainder=None if remainder is None else apply_inverse(remainder),
        )

        def solve_transformed() -> Solution:
            solution = self._solve_linear(transformed, system)
            return solution._replace(step=apply_inverse_transpose(solution.step))

        if system.linearization.decay is None:
            return solve_transformed()
        # Decay makes G regular, so that the solution is unique.
        return lax.cond(
            original.damping > 0, lambda: MoorePenrose().compute_solution(system), solve_transformed
        )
