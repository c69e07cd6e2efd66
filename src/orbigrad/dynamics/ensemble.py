"""Many params with the same fit, reached by forcing in the kernel of J."""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from orbigrad.core.compile import compiled
from orbigrad.core.params import Parameters
from orbigrad.core.trees import Boxed, PyTree, box, ravel_real
from orbigrad.core.validation import validate_count, validate_non_negative
from orbigrad.dynamics.descent import lift
from orbigrad.inverses.arguments import prepare_arguments, require_finite
from orbigrad.inverses.kinds import Damped
from orbigrad.jacobian.linearization import linearize
from orbigrad.linalg.dense import compute_norm
from orbigrad.problems.output_losses import Squares
from orbigrad.problems.problem import Problem
from orbigrad.training.executor import localize_problem
from orbigrad.training.levenberg_marquardt import LevenbergMarquardt
from orbigrad.training.state import LMState

_SLACK = 2e-3  # of the residual, by which the outputs may move
_STAGES = 8  # Euler steps, if none has to be shortened
_RETURNS = 25  # attempts to get back onto the fit after each


class _Departure(eqx.Module):
    """How far a sample's outputs are from those of the trained params, in the metric there."""

    fn: Boxed
    arity: int = eqx.field(static=True)

    def __call__(self, params: PyTree, sample: Any, whitened: Any, trained: PyTree) -> Array:
        outputs = self.fn.value(params, *sample[: self.arity])
        return whitened.whiten(ravel_real(outputs)[0] - ravel_real(trained)[0])


@compiled()
def _anchor(problem: Problem, point: Parameters) -> tuple[Problem, Array]:
    """The problem of keeping the outputs where they are, and how closely it has to be solved."""
    linear, vector = linearize(problem, point), point.to_vector()
    plain = {
        "output_loss": Squares(),
        "weights": None,
        "scale": 1.0,
        "reduction": "sum",
        "arity": 3,
    }
    terms = (
        dataclasses.replace(t, fn=box(_Departure(t.fn, t.arity)), data=(t.data, w, out), **plain)
        for t, w, out in zip(problem.terms, linear.whitenings, linear.outputs, strict=True)
    )
    return Problem(tuple(terms)), jnp.maximum(
        _SLACK * compute_norm(linear.residual), 20 * linear.estimate_residual_roundoff(vector)
    )


@compiled()
def _stage(
    anchor: Problem, point: Parameters, vector: Array, push: Array, slack: Array
) -> tuple[Array, Array, Array]:
    """One Euler step along the flat part of `push`, and natural steps back onto the fit."""
    point = point.with_vector(vector)
    linear = linearize(anchor, point)
    rows = linear.jacobian.matvec(push)
    # Flat is what moves the outputs by less than the slack, over the whole way.
    flat = push - lift(linear, point, rows, Damped((slack / compute_norm(push) / _STAGES) ** 2))

    def away(state: tuple[Array, Parameters, LMState]) -> Array:
        losses = anchor.evaluate(state[1])[0]
        return ~(losses.sum() <= slack**2 / 2)

    def back(state: tuple[Array, Parameters, LMState]) -> tuple[Array, Parameters, LMState]:
        local = localize_problem(anchor, state[1])
        step = LevenbergMarquardt().step(local, state[2])
        return state[0] + 1, point.with_vector(local.params - step.update), step.state

    control = (
        LevenbergMarquardt()
        .init(vector.dtype)
        ._replace(damping=jnp.asarray(linear.eps**0.5, vector.dtype))
    )
    first = jnp.array(0), point.with_vector(vector + flat), control
    last = lax.while_loop(lambda state: (state[0] < _RETURNS) & away(state), back, first)
    return last[1].to_vector(), ~away(last), compute_norm(flat) / compute_norm(push)


def ensemble(
    problem: Problem, params: PyTree, count: int = 16, *, distance: float = 0.5, seed: int = 0
) -> list[PyTree]:
    """Other params that give the same outputs on the problem's samples.

    Each member is forced in a random direction of its own, projected on the kernel of J. Its
    outputs stay within 0.2% of the residual of `params`, or within rounding. The members' spread
    shows what the data leave open. It is not a calibrated confidence interval.

    Args:
        problem: The fit to keep. `decay` is left out.
        params: Trained params.
        count: The number of members.
        distance: How far to force each, relative to the length of `params`.
        seed: For the directions.
    """
    (problem, point), count = prepare_arguments(problem, params), validate_count(count, "count", 1)
    anchor, slack = _anchor(dataclasses.replace(problem, decay=None), point)
    require_finite(problem, point, slack)
    start, rng = point.to_vector(), np.random.default_rng(seed)
    reach = validate_non_negative(distance, "distance") * (float(compute_norm(start)) or 1.0)
    members = []
    for _ in range(count):
        direction = rng.normal(size=len(start))
        direction = (reach / np.linalg.norm(direction) * direction).astype(start.dtype)
        vector, left, share = start, float(reach > 0), 1 / _STAGES
        for _ in range(4 * _STAGES):
            if left <= 0:
                break
            moved, returned, flatness = _stage(
                anchor, point, vector, min(share, left) * direction, slack
            )
            if flatness < 1e-3 / len(start):
                break
            vector, left, share = (
                (moved, left - share, share) if returned else (vector, left, share / 2)
            )
        members.append(vector)
    if reach and all(member is start for member in members):
        raise ValueError(
            "No other params nearby give the same outputs: the data pin this model down. Use "
            "diagnose for its error bars, or give the model more params."
        )
    return [point.with_vector(member).to_tree() for member in members]
