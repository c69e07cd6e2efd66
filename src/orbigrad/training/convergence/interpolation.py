"""Detection of a model that satisfies an equation at its fixed points, but not between them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.spatial import KDTree

from orbigrad.core.params import Parameters
from orbigrad.core.program import primitives
from orbigrad.jacobian.plan import plan_term
from orbigrad.problems.packing import to_host
from orbigrad.problems.term import Term
from orbigrad.training.executor import Executor
from orbigrad.training.levenberg_marquardt import LevenbergMarquardt

# All are heuristic.
_MIN_PARAMETER_COUNT = 32  # a smaller model is a formula, which cannot bend between points
_MAX_POINT_COUNT, _MAX_DIMENSION = 100_000, 10  # for a quick search of nearest neighbors
_MAX_RELATIVE_LOSS = 1e-4  # to that of the first step
_MIN_LOSS_RATIO = 100.0
_ROUNDOFF_EXPONENT = 1.25  # a loss below eps^1.25 of the first one is not worth a report


def explain_interpolation(
    executor: Executor, point: Parameters, loss: float, first_loss: float
) -> str | None:
    """Compare `loss` with that between the points of the largest term, if it has no targets."""
    problem = executor.unpadded_problem
    if sum(point.sizes) < _MIN_PARAMETER_COUNT or not 0 <= loss < _MAX_RELATIVE_LOSS * first_loss:
        return None
    index = int(np.argmax([term.count for term in problem.terms]))
    if not _has_collocation_points(term := problem.terms[index], point):
        return None
    terms = list(problem.terms)
    terms[index] = dataclasses.replace(term, data=_compute_midpoints(term))
    moved = Executor(dataclasses.replace(problem, terms=tuple(terms)), point, executor.plan)
    between = _compute_loss(moved, point)
    roundoff = np.finfo(point.dtype).eps ** _ROUNDOFF_EXPONENT * first_loss
    if not between > max(_MIN_LOSS_RATIO * loss, roundoff):
        return None
    return (
        f"The model interpolates the points of term {term.name!r}: between them the loss is "
        f"{between:.1e}, so the error may be large. Give the term an orbigrad.Sampler in place of "
        "fixed points, or use orbigrad.pde.solve_pde."
    )


def _compute_loss(executor: Executor, point: Parameters) -> float:
    """A small run has compiled only its loop, and one more iteration of that costs little."""
    if executor.is_compiled(0) and not executor.plan.is_large:
        result = executor.run_iterations(point.leaves, LevenbergMarquardt().init(point.dtype), 0)
        return float(result.info.initial_loss[0])
    return float(executor.compute_losses(point.leaves).sum())


def _has_collocation_points(term: Term, point: Parameters) -> bool:
    """Whether each data array is multiplied with the params. A target is only subtracted."""
    leaves = jax.tree.leaves(term.data)
    is_local = all(not isinstance(x, jax.Array) or x.is_fully_addressable for x in leaves)
    if not (term.output_loss.is_least_squares and is_local and 2 < term.count <= _MAX_POINT_COUNT):
        return False
    if not 0 < sum(x.size for x in leaves) <= _MAX_DIMENSION * term.count:
        return False
    if not all(jnp.issubdtype(x.dtype, np.floating) for x in leaves):
        return False
    program, leaf_count = plan_term(term, point).program, len(point.leaves)
    params_source, inputs = -1, set()
    sources = {i: {params_source if i < leaf_count else i} for i in range(program.argument_count)}
    for operation in program.operations:
        operands = [sources.get(index, set()) for index in operation.inputs]
        if operation.primitive in (primitives.dot_general_p, primitives.mul_p):
            for left, right in (operands, operands[::-1]):
                inputs |= right - {params_source} if params_source in left else set()
        sources |= dict.fromkeys(operation.outputs, set().union(*operands))
    return len(inputs) == len(leaves)


def _compute_midpoints(term: Term) -> tuple[np.ndarray, ...]:
    """Move each sample halfway to its nearest neighbor."""
    data = to_host(term.active_data)
    rows = np.hstack([leaf.reshape(term.count, -1) for leaf in jax.tree.leaves(data)], dtype=float)
    rows /= np.where(np.ptp(rows, 0) > 0, np.ptp(rows, 0), 1)
    neighbors = np.asarray(KDTree(rows).query(rows, 2)[1])[:, 1]
    return jax.tree.map(lambda leaf: (leaf + leaf[neighbors]) / 2, data)
