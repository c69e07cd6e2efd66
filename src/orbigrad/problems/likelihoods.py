"""Negative log-likelihoods with their exact Fisher metric.

Each takes `fn(params, x)`, the inputs `x` and the observations `y`, and `weights`, `name` and
`reduction` as `squares` does. A sample may hold several independent observations.
"""

import math
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import softplus
from jax.scipy.special import gammaln
from jax.typing import ArrayLike

from orbigrad.core.conversion import read_array
from orbigrad.core.trees import PyTree
from orbigrad.problems.output_losses import (
    OutputLoss,
    Sample,
    Whitening,
    has_bounded_residual,
    whiten_diagonal,
)
from orbigrad.problems.problem import Problem, Reduction, create_problem, get_term_name
from orbigrad.problems.validation import Domain

_PROBABILITY_SUM_TOLERANCE = 1e-4  # heuristic: admits float32 round-off in class probabilities


class Likelihood(OutputLoss):
    """An output loss whose sample is (x, y), and whose observations have a known noise model."""

    loss_unit: ClassVar[float] = 1.0
    has_known_noise: ClassVar[bool] = True
    has_frequency_weights: ClassVar[bool] = True


def _get_observations(sample: Sample) -> Array:
    _, y = sample
    return y


def _ravel_matching(outputs: PyTree, observed: Array, expected: str) -> tuple[Array, Array]:
    """Return both as vectors. Their shapes may differ only by axes of length 1."""
    if not isinstance(outputs, Array) or outputs.squeeze().shape != observed.squeeze().shape:
        raise ValueError(
            f"fn must return {expected} for each entry of a sample's y, which has shape "
            f"{observed.shape}, but it returned {jax.tree.map(jnp.shape, outputs)}."
        )
    return outputs.ravel(), observed.ravel().astype(outputs.dtype)


class Bernoulli(Likelihood):
    def loss(self, outputs: PyTree, sample: Sample) -> Array:
        logit, y = _ravel_matching(outputs, _get_observations(sample), "one logit")
        return jnp.sum(y * softplus(-logit) + (1 - y) * softplus(logit))

    def compute_whitening(self, outputs: PyTree, sample: Sample) -> Whitening:
        logit, _ = _ravel_matching(outputs, _get_observations(sample), "one logit")
        root = jnp.exp(-(softplus(logit) + softplus(-logit)) / 2)
        return whiten_diagonal(self.compute_gradient(outputs, sample), root)


class Poisson(Likelihood):
    def loss(self, outputs: PyTree, sample: Sample) -> Array:
        log_rate, y = _ravel_matching(outputs, _get_observations(sample), "one log rate")
        return jnp.sum(jnp.exp(log_rate) - y * log_rate + gammaln(y + 1))

    def compute_whitening(self, outputs: PyTree, sample: Sample) -> Whitening:
        log_rate, _ = _ravel_matching(outputs, _get_observations(sample), "one log rate")
        return whiten_diagonal(self.compute_gradient(outputs, sample), jnp.exp(log_rate / 2))


