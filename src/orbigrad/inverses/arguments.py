"""The checks that public functions share: of their arguments, and of non-finite results."""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from orbigrad.core.compile import compiled
from orbigrad.core.params import Parameters, partition_params
from orbigrad.core.trees import PyTree, is_concrete
from orbigrad.inverses.base import Inverse, require_inverse
from orbigrad.jacobian.checks import check_derivatives
from orbigrad.problems.problem import Problem, require_problem


def prepare_arguments(
    problem: Problem, params: PyTree, inverse: Inverse | None = None, trainable: PyTree = None
) -> tuple[Problem, Parameters]:
    """Validate the arguments, and return the staged problem and the partitioned params."""
    require_problem(problem)
    point = partition_params(params, trainable)
    if inverse is not None:
        type(require_inverse(inverse)).check(inverse, point)  # Equinox binds methods slowly
    return problem.prepare(point), point


@compiled()
def is_finite(tree: PyTree) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()


def require_finite(problem: Problem, point: Parameters, result: PyTree) -> None:
    """Raise an error that names the cause if `result` is concrete and not finite."""
    if is_concrete(result) and not is_finite(result):
        raise_not_finite(problem, point)


def raise_not_finite(problem: Problem, point: Parameters) -> NoReturn:
    problem = problem.stage(point.to_tree())
    problem.check(point)
    check_derivatives(problem, point)
    raise FloatingPointError(
        "The outputs and their derivatives are finite, but the solve is not. Rescale outputs whose "
        "squares overflow. A custom inverse must also cope with a singular matrix."
    )
