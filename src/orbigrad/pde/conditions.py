"""Boundary conditions, initial conditions and measurements."""

import abc
from collections.abc import Callable, Sequence
from typing import override

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from orbigrad.core.conversion import read_array
from orbigrad.core.trees import PyTree
from orbigrad.pde.derivatives import Field
from orbigrad.pde.regions import Boundary
from orbigrad.problems.sampler import Sampler

type Value = ArrayLike | Sequence[float] | Callable[[Array], ArrayLike]
type Component = int | Sequence[int] | None


class AbstractCondition(abc.ABC):
    """A residual of the solution, and the samples at which it should vanish.

    Attributes:
        data: A sampler, or arrays with a sample axis. A sample starts with its point.
    """

    data: Sampler | tuple[np.ndarray, ...]

    @abc.abstractmethod
    def compute_residual(self, u: Field, sample: PyTree) -> PyTree: ...

    def get_prescribed_outputs(self, output_count: int) -> np.ndarray | None:
        """Return the output whose value each entry of the residual prescribes, if it does."""
        return None


class Condition(AbstractCondition):
    """The condition `residual(u, z) = 0` at each point z of `region`.

    On `boundary.with_normals()`, the second argument is the pair (z, normal).
    """

    def __init__(self, region: Sampler, residual: Callable[[Field, Array], PyTree]) -> None:
        if not callable(residual):
            raise TypeError(f"residual must be a function residual(u, z), got {residual!r}.")
        self.data, self.residual = _require_region(region), residual

    @override
    def compute_residual(self, u: Field, sample: PyTree) -> PyTree:
        return self.residual(u, sample)


class Dirichlet(AbstractCondition):
    """The condition u = `value` on `region`.

    Args:
        region: Such as `domain.boundary` or `domain.initial`.
        value: A number, one number for each selected output, or a function of one point.
        component: The index or indices of the outputs to which it applies. The default is all.
    """

    def __init__(self, region: Sampler, value: Value, component: Component = None) -> None:
        self.data, self.value, self.component = _require_region(region), value, component

    @override
    def compute_residual(self, u: Field, sample: PyTree) -> Array:
        return _subtract_value(_select(u(sample), self.component), self.value, sample)

    @override
    def get_prescribed_outputs(self, output_count: int) -> np.ndarray:
        return _get_indices(self.component, output_count).ravel()


class Robin(AbstractCondition):
    """The condition `alpha`·u + `beta`·∂u/∂n = `value`, with the outward normal n of `region`.

    `alpha` and `beta` are numbers or functions of one point. See `Dirichlet` for the others.
    """

    def __init__(
        self,
        region: Boundary,
        value: Value,
        component: Component = None,
        *,
        alpha: Value = 1.0,
        beta: Value = 1.0,
    ) -> None:
        if not hasattr(_require_region(region), "with_normals"):
            raise TypeError(
                f"{type(self).__name__} needs a region with normals, such as domain.boundary, "
                f"got {region!r}. Use Condition for other regions."
            )
        self.data, self.value, self.component = region.with_normals(), value, component
        self.alpha, self.beta = alpha, beta

    @override
    def compute_residual(self, u: Field, sample: PyTree) -> Array:
        z, normal = sample
        value, derivative = jax.jvp(lambda z: _select(u(z), self.component), (z,), (normal,))
        total = _evaluate(self.alpha, z) * value + _evaluate(self.beta, z) * derivative
        return _subtract_value(total, self.value, z)


class Neumann(Robin):
    """The condition ∂u/∂n = `value`, for the outward normal n. The arguments are `Dirichlet`'s."""

    def __init__(self, region: Boundary, value: Value, component: Component = None) -> None:
        super().__init__(region, value, component, alpha=0.0)


class Observations(AbstractCondition):
    """Measurements of the solution.

    Args:
        points: An array of shape (count, dimension).
        values: One row for each point, with an entry for each selected output.
        noise: Their standard deviation: a number, one for each point, or one for each value. The
            default is one unknown level, which is estimated from the misfit.
        component: The index or indices of the measured outputs. The default is all.
    """

    def __init__(
        self,
        points: ArrayLike,
        values: ArrayLike,
        noise: ArrayLike | None = None,
        *,
        component: Component = None,
    ) -> None:
        points, values = (
            np.asanyarray(read_array(array, f"Observations: {name}"), float)
            for name, array in (("points", points), ("values", values))
        )
        if points.ndim not in (1, 2) or values.ndim not in (1, 2) or len(points) != len(values):
            raise ValueError(
                "Observations needs points of shape (count, dimension) and one row of values for "
                f"each, got shapes {points.shape} and {values.shape}."
            )
        if not len(points):
            raise ValueError("Observations has no points. Give at least one, or omit it.")
        self.data = points.reshape(len(points), -1), values.reshape(len(values), -1)
        self.noise, self.component = noise, component

    @override
    def compute_residual(self, u: Field, sample: PyTree) -> Array:
        z, values = sample
        return _subtract_value(_select(u(z), self.component), lambda _: values, z)

    @override
    def get_prescribed_outputs(self, output_count: int) -> np.ndarray:
        return _get_indices(self.component, output_count).ravel()


def _require_region(region: object) -> Sampler:
    if not isinstance(region, Sampler):
        raise TypeError(
            "region must be a Sampler, such as domain.boundary or domain.interior, "
            f"got {region!r}. Fixed points belong in Observations."
        )
    return region


def _get_indices(component: Component, output_count: int) -> np.ndarray:
    indices = np.arange(output_count) if component is None else np.asarray(component)
    is_valid = indices.dtype.kind in "iu" and indices.ndim <= 1 and indices.size
    if not (is_valid and ((-output_count <= indices) & (indices < output_count)).all()):
        raise ValueError(
            f"component must index the {output_count} outputs, got {component!r}. "
            "For a system, give solve_pde its output_count."
        )
    return indices % output_count


def _select(outputs: Array, component: Component) -> Array:
    if component is None:
        return outputs
    return jnp.ravel(outputs)[_get_indices(component, outputs.size)]


def _evaluate(value: Value, z: Array) -> Array:
    return jnp.asarray(value(z) if callable(value) else value)


def _subtract_value(actual: Array, value: Value, z: Array) -> Array:
    expected = _evaluate(value, z)
    if not callable(value) and expected.ndim == 0:
        return actual - expected
    if expected.size != actual.size or expected.ndim > 1:
        raise ValueError(
            f"The condition's value has shape {expected.shape} at one point, but applies to "
            f"outputs of shape {actual.shape}. Give one entry for each, or select a component."
        )
    return actual - expected.reshape(actual.shape)
