"""The verdict on a candidate minimum: confirmed, escaped, or rejected with a reason."""

from typing import NamedTuple

import numpy as np

from orbigrad.core.params import Parameters
from orbigrad.training.config import TERMINATION
from orbigrad.training.convergence.candidate import Candidate
from orbigrad.training.convergence.insensitive import explain_insensitive
from orbigrad.training.convergence.saddle import Descent, escape_saddle, find_symmetric_entries
from orbigrad.training.convergence.unbounded import explain_unbounded


class Verdict(NamedTuple):
    """At most one field is set. If neither is, the candidate is confirmed."""

    restart_point: Parameters | None = None  # has a lower loss
    stall_reason: str | None = None


class Evidence(NamedTuple):
    """What the optimiser knows about the candidate without further evaluations."""

    loss: float
    reference_loss: float  # from early in the run; a lower bound on the size of the outputs
    is_exact: bool = False  # the residual is round-off error
    # max (G⁻¹)ᵢᵢ/pᵢ², if J has full rank and the undamped step is negligible. It only saves time.
    relative_variance: float = np.inf


@np.errstate(all="ignore")
def verify_minimum(candidate: Candidate, descend: Descent, evidence: Evidence) -> Verdict:
    """Verify a point of zero gradient. `descend` is run from perturbations of it."""
    if _is_sufficient(candidate, evidence) or _is_isolated_minimum(candidate, evidence):
        return Verdict()
    if (restart_point := escape_saddle(candidate, descend)) is not None:
        return Verdict(restart_point)
    return Verdict(stall_reason=_explain_rejection(candidate))


@np.errstate(all="ignore")
def explain_stall(candidate: Candidate) -> str | None:
    """Return the cause of a stall at a nonzero gradient, if one can be found."""
    if candidate.is_least_squares and candidate.is_network:
        return None  # a kink or round-off, which is not worth a compilation
    return _explain_rejection(candidate)


def _explain_rejection(candidate: Candidate) -> str | None:
    reason = explain_unbounded(candidate)
    return reason if reason or candidate.has_zero_residual else explain_insensitive(candidate)


def _is_sufficient(candidate: Candidate, evidence: Evidence) -> bool:
    """Whether `evidence` confirms the candidate, so that nothing needs to be compiled."""
    output_error = candidate.eps**2 * abs(evidence.reference_loss)
    is_regular = (
        evidence.relative_variance * output_error <= TERMINATION.max_relative_uncertainty**2
    )
    if not is_regular and candidate.is_least_squares and candidate.is_network:
        is_negligible = evidence.loss <= candidate.eps**1.25 * evidence.reference_loss
        is_regular = evidence.is_exact or is_negligible
    is_global = evidence.is_exact and candidate.is_least_squares
    return is_regular and (is_global or not find_symmetric_entries(candidate).any())


def _is_isolated_minimum(candidate: Candidate, evidence: Evidence) -> bool:
    """Whether J determines every entry, and descent has moved each one."""
    model, loss = candidate.model, evidence.loss
    if model.fisher is None:
        return False
    matrix, norms = model.normalise_fisher(candidate.decay)
    values, vectors = np.linalg.eigh(matrix)
    if not values[0] > 100 * model.eps:
        return False
    # Decay determines an entry also where the outputs do not.
    if candidate.decay and not (model.column_norms > model.eps**0.5 * norms).all():
        return False
    roundoff = candidate.residual_roundoff
    if not candidate.is_least_squares and roundoff > model.eps**0.25 * model.residual_norm:
        return False
    loss_error = roundoff * (model.residual_norm + roundoff)
    loss_error += model.eps * (abs(loss) + candidate.loss_unit)
    # A residual of zero is a global minimum, also for a symmetric start.
    is_global = candidate.is_least_squares and loss <= 16 * loss_error
    loss_error += model.eps**2 * abs(evidence.reference_loss)
    inverse = vectors / values @ vectors.T
    step = np.abs(inverse @ (model.gradient / norms))
    uncertainties = (step + np.sqrt(loss_error * inverse.diagonal())) / (
        norms * candidate.magnitudes
    )
    if not uncertainties.max() <= TERMINATION.max_relative_uncertainty:
        return False
    return is_global or not find_symmetric_entries(candidate).any()
