"""The change of the unweighted outputs along one direction."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from orbigrad.core.compile import compiled
from orbigrad.core.params import Parameters
from orbigrad.core.program import primitives, trace
from orbigrad.core.trees import PyTree, ravel_real
from orbigrad.problems.output_losses import Sample
from orbigrad.problems.problem import Problem
from orbigrad.problems.term import Term


def compute_directional_derivative(
    fn: Callable[[Array], PyTree], primal: Array, tangent: Array
) -> PyTree:
    """Return the JVP of `fn`, also if `fn` supports only reverse mode."""
    for method in (_apply_forward_mode, _transpose_pullback):
        try:
            program = trace(partial(method, fn), primal, tangent)
        except TypeError, ValueError, NotImplementedError:
            continue  # an error in `fn` itself is raised again below
        # Forward mode through a custom_vjp fails only when it is lowered.
        if not program.contains(primitives.custom_lin_p):
            return program.run([primal, tangent])[0]
    return _contract_rows(fn, primal, tangent)


def _apply_forward_mode(fn: Callable[[Array], PyTree], primal: Array, tangent: Array) -> PyTree:
    return jax.jvp(fn, (primal,), (tangent,))[1]


def _transpose_pullback(fn: Callable[[Array], PyTree], primal: Array, tangent: Array) -> PyTree:
    values, pullback = jax.vjp(fn, primal)
    return jax.vjp(pullback, jax.tree.map(jnp.zeros_like, values))[1]((tangent,))[0]


def _contract_rows(fn: Callable[[Array], PyTree], primal: Array, tangent: Array) -> PyTree:
    """Use one reverse pass per output, for a pullback that contains a `while_loop`."""

    def compute_flat_outputs(vector: Array) -> tuple[Array, PyTree]:
        outputs = fn(vector)
        return ravel_real(outputs)[0], outputs

    values, pullback, outputs = jax.vjp(compute_flat_outputs, primal, has_aux=True)
    indices = jnp.arange(len(values))
    changes = lax.map(lambda i: pullback((indices == i).astype(values.dtype))[0] @ tangent, indices)
    return ravel_real(outputs)[1](changes)


@compiled()
def compute_output_changes(problem: Problem, point: Parameters, tangent: Array) -> list[PyTree]:
    def differentiate(term: Term, sample: Sample) -> PyTree:
        def evaluate(vector: Array) -> PyTree:
            return term.evaluate(point.with_vector(vector).to_tree(), sample)

        return compute_directional_derivative(evaluate, point.to_vector(), tangent)

    return [
        term.map_data(partial(differentiate, term), point.to_tree(), term.data)
        for term in problem.terms
    ]


def compute_visible_change(
    problem: Problem, point: Parameters, tangent: Array
) -> dict[str, PyTree]:
    """Return each term's output change, without invariant directions such as a logit shift."""
    pairs = zip(problem.terms, compute_output_changes(problem, point, tangent), strict=True)
    return problem.key_by_name([term.output_loss.project_visible(change) for term, change in pairs])
