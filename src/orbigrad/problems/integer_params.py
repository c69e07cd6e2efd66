"""Detect start values that are written as integers, and therefore would not be trained."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from orbigrad.core.params import Parameters
from orbigrad.core.program import trace
from orbigrad.core.staging import MAX_CACHED_TRACES
from orbigrad.core.trees import PyTree
from orbigrad.problems.overflow import has_dtype
from orbigrad.problems.term import Term

# Caches the check, because tracing the function costs more than a small step.
_validated_keys: set[Hashable] = set()


def require_float_params(terms: Sequence[Term], staged: Sequence[Term], point: Parameters) -> None:
    """Raise `TypeError` if the outputs are a differentiable function of an integer leaf."""
    key = tuple(term.fn.structure for term in staged), point.structure, point.integer_indices
    if key in _validated_keys:
        return
    indices = [
        index
        for index in point.integer_indices
        if any(_is_real_parameter(term, point, index) for term in terms if not term.is_staged)
    ]
    if indices:
        names = ", ".join(point.get_leaf_names(indices))
        raise TypeError(
            f"Integers are not trained, but the function uses {names} "
            "as a real parameter. Write 1.0 for 1, or convert with .astype(float). To keep a "
            "value constant, mark it False in trainable, or let the function close over it."
        )
    if len(_validated_keys) >= MAX_CACHED_TRACES:
        _validated_keys.clear()
    _validated_keys.add(key)


def _is_real_parameter(term: Term, point: Parameters, index: int) -> bool:
    leaves = point.structure.flatten_up_to(point.to_tree())

    def evaluate(value: jax.Array, sample: PyTree) -> PyTree:
        params = point.structure.unflatten([*leaves[:index], value, *leaves[index + 1 :]])
        return term.evaluate(params, sample)

    as_float = jax.ShapeDtypeStruct(np.shape(leaves[index]), point.dtype)
    try:
        program = trace(evaluate, as_float, term.sample)
    except Exception:  # an index, a shape, a loop bound or a PRNG key cannot be a traced float
        return False
    dependents = {0}
    for operation in program.operations:
        is_differentiable = operation.primitive.name != "stop_gradient"
        if is_differentiable and dependents.intersection(operation.inputs):
            dependents.update(i for i in operation.outputs if has_dtype(program, i, jnp.inexact))
    return not dependents.isdisjoint(program.outputs)
