"""Equivalent problems that compile less: terms of one function merged, and lengths padded."""

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from orbigrad.core.backend import AnyArray
from orbigrad.core.devices import get_device_count
from orbigrad.core.trees import PyTree, is_concrete
from orbigrad.problems.problem import Problem
from orbigrad.problems.term import Term


def to_host[T](tree: T) -> T:
    """Return the arrays as NumPy arrays, on which slicing compiles nothing. PRNG keys stay."""

    def convert(leaf: AnyArray) -> AnyArray:
        is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(leaf) if isinstance(leaf, jax.Array) and not is_key else leaf

    return jax.tree.map(convert, tree)


def concatenate_samples(*parts: PyTree) -> PyTree:
    def concatenate(*leaves: AnyArray) -> AnyArray:
        xp = np if all(isinstance(leaf, np.ndarray) for leaf in leaves) else jnp
        return xp.concatenate(leaves)

    return parts[0] if len(parts) == 1 else jax.tree.map(concatenate, *parts)


def move_to_host(term: Term) -> Term:
    """Only the arrays that have a sample axis are moved."""
    data, weights, scale, sources = to_host((term.data, term.weights, term.scale, term.sources))
    return dataclasses.replace(term, data=data, weights=weights, scale=scale, sources=sources)


def merge_terms(problem: Problem) -> Problem:
    """Concatenate the samples of the staged terms that share a function and an output loss.

    The losses are still reported for the original terms, but the rows of J change their order.
    """
    if len({term.fn.structure for term in problem.terms}) == len(problem.terms):
        return problem
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, term in enumerate(problem.terms):
        groups[_get_merge_key(term) or index].append(index)
    if len(groups) == len(problem.terms) or get_device_count(problem) > 1:
        return problem
    terms = tuple(_merge(problem.terms, indices) for indices in groups.values())
    return dataclasses.replace(problem, terms=terms, source_names=tuple(problem.names))


def _get_merge_key(term: Term) -> Hashable | None:
    if term.output_loss.centred or not term.has_data:
        return None
    shared, shared_structure = jax.tree.flatten((term.fn, term.output_loss))
    data, data_structure = jax.tree.flatten(term.data)
    types = tuple((leaf.shape[1:], leaf.dtype) for leaf in data)
    return shared_structure, tuple(map(id, shared)), data_structure, types, term.arity


def _merge(terms: Sequence[Term], indices: Sequence[int]) -> Term:
    members = [terms[index] for index in indices]
    members = list(map(move_to_host, members)) if is_concrete(members) else members
    counts = [term.count for term in members]
    return members[0].with_samples(
        concatenate_samples(*(term.data for term in members)),
        concatenate_samples(*(term.compute_weights(float) for term in members)),
        np.repeat(np.array(indices, np.int32), counts),
    )


def pad_samples(problem: Problem, counts: Sequence[int]) -> Problem:
    """Extend each term to `counts` samples, with copies of its first sample that have weight 0."""

    def pad(term: Term, count: int) -> Term:
        term, indices = move_to_host(term), np.arange(count)
        is_original = indices < term.count
        indices *= is_original
        return term.take_samples(indices, term.compute_weights(float)[indices] * is_original)

    return dataclasses.replace(problem, terms=tuple(map(pad, problem.terms, counts, strict=True)))
