"""The Fisher matrix, the Gram matrix and the pushforward of a problem."""

import jax.numpy as jnp
from jax import Array

from orbigrad.core.compile import compiled
from orbigrad.core.params import Parameters
from orbigrad.core.trees import PyTree
from orbigrad.inverses.arguments import prepare_arguments, require_finite
from orbigrad.inverses.base import System
from orbigrad.jacobian.linearization import linearize
from orbigrad.jacobian.tangents import compute_output_changes
from orbigrad.problems.problem import Problem


@compiled()
def _compute_fisher(problem: Problem, point: Parameters) -> Array:
    return System(linearize(problem, point), point).fisher()


def fisher(problem: Problem, params: PyTree) -> Array:
    """The P×P Fisher matrix G, over the trained entries in the order of `jax.tree.leaves`."""
    problem, point = prepare_arguments(problem, params)
    matrix = _compute_fisher(problem, point)
    require_finite(problem, point, matrix)
    return matrix


@compiled(gathered=False)
def _compute_gram(problem: Problem, point: Parameters) -> Array:
    lower = linearize(problem, point).jacobian.compute_lower_gram()
    return jnp.where(jnp.tri(len(lower), dtype=bool), lower, lower.T)


def gram(problem: Problem, params: PyTree) -> Array:
    """The N×N matrix JJᵀ, which has the non-zero eigenvalues of G. `decay` has no rows in it."""
    problem, point = prepare_arguments(problem, params)
    matrix = _compute_gram(problem, point)
    require_finite(problem, point, matrix)
    return matrix


def pushforward(problem: Problem, params: PyTree, tangent: PyTree) -> dict[str, PyTree]:
    """The first-order change of `problem.outputs(params)` along `tangent`, by name."""
    problem, point = prepare_arguments(problem, params)
    return problem.key_by_name(
        compute_output_changes(problem, point, point.flatten_like(tangent, "tangent"))
    )
