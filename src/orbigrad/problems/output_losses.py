"""An output loss maps one sample's outputs to a loss, and defines the metric on those outputs."""

import abc
from collections.abc import Callable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from orbigrad.core.staging import stage_function
from orbigrad.core.trees import Boxed, PyTree, box, concatenate, pytree_dataclass, ravel_real, split

Sample = tuple[PyTree, ...]

# Heuristic: a whitened residual above eps^-0.2 on a row below eps^0.2 makes the solve inaccurate.
_MAX_RESIDUAL_EXPONENT = -0.2


@pytree_dataclass
class Whitening:
    """One sample's metric WᵀW, and its gradient in the outputs as Wᵀ·residual + remainder.

    `root` is W, or its diagonal. `gradient_remainder` is the part of the gradient that would need
    an unbounded residual; see `has_bounded_residual`.
    """

    root: Array
    residual: Array
    gradient_remainder: Array | None = None

    def whiten(self, change: Array) -> Array:
        """Return W·change, for one sample or along leading sample axes."""
        if self.root.ndim == change.ndim:
            return self.root * change
        return (self.root @ change[..., None])[..., 0]

    def apply_transpose(self, rows: Array) -> Array:
        """Return Wᵀ·rows."""
        return self.root * rows if self.root.ndim == 1 else rows @ self.root

    def get_row(self, index: Array) -> Array:
        """Return a row of W, or `gradient_remainder` if `index` equals the row count."""
        if self.root.ndim == 1:
            row = jnp.where(jnp.arange(len(self.root)) == index, self.root, 0)
        else:
            row = self.root[jnp.minimum(index, len(self.root) - 1)]
        if self.gradient_remainder is None:
            return row
        return jnp.where(index == len(self.root), self.gradient_remainder, row)

    def scale(self, factor: Array) -> Whitening:
        """Return the whitening of the loss and the metric, both multiplied by `factor`."""
        factor = factor.astype(self.root.dtype)
        remainder = None if self.gradient_remainder is None else factor * self.gradient_remainder
        return Whitening(jnp.sqrt(factor) * self.root, jnp.sqrt(factor) * self.residual, remainder)


def has_bounded_residual(gradient: Array, root: Array) -> Array:
    """Return the mask of the entries at which `gradient / root` is safe to use as a residual."""
    limit = float(jnp.finfo(root.dtype).eps) ** _MAX_RESIDUAL_EXPONENT
    return (root * limit >= 1) | (jnp.abs(gradient) < limit * root)


def whiten_diagonal(gradient: Array, root: Array) -> Whitening:
    is_bounded = has_bounded_residual(gradient, root)
    residual = jnp.where(is_bounded, gradient, 0) / jnp.where(is_bounded, root, 1)
    return Whitening(root, residual, jnp.where(is_bounded, 0, gradient))


class OutputLoss(eqx.Module):
    loss_unit: ClassVar[float] = 0.0  # the natural size of one sample's loss, where it has one
    centred: ClassVar[bool] = False  # whether a change common to all samples has norm 0
    has_arbitrary_metric: ClassVar[bool] = False  # whether its scale is unrelated to the curvature
    is_least_squares: ClassVar[bool] = False  # whether the loss is half the squared residual
    learns_scale: ClassVar[bool] = False  # whether the outputs include the noise level
    has_known_noise: ClassVar[bool] = False  # whether the whitened residuals have unit variance
    has_frequency_weights: ClassVar[bool] = False  # whether weight w counts as w observations

    @abc.abstractmethod
    def loss(self, outputs: PyTree, sample: Sample) -> Array: ...

    @abc.abstractmethod
    def compute_whitening(self, outputs: PyTree, sample: Sample) -> Whitening: ...

    def stage(self, outputs: PyTree, sample: Sample) -> OutputLoss:
        """Return a copy with the user's functions traced for these abstract arguments."""
        return self

    def compute_gradient(self, outputs: PyTree, sample: Sample) -> Array:
        vector, unravel_outputs = ravel_real(outputs)
        return jax.grad(lambda v: self.loss(unravel_outputs(v), sample))(vector)

    def validate_sample(self, outputs: PyTree, sample: Sample) -> tuple[Array, str] | None:
        """Return whether `sample` is invalid for this loss, and the error message if it is."""
        return None

    def project_visible(self, changes: PyTree) -> PyTree:
        """Remove the components of the output `changes` under which the model is invariant."""
        return changes


class Squares(OutputLoss):
    is_least_squares: ClassVar[bool] = True

    def loss(self, outputs: PyTree, sample: Sample) -> Array:
        return jnp.sum(ravel_real(outputs)[0] ** 2) / 2

    def compute_whitening(self, outputs: PyTree, sample: Sample) -> Whitening:
        residual, _ = ravel_real(outputs)
        return Whitening(jnp.ones_like(residual), residual)


def _call_as_array(fn: Callable[..., ArrayLike], *args: PyTree) -> Array:
    return jnp.asarray(fn(*args))