class Gaussian(Likelihood):
    learns_scale: ClassVar[bool] = True

    def _standardize_errors(self, outputs: PyTree, sample: Sample) -> tuple[Array, Array, Array]:
        """Return each observation's standardised error and log σ, and log σ before broadcasting."""
        is_pair = isinstance(outputs, tuple | list) and len(outputs) == 2
        if not is_pair and getattr(outputs, "shape", ())[:1] != (2,):
            raise ValueError(
                "fn must return the pair (mean, log deviation), but it returned "
                f"{jax.tree.map(jnp.shape, outputs)}."
            )
        mean, raw_log_sigma = map(jnp.asarray, outputs)
        mean, y = _ravel_matching(mean, _get_observations(sample), "one mean")
        if raw_log_sigma.size != 1:
            _ravel_matching(
                raw_log_sigma, _get_observations(sample), "a scalar log deviation, or one"
            )
        log_sigma = jnp.broadcast_to(raw_log_sigma.ravel(), mean.shape)
        return (mean - y) * jnp.exp(-log_sigma), log_sigma, raw_log_sigma.ravel()

    def loss(self, outputs: PyTree, sample: Sample) -> Array:
        errors, log_sigma, _ = self._standardize_errors(outputs, sample)
        return jnp.sum(errors**2 / 2 + log_sigma + math.log(2 * math.pi) / 2)

    def compute_whitening(self, outputs: PyTree, sample: Sample) -> Whitening:
        errors, log_sigma, raw_log_sigma = self._standardize_errors(outputs, sample)
        root = jnp.full_like(raw_log_sigma, math.sqrt(2 * len(log_sigma) / len(raw_log_sigma)))
        log_sigma_gradient = (1 - errors**2).reshape(len(raw_log_sigma), -1).sum(1)
        return Whitening(
            jnp.append(jnp.exp(-log_sigma), root), jnp.append(errors, log_sigma_gradient / root)
        )


class Categorical(Likelihood):
    def _get_logits_and_target(self, outputs: PyTree, sample: Sample) -> tuple[Array, Array]:
        """Return the logits and the target probabilities, with one row for each observation."""
        y, shape = _get_observations(sample), getattr(outputs, "shape", ())
        if not shape or shape[-1] < 2:
            raise ValueError(
                "fn must return an array with a logit for each of at least two classes on its "
                f"last axis, but it returned {jax.tree.map(jnp.shape, outputs)}. "
                "For a single logit, use bernoulli."
            )
        logits = outputs.reshape(-1, shape[-1])
        if y.shape == shape:
            target = y.reshape(logits.shape).astype(logits.dtype)
            is_valid = jnp.abs(target.sum(1) - 1) < _PROBABILITY_SUM_TOLERANCE
        else:
            # In the dtype of bfloat16 logits, labels above 256 would round to other classes.
            _, labels = _ravel_matching(outputs[..., 0].astype(float), y, "one vector of logits")
            classes = jnp.arange(shape[-1], dtype=labels.dtype)
            target = (labels[:, None] == classes).astype(logits.dtype)
            is_valid = target.any(1)
        return logits, jnp.where(is_valid[:, None], target, jnp.nan)

    def loss(self, outputs: PyTree, sample: Sample) -> Array:
        logits, target = self._get_logits_and_target(outputs, sample)
        negative_log_prob = -jax.vmap(_log_softmax)(logits)
        return jnp.sum(target * jnp.where(target == 0, 0, negative_log_prob))

    def compute_whitening(self, outputs: PyTree, sample: Sample) -> Whitening:
        whitenings = jax.vmap(_whiten_softmax)(*self._get_logits_and_target(outputs, sample))
        count, row_count, class_count = whitenings.root.shape
        blocks = (
            jnp.eye(count, dtype=whitenings.root.dtype)[:, None, :, None]
            * whitenings.root[:, :, None]
        )
        assert whitenings.gradient_remainder is not None
        root = blocks.reshape(count * row_count, count * class_count)
        return Whitening(root, whitenings.residual.ravel(), whitenings.gradient_remainder.ravel())

    def project_visible(self, changes: PyTree) -> PyTree:
        return changes - changes.mean(-1, keepdims=True)

    def validate_sample(self, outputs: PyTree, sample: Sample) -> tuple[Array, str]:
        _, target = self._get_logits_and_target(outputs, sample)
        return jnp.isnan(target).any(), (
            f"y is out of range. With {outputs.shape[-1]} logits, give an integer from 0 to "
            f"{outputs.shape[-1] - 1}, or as many probabilities that sum to 1"
        )


def _log_softmax(logits: Array) -> Array:
    """Return log-probabilities, with full relative precision for a probability near 1."""
    is_max = jnp.arange(len(logits)) == jnp.argmax(logits)
    shifted = logits - jnp.sum(jnp.where(is_max, logits, 0))
    return shifted - jnp.log1p(jnp.sum(jnp.where(is_max, 0, jnp.exp(shifted))))


