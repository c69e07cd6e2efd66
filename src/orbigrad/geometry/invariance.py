"""Compare the natural gradient of one model in two systems of coordinates."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
lazy from scipy.sparse import linalg as sparse

from orbigrad.core.compile import compiled
from orbigrad.core.params import Parameters, partition_params
from orbigrad.core.staging import box_with_fingerprint
from orbigrad.core.trees import Boxed, PyTree, box
from orbigrad.inverses.arguments import prepare_arguments
from orbigrad.inverses.base import Inverse
from orbigrad.inverses.kinds import MoorePenrose
from orbigrad.inverses.natural import natural_gradient
from orbigrad.jacobian.linearization import linearize
from orbigrad.jacobian.plan import plan_jacobian
from orbigrad.jacobian.tangents import compute_directional_derivative, compute_visible_change
from orbigrad.linalg.dense import compute_norm
from orbigrad.problems.problem import Problem, require_problem, squares


@dataclass(frozen=True, repr=False)
class Invariance:
    """The natural gradient in params and in coordinates, in that order.

    Attributes:
        natural_gradients: The two, each in its own coordinates.
        mapped: The second, carried over to params by the derivative of the change.
        pushforwards: The change of the outputs along each, by term. Logits are centred.
        parameter_gap: ‖mapped − first‖ / ‖first‖.
        output_gap: The same for the pushforwards, measured in the problem's metric.
        loses_rank: Whether the coordinates fail to reach every direction of params, so that the
            theorem does not apply. None if an iterative test could not decide it.
    """

    natural_gradients: tuple[PyTree, PyTree]
    mapped: PyTree
    pushforwards: tuple[dict[str, PyTree], dict[str, PyTree]]
    parameter_gap: float
    output_gap: float
    loses_rank: bool | None
    _tolerance: float

    def __repr__(self) -> str:
        if self.loses_rank:
            verdict = "The change of coordinates loses rank here, so the theorem does not apply."
        elif self.output_gap <= self._tolerance:
            verdict = "The outputs move alike in both coordinates."
        else:
            verdict = "The outputs move differently: damping or a cut-off breaks the invariance."
        if self.loses_rank is None:
            verdict += " The change of coordinates is too ill-conditioned to tell its rank."
        gaps = f"{self.parameter_gap:.3g} in parameter space, {self.output_gap:.3g} in output space"
        return f"Relative gap: {gaps}.\n{verdict}"


class _Composed(eqx.Module):
    outer: Boxed
    inner: Boxed

    def __call__(self, coordinates: PyTree, *sample: Any) -> PyTree:
        return self.outer.value(self.inner.value(coordinates), *sample)


def _vector(params: PyTree) -> Array:
    return partition_params(params).to_vector()


def _pull_back(problem: Problem, reparametrise: Callable[[PyTree], PyTree]) -> Problem:
    if problem.decay is not None:  # it penalises the params, whatever the coordinates
        problem = Problem(problem.terms) + problem.decay * squares(_vector)
    inner = box(reparametrise)
    terms = (dataclasses.replace(t, fn=box(_Composed(t.fn, inner))) for t in problem.terms)
    return Problem(tuple(terms))


class _Change(eqx.Module):
    """The change of coordinates on flat vectors, near the point `at`."""

    reparametrise: Boxed
    at: Parameters

    def __call__(self, vector: Array) -> Array:
        return _vector(self.reparametrise.value(self.at.with_vector(vector).to_tree()))


@compiled()
def _push(change: _Change, tangent: Array) -> Array:
    return compute_directional_derivative(
        change, change.at.to_vector(), tangent.astype(change.at.dtype)
    )


@compiled()
def _pull(change: _Change, cotangent: Array) -> Array:
    params, pull = jax.vjp(change, change.at.to_vector())
    return pull(cotangent.astype(params.dtype))[0]


@compiled()
def _derivative(change: _Change) -> Array:
    return jax.jacrev(change)(change.at.to_vector())


@compiled()
def _compare(
    problem: Problem, point: Parameters, first: Array, second: Array
) -> tuple[Parameters, Array, Array]:
    """The second step in the shape of params, and its gap there and in the outputs."""
    jacobian = linearize(problem, point).jacobian
    output_gap = _relative(jacobian.matvec(second - first), jacobian.matvec(first))
    return point.with_vector(second), _relative(second - first, first), output_gap


def _relative(difference: Array, reference: Array) -> Array:
    return jnp.where(
        jnp.any(difference != 0), compute_norm(difference) / compute_norm(reference), 0
    )


def _loses_rank(change: _Change, rows: int) -> bool | None:
    """Whether the derivative F of `change` has fewer independent rows than rows."""
    columns, eps = sum(change.at.sizes), float(jnp.finfo(change.at.dtype).eps)
    if columns < rows:
        return True
    if rows * columns <= 2**20:
        return bool(np.linalg.matrix_rank(_derivative(change)) < rows)
    # Too large to write out: F has full rank just if F·z = b can be solved for a random b.
    rng = np.random.default_rng(0)
    probes = [np.asarray(_push(change, rng.normal(size=columns)), float) for _ in range(16)]
    row_lengths = np.sqrt(np.mean(np.square(probes), 0))
    if row_lengths.min() <= eps * row_lengths.max():
        return True
    make_operator: Any = sparse.LinearOperator  # its stub omits the factory signature
    balanced = make_operator(
        (rows, columns),
        matvec=lambda v: np.asarray(_push(change, v.ravel()), float) / row_lengths,
        rmatvec=lambda u: np.asarray(_pull(change, u.ravel() / row_lengths), float),
    )
    tolerance = eps**0.75
    stop = sparse.lsmr(
        balanced, rng.normal(size=rows), atol=tolerance, btol=tolerance, maxiter=2000
    )[1]
    return {1: False, 4: False, 2: True, 5: True}.get(int(stop))  # solved, or least squares only


def _params_at(
    problem: Problem, reparametrise: Callable[[PyTree], PyTree], coordinates: PyTree
) -> PyTree:
    """`reparametrise(coordinates)`, once the problem is known to accept it."""

    def shapes(tree: PyTree) -> PyTree:
        return jax.tree.map(np.shape, tree)

    try:
        params = reparametrise(coordinates)
    except (TypeError, ValueError, IndexError, KeyError) as error:
        raise ValueError(
            f"reparametrise does not accept coordinates of shape {shapes(coordinates)}: {error}"
        ) from error
    try:
        plan_jacobian(*prepare_arguments(problem, params))
    except (TypeError, ValueError, IndexError, KeyError, AttributeError) as error:
        raise ValueError(
            f"reparametrise gave params of shape {shapes(params)}, which the problem does not "
            f"accept. It must return the structure and shapes that the model takes. ({error})"
        ) from error
    return params


def check_invariance(
    problem: Problem,
    reparametrise: Callable[[PyTree], PyTree],
    coordinates: PyTree,
    inverse: Inverse | tuple[Inverse, Inverse] = MoorePenrose(),  # noqa: B008
) -> Invariance:
    """Compare the natural gradient at `params = reparametrise(coordinates)` in both systems.

    Args:
        problem: The problem, in params.
        reparametrise: A smooth map from coordinates to params. It may have more inputs than
            outputs.
        coordinates: The point, in the new coordinates.
        inverse: The inverse for both, or a pair: one for params and one for coordinates.
    """
    inverses = inverse if isinstance(inverse, tuple) else (inverse, inverse)
    require_problem(problem)
    new = partition_params(coordinates)
    params = _params_at(problem, reparametrise, new.to_tree())
    staged, old = prepare_arguments(problem, params)
    first = natural_gradient(problem, params, inverses[0])
    second = natural_gradient(_pull_back(problem, reparametrise), coordinates, inverses[1])
    change = _Change(box_with_fingerprint(reparametrise), new)
    own, carried = old.flatten_like(first, "step"), _push(change, new.flatten_like(second, "step"))
    mapped, parameter_gap, output_gap = _compare(staged, old, own, carried)
    return Invariance(
        natural_gradients=(first, second),
        mapped=mapped.to_update(),
        pushforwards=(
            compute_visible_change(staged, old, own),
            compute_visible_change(staged, old, carried),
        ),
        parameter_gap=float(parameter_gap),
        output_gap=float(output_gap),
        loses_rank=_loses_rank(change, len(own)),
        _tolerance=float(jnp.finfo(old.dtype).eps) ** 0.5,
    )
