"""Variational Monte Carlo: the energy gradient, and the quantum geometric tensor as its metric."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from orbigrad.core.conversion import read_array
from orbigrad.core.trees import PyTree, is_nested_numbers, ravel_real
from orbigrad.problems.output_losses import OutputLoss, Sample, Whitening
from orbigrad.problems.problem import Problem, Reduction, create_problem


class Energy(OutputLoss):
    """A sample is (configuration, local energy, its deviation from the mean)."""

    centred: ClassVar[bool] = True

    def loss(self, outputs: PyTree, sample: Sample) -> Array:
        """Return the local energy, with the derivative of the mean energy."""
        _, local_energy, _ = sample
        vector, _ = ravel_real(outputs)
        force = self.compute_whitening(outputs, sample).residual
        return local_energy.real + force @ (vector - lax.stop_gradient(vector))

    def compute_whitening(self, outputs: PyTree, sample: Sample) -> Whitening:
        if not isinstance(outputs, Array) or outputs.size != 1:
            raise ValueError(
                "log_psi must return one number for one sample, but it returned "
                f"{jax.tree.map(jnp.shape, outputs)}. Samples span the axes of local_energies."
            )
        vector, _ = ravel_real(outputs)
        _, _, deviation = sample
        force = 2 * jnp.stack([deviation.real, deviation.imag])[: len(vector)]
        return Whitening(jnp.ones_like(vector), force.astype(vector.dtype))

    def project_visible(self, changes: PyTree) -> PyTree:
        return changes - changes.mean(0)


def vmc(
    log_psi: Callable[..., Array],
    samples: PyTree,
    local_energies: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    name: str | None = None,
    reduction: Reduction = "mean",
) -> Problem:
    """The energy of a wave function, for stochastic reconfiguration (SR, minSR).

    With O the centred derivatives of log ψ, the gradient is 2·Re⟨Ō·(E − ⟨E⟩)⟩ and the metric is
    Re⟨ŌOᵀ⟩, as in NetKet. The loss is the mean local energy, independent of the params.

    Args:
        log_psi: `log_psi(params, sample)`, one real or complex number.
        samples: Drawn from |ψ|². Their first axes are those of `local_energies`.
        local_energies: One for each sample.
        weights: Shaped like `local_energies`, for samples from another distribution.
        name: As in `squares`, like `reduction`.
    """
    term_name = name or "energy"
    energies = read_array(local_energies, f"Term {term_name!r}: local_energies")

    def flatten_samples(label: str, leaf: ArrayLike) -> ArrayLike:
        array = read_array(leaf, f"Term {term_name!r}: {label}")
        if array.shape[: energies.ndim] != energies.shape:
            raise ValueError(
                f"Term {term_name!r}: {label} has shape {array.shape}, which does not begin "
                f"with that of local_energies, {energies.shape}. "
                "Give one local energy for each sample."
            )
        return array.reshape(energies.size, *array.shape[energies.ndim :])

    samples = jax.tree.map(partial(flatten_samples, "samples"), samples, is_leaf=is_nested_numbers)
    weights = None if weights is None else flatten_samples("weights", weights)
    arguments = {"samples": samples, "local_energies": energies.ravel()}
    (term,) = create_problem(log_psi, Energy(), arguments, 1, weights, term_name, reduction).terms
    # The mean needs the validated weights, which are 0 for masked samples.
    _, values = term.data
    included = values if term.weights is None else jnp.where(term.weights == 0, 0, values)
    deviations = values - jnp.average(included, weights=term.weights)
    return Problem((dataclasses.replace(term, data=(*term.data, deviations)),))


def require_trial_loss(problem: Problem, caller: str) -> None:
    if any(isinstance(term.output_loss, Energy) for term in problem.terms):
        raise TypeError(
            f"{caller} evaluates the loss at trial params, but the samples of a vmc problem are "
            "valid only at the current params. Use natural_gradient or scale_by_inverse_fisher "
            "with a learning rate, or orbigrad.netket.VMC_SR."
        )
