"""Report the term, sample and parameter at which the Jacobian is not finite."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from orbigrad.core.compile import compiled
from orbigrad.core.devices import replicate
from orbigrad.core.params import Parameters
from orbigrad.core.trees import PyTree
from orbigrad.jacobian.plan import Path, plan_jacobian
from orbigrad.jacobian.rows import Rows, map_rows
from orbigrad.problems.problem import Problem


def check_derivatives(problem: Problem, point: Parameters) -> None:
    """Raise `FloatingPointError` if a sample of positive weight has a non-finite derivative."""
    masks = _find_nonfinite_rows(problem, point)
    for term, name, mask in zip(problem.terms, problem.names, masks, strict=True):
        if (index := term.find_first_sample(mask.any(1))) is None:
            continue
        column = int(mask[index].argmax())
        subject = "the gradient or the metric of the loss is"
        if column > 0:
            subject = f"their derivatives with respect to {point.names[column - 1]} are"
        raise FloatingPointError(
            f"Term {name!r}, sample {index}: the outputs are finite, but {subject} infinite or "
            "NaN. Look for sqrt, log or a power at 0, and start away from that point or "
            "give the sample weight 0."
        )


@compiled()
def _find_nonfinite_rows(problem: Problem, point: Parameters) -> list[Array]:
    """Return a mask for each term, of shape (samples, 1 + leaves). Column 0 is the whitening."""
    plan = plan_jacobian(problem, point)
    inspect = partial(_inspect_rows, plan.paths)
    return replicate(
        [map_rows(inspect, term, plan.paths, point, term.compute_weights()) for term in plan.terms]
    )


def _inspect_rows(paths: list[Path], rows: Rows) -> Array:
    blocks = iter(rows.blocks)
    groups = [rows.whitening, *([next(blocks) for _ in range(path.piece_count)] for path in paths)]
    return jnp.stack(list(map(_has_nonfinite, groups)))


def _has_nonfinite(tree: PyTree) -> Array:
    return jnp.array([~jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).any()
