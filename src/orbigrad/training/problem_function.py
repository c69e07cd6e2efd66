"""The user's function `(key, step, params) -> problem`, which draws a new problem at each step."""

import dataclasses
import itertools
from collections.abc import Callable

import equinox as eqx
import jax
import numpy as np
from jax import Array

from orbigrad.core.compile import compiled
from orbigrad.core.params import Parameters
from orbigrad.core.staging import StagedFunction, stage_function
from orbigrad.core.trees import Boxed, PyTree, box
from orbigrad.problems.problem import Problem, require_problem
from orbigrad.problems.vmc import require_trial_loss
from orbigrad.training.pool import draw_data

type ProblemFunction = Callable[[Array, int | Array, PyTree], Problem]


class ProblemSampler:
    """Calls the function as plain Python, unless it defines functions that capture its arguments.

    Attributes:
        first: The problem of step 0.
        is_deterministic: Whether the same key gives the same data.
    """

    def __init__(self, fn: ProblemFunction, key: Array, point: Parameters) -> None:
        self.fn, self.key, self.staged, params = fn, key, None, point.to_tree()
        try:
            self.first, repeated = (_call(fn, key, 0, params) for _ in range(2))
        except Exception as error:
            error.add_note(
                "fit called its first argument as problem(key, step, params). "
                "If that is a residual function, wrap it as orbigrad.squares(fn, *data)."
            )
            raise
        first_leaves, first_structure = jax.tree.flatten(self.first)
        leaves, structure = jax.tree.flatten(repeated)
        self.is_deterministic = bool(eqx.tree_equal(first_leaves, leaves))
        # A Python number that an inner function captures would be a new constant at each step.
        if structure != first_structure and self.is_deterministic:
            arguments = key, np.asarray(0), params
            self.staged = stage_function(_call_and_stage, box(fn), arguments, ProblemSampler)

    def draw(self, step: int, point: Parameters) -> Problem:
        """Return the staged problem of this step."""
        if self.staged is not None:
            return _call_staged(self.staged, self.key, np.asarray(step), box(point.to_tree()))
        problem = _call(self.fn, self.key, step, point.to_tree()) if step else self.first
        if (shapes := _get_shapes(problem)) != (expected := _get_shapes(self.first)):
            raise ValueError(
                f"The problem function returned the shapes {expected} at step 0, and {shapes} at "
                f"step {step}. Keep them fixed, and give unused samples a weight of zero."
            )
        return problem.stage(point.to_tree())


def transform_problems(
    source: Problem | ProblemFunction, transform: Callable[[Problem], Problem]
) -> Problem | ProblemFunction:
    """Apply `transform` to a problem, or to each problem that a function returns."""
    if isinstance(source, Problem):
        return transform(source)
    return lambda key, step, params: transform(source(key, step, params))


def redraw_problem(
    problem: Problem, seed: list[int], _key: Array, step: int | Array, _params: PyTree
) -> Problem:
    """The problem function of a problem with samplers."""
    rng, terms = np.random.default_rng([*seed, int(step)]), list(problem.terms)
    for index, term in enumerate(terms):
        if term.sampler is not None:
            data = jax.device_put(draw_data(term, term.sampler, rng, term.count))
            terms[index] = dataclasses.replace(term, data=data, sampler=None)
    return dataclasses.replace(problem, terms=tuple(terms))


def _call(fn: ProblemFunction, key: Array, step: int | Array, params: PyTree) -> Problem:
    problem = fn(jax.random.fold_in(key, step), step, params)
    require_problem(problem, "The problem function must return")
    require_trial_loss(problem, "fit")
    if any(term.sampler is not None for term in problem.terms):
        raise ValueError(
            "A problem function draws its own samples, so it cannot return a term with a Sampler. "
            "Pass that problem to fit directly."
        )
    return problem


def _call_and_stage(fn: ProblemFunction, key: Array, step: Array, params: PyTree) -> Problem:
    return _call(fn, key, step, params).stage(params)


@compiled(gathered=False)
def _call_staged(fn: StagedFunction, key: Array, step: Array, params: Boxed) -> Problem:
    return fn(key, step, params.value)


def _get_shapes(problem: Problem) -> dict[str, PyTree]:
    shapes = [jax.tree.map(np.shape, term.data) for term in problem.terms]
    return dict(itertools.zip_longest(problem.loss_names, shapes))
