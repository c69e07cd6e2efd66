"""The minimum-norm solution of a linear system, and its derivative."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from orbigrad.linalg.operator import LinearOperator
from orbigrad.linalg.selection import SolveRequest, select_solver
from orbigrad.linalg.svd import SpectralFactor
from orbigrad.linalg.system import LinearSystem

_DERIVATIVE_PASS_COUNT = 3  # a fixed number, so that reverse mode can transpose the solve


class MinimumNormSolution(NamedTuple):
    """The route and the flag are floats, so that they have ordinary zero tangents."""

    solution: Array
    route: Array
    is_accurate: Array


type _Arguments = tuple[LinearSystem, Array | None]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def solve_minimum_norm(
    system: LinearSystem,
    rtol: Array | None,
    eps: float,
    cholesky_only: bool,
    factorization_count: int,
) -> MinimumNormSolution:
    """Solve with the chain that `select_solver` returns for `SolveRequest(eps, rtol, ...)`."""
    dtype = system.residual.dtype
    request = SolveRequest(eps, rtol, cholesky_only, factorization_count)
    chain = select_solver(system.operator.shape, dtype, request)
    solution, route, is_accurate = chain.solve(system, eps)
    return MinimumNormSolution(solution, route.astype(dtype), is_accurate.astype(dtype))


@solve_minimum_norm.defjvp
def _differentiate_solution(
    eps: float,
    cholesky_only: bool,
    factorization_count: int,
    primals: _Arguments,
    tangents: _Arguments,
) -> tuple[MinimumNormSolution, MinimumNormSolution]:
    """Differentiate the equations at constant rank (Golub and Pereyra, 1973).

    The derivative of the SVD itself is NaN where singular values repeat, as they do at zero.
    """
    (system, rtol), (system_dot, _) = primals, tangents
    operator, residual, remainder = system.operator, system.residual, system.gradient_remainder
    result = solve_minimum_norm(system, rtol, eps, cholesky_only, factorization_count + 1)
    solution = result.solution
    request = SolveRequest(eps, rtol, factorization_count=factorization_count + 1)
    solver = select_solver(operator.shape, residual.dtype, request).solvers[-1]
    factor = solver.factorize(system).factor
    truncated = factor.project_truncated if isinstance(factor, SpectralFactor) else None

    def solve(rows: Array, gradient: Array | None) -> Array:
        return LinearSystem(operator, rows, gradient, system.damping).solve_fixed(
            functools.partial(solver.apply_inverse, factor), _DERIVATIVE_PASS_COUNT, truncated
        )

    def differentiate(product: Callable[[LinearOperator], Array]) -> Array:
        return jax.jvp(product, (operator,), (system_dot.operator,))[1]

    def matvec_dot(vector: Array) -> Array:
        return differentiate(lambda operator: operator.matvec(vector))

    def rmatvec_dot(vector: Array) -> Array:
        return differentiate(lambda operator: operator.rmatvec(vector))

    is_undamped = system.damping == 0
    rows = system_dot.residual - matvec_dot(solution)
    gradient = rmatvec_dot(residual - operator.matvec(solution)) - system_dot.damping * solution
    # Without damping, the solution stays in the row space of J while that space rotates.
    dual = operator.matvec(solve(jnp.zeros_like(residual), solution))
    rotation = is_undamped * rmatvec_dot(dual)
    if remainder is not None and system_dot.gradient_remainder is not None:
        kernel_part = is_undamped * (remainder - solve(operator.matvec(remainder), None))
        gradient += system_dot.gradient_remainder + solve(matvec_dot(kernel_part), None)
    solution_dot = rotation + solve(rows - operator.matvec(rotation), gradient)
    zero = jnp.zeros_like(result.route)
    return result, MinimumNormSolution(solution_dot, zero, zero)
