"""A problem's residual functions in scimba's terms: each is a variable, fitted to zero."""

import jax
import jax.numpy as jnp
from scimba_jax.nonlinear_approximation.approximation_spaces.approximation_spaces import (
    AbstractApproxSpace,
    ParamVecFunction,
)
from scimba_jax.nonlinear_approximation.numerical_solvers.projectors import Projector
from scimba_jax.physical_models.abstract_physical_model import AbstractPhysicalModel
from scimba_jax.physical_models.abstract_residuals import DataResidual


def _packed(arrays):
    """scimba gives a sample one array."""
    return jnp.column_stack(arrays)


def make(problem, params, optimizer, settings):
    leaves, structure = jax.tree.flatten(params)
    dimension = problem.terms[0].data[0].shape[1]
    sizes = [out[0].size for out in problem.outputs(params).values()]

    def variable(term, size):
        def residual(space, x):
            sample = (x[:dimension], x[dimension:])[: term.arity]
            return jnp.ravel(term.fn.value(structure.unflatten(space.models), *sample))

        return ParamVecFunction(size, {"x": dimension, "mu": 0, "t": 0}, residual, "x")

    class Space(AbstractApproxSpace):
        def compute_ndof(self):
            return sum(leaf.size for leaf in leaves)

        def create_variables(self):
            return tuple(map(variable, problem.terms, sizes, strict=True))

    class Zero(DataResidual):
        place: int

        def construct_residual(self, *variables):
            return variables[self.place]

    def samples(data):
        return {
            name: (_packed(arrays), jnp.zeros((len(arrays[0]), size)))
            for name, arrays, size in zip(problem.names, data, sizes, strict=True)
        }

    model = AbstractPhysicalModel(time_domain=(0.0, 1.0))
    for place, (name, data) in enumerate(samples([term.data for term in problem.terms]).items()):
        model.add_data_residual(name, residual := Zero(sizes[place], "x", data))
        residual.place = place
    space = Space({"x": dimension}, "x", leaves)
    projector = Projector(
        model, space, None, optimizer, partition=_partition, combine=_combine(space), **settings
    )

    def update(state, data):
        return state[1].update(state[0], samples(data))[1:]

    return update, (space, projector.optimizer), lambda state: structure.unflatten(state[0].models)


def _partition(space):
    return space.models, None


def _combine(space):
    structure = jax.tree.structure(space)
    return lambda active, _frozen: structure.unflatten(active)