def _whiten_softmax(logits: Array, target: Array) -> Whitening:
    """Return C − 1 rows W with WᵀW = diag(p) − ppᵀ.

    With q = √p, the metric is diag(q)(I − qqᵀ)diag(q). The reflection that maps q to the axis of
    the likeliest class j makes row j zero, and row i equal to qᵢ(eᵢ − (p + qⱼeⱼ)/(1 + qⱼ)).
    """
    roots, max_index = jnp.exp(_log_softmax(logits) / 2), jnp.argmax(logits)
    other_indices = jnp.arange(len(logits) - 1)
    other_indices += other_indices >= max_index
    identity = jnp.eye(len(logits), dtype=logits.dtype)
    centre = (roots**2 + roots[max_index] * identity[max_index]) / (1 + roots[max_index])
    root, gradient = roots[other_indices], (roots**2 - target)[other_indices]
    is_bounded = has_bounded_residual(gradient, root)
    # Both parts of the gradient sum to zero, which gives their entries at j without cancellation.
    bounded, unbounded = jnp.where(is_bounded, gradient, 0), jnp.where(is_bounded, 0, gradient)
    residual = bounded / jnp.where(is_bounded, root, 1)
    residual += root * bounded.sum() / (roots[max_index] * (1 + roots[max_index]))
    remainder = unbounded @ (identity[other_indices] - identity[max_index])
    return Whitening(root[:, None] * (identity[other_indices] - centre), residual, remainder)


def _create_likelihood_problem(
    output_loss: Likelihood,
    fn: Callable[..., PyTree],
    x: PyTree,
    y: ArrayLike,
    weights: ArrayLike | None,
    name: str | None,
    reduction: Reduction,
    domain: Domain | None = None,
) -> Problem:
    name = get_term_name(fn, name, type(output_loss))
    arguments = {"x": x, "y": read_array(y, f"Term {name!r}: y")}
    domains = None if domain is None else {"y": domain}
    return create_problem(fn, output_loss, arguments, 1, weights, name, reduction, domains)


def categorical(
    fn: Callable[..., Array],
    x: PyTree,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    name: str | None = None,
    reduction: Reduction = "mean",
) -> Problem:
    """Softmax cross-entropy. `fn` gives logits, and `y` holds labels or class probabilities."""
    advice = "Labels must be non-negative integers, and probabilities must be non-negative."
    domain = Domain(lambda y: y >= 0, advice)
    return _create_likelihood_problem(Categorical(), fn, x, y, weights, name, reduction, domain)


def bernoulli(
    fn: Callable[..., Array],
    x: PyTree,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    name: str | None = None,
    reduction: Reduction = "mean",
) -> Problem:
    """Binary cross-entropy. `fn` gives a logit, and `y` is 0, 1 or a probability."""
    advice = "Labels lie in [0, 1]. Recode −1 and 1 as 0 and 1."
    domain = Domain(lambda y: (y >= 0) & (y <= 1), advice)
    return _create_likelihood_problem(Bernoulli(), fn, x, y, weights, name, reduction, domain)


def poisson(
    fn: Callable[..., Array],
    x: PyTree,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    name: str | None = None,
    reduction: Reduction = "mean",
) -> Problem:
    """The Poisson likelihood, log(y!) included. `fn` gives a log rate, and `y` holds counts."""
    domain = Domain(lambda y: y >= 0, "Counts cannot be negative.")
    return _create_likelihood_problem(Poisson(), fn, x, y, weights, name, reduction, domain)


def gaussian(
    fn: Callable[..., PyTree],
    x: PyTree,
    y: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    name: str | None = None,
    reduction: Reduction = "mean",
) -> Problem:
    """The normal likelihood, ½·log(2π) included. `fn` gives the pair (mean, log deviation)."""
    return _create_likelihood_problem(Gaussian(), fn, x, y, weights, name, reduction)
