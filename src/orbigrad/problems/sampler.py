"""A source of samples, which a term takes in place of fixed data."""

import abc

import jax
import numpy as np

from orbigrad.core.trees import PyTree

REFERENCE_COUNT = 1024  # samples of the fixed draw that functions other than `fit` see


class Sampler(abc.ABC):
    """A distribution from which `fit` draws the samples of a term. Subclass it, and write `sample`.

    >>> class Interval(Sampler):
    ...     def sample(self, rng, count):
    ...         return rng.uniform(0, 1, count)
    """

    @abc.abstractmethod
    def sample(self, rng: np.random.Generator, count: int) -> PyTree:
        """Return `count` samples, along the first axis of an array or of a pytree of arrays.

        The term's loss is the mean under this distribution. Draw only from `rng`, so that a run
        can be repeated and resumed.
        """


def draw_samples(sampler: Sampler, rng: np.random.Generator, count: int) -> PyTree:
    """Call `sampler.sample`, and check the length of its arrays."""
    samples = sampler.sample(rng, count)
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(samples)]
    if not shapes or any(shape[:1] != (count,) for shape in shapes):
        raise ValueError(
            f"{type(sampler).__name__}.sample(rng, {count}) must return arrays whose first axis "
            f"has length {count}, got shapes {shapes[:5]}."
        )
    return samples