class StandardizedSquares(Squares):
    """Squares of measurements, each divided by its standard deviation.

    If `noise` is None, it is the last item of the sample, so that subsampling indexes it too.
    """

    has_known_noise: ClassVar[bool] = True

    noise: Array | None

    def loss(self, outputs: PyTree, sample: Sample) -> Array:
        return jnp.sum(self.compute_whitening(outputs, sample).residual ** 2) / 2

    def compute_whitening(self, outputs: PyTree, sample: Sample) -> Whitening:
        residual, _ = ravel_real(outputs)
        noise = _broadcast_noise(sample[-1] if self.noise is None else self.noise, outputs)
        root = (1 / noise.astype(float)).astype(residual.dtype)
        return Whitening(root, root * residual)


def _broadcast_noise(noise: Array, outputs: PyTree) -> Array:
    """Return one standard deviation for each entry of `ravel_real(outputs)`."""
    leaves = jax.tree.leaves(outputs)
    sizes = [jnp.size(leaf) for leaf in leaves]
    row_count = len(ravel_real(outputs)[0])
    if noise.size in (1, row_count):
        return jnp.broadcast_to(noise.ravel(), (row_count,))
    if noise.size != sum(sizes):
        raise ValueError(
            f"noise has {noise.size} entries for a sample with {sum(sizes)} outputs. Give one "
            "number, or one for each sample, for each output, or for each sample and output."
        )
    # The real and imaginary parts of a complex output share its standard deviation.
    pieces = zip(split(noise.ravel(), sizes), leaves, strict=True)
    return concatenate(
        [jnp.tile(piece, 2) if jnp.iscomplexobj(leaf) else piece for piece, leaf in pieces]
    )


class Objective(OutputLoss):
    has_arbitrary_metric: ClassVar[bool] = True

    user_loss: Boxed
    user_metric: Boxed

    def stage(self, outputs: PyTree, sample: Sample) -> OutputLoss:
        def stage_boxed(fn: Boxed) -> Boxed:
            if fn.value is None:
                return fn
            return box(stage_function(_call_as_array, fn, (outputs, *sample), Objective))

        return Objective(stage_boxed(self.user_loss), stage_boxed(self.user_metric))

    def loss(self, outputs: PyTree, sample: Sample) -> Array:
        value = jnp.asarray(self.user_loss.value(outputs, *sample))
        if value.size != 1 or jnp.iscomplexobj(value):
            raise ValueError(
                f"loss must return a real scalar for one sample, got {value.dtype} of "
                f"shape {value.shape}. Sum over the outputs."
            )
        return value.reshape(())

    def compute_whitening(self, outputs: PyTree, sample: Sample) -> Whitening:
        gradient = self.compute_gradient(outputs, sample)
        if self.user_metric.value is None:
            return Whitening(jnp.ones_like(gradient), gradient)
        roots, eigenvectors = self._decompose_metric(outputs, sample)
        whitening = whiten_diagonal(
            gradient if eigenvectors is None else gradient @ eigenvectors, roots
        )
        if eigenvectors is None:
            return whitening
        assert whitening.gradient_remainder is not None
        return Whitening(
            roots[:, None] * eigenvectors.T,
            whitening.residual,
            eigenvectors @ whitening.gradient_remainder,
        )

    def validate_sample(self, outputs: PyTree, sample: Sample) -> tuple[Array, str] | None:
        if self.user_metric.value is None:
            return None
        roots, _ = self._decompose_metric(outputs, sample)
        return jnp.isnan(roots).any(), (
            "metric is not symmetric positive semi-definite. Return a matrix of the form "
            "AᵀA, or omit metric to use the Euclidean metric"
        )

    def _decompose_metric(self, outputs: PyTree, sample: Sample) -> tuple[Array, Array | None]:
        """Return the square roots of the metric's eigenvalues, and its eigenvectors.

        The roots are NaN for an invalid metric. The eigenvectors are None for a diagonal one.
        """
        vector, _ = ravel_real(outputs)
        size, eps = len(vector), float(jnp.finfo(vector.dtype).eps)
        user_metric: Callable[..., Array] = self.user_metric.value
        metric = jnp.asarray(user_metric(outputs, *sample), vector.dtype)
        if metric.shape in ((), (size,)):
            return jnp.sqrt(jnp.broadcast_to(metric, (size,))), None
        if metric.shape != (size, size):
            raise ValueError(
                f"metric returned shape {metric.shape} for a sample with {size} outputs. "
                f"Return a {size}×{size} matrix, its diagonal, or a scalar."
            )
        eigenvalues, eigenvectors = jnp.linalg.eigh(metric)
        max_eigenvalue = jnp.abs(eigenvalues).max()
        # A metric such as diag(p) − ppᵀ has the round-off error of terms far larger than itself.
        tolerance = eps**0.5 * max_eigenvalue + size * eps * (max_eigenvalue < 1) * (
            eigenvalues[-1] >= 0
        )
        is_valid = (eigenvalues[0] >= -tolerance) & (jnp.abs(metric - metric.T).max() <= tolerance)
        roots = jnp.sqrt(jnp.where(eigenvalues > size * eps * max_eigenvalue, eigenvalues, 0))
        return jnp.where(is_valid, roots, jnp.nan), eigenvectors
