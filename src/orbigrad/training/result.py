"""The callback argument and the return value of `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from jax import Array

from orbigrad.core.params import Parameters
from orbigrad.core.trees import PyTree

Status = Literal["converged", "stalled", "max_steps", "timeout", "stopped", "interrupted", "failed"]


@dataclass(frozen=True)
class Progress:
    """The state after a step: `step` (from 1), `loss`, `seconds` since the call, and `params`."""

    step: int
    loss: float
    seconds: float
    _point: Parameters = field(repr=False)
    _leaves: Sequence[Array] = field(repr=False)

    @property
    def params(self) -> PyTree:
        return self._point.with_leaves(self._leaves).to_tree()


@dataclass(frozen=True, repr=False)
class History:
    """One entry for each step, as NumPy arrays.

    Attributes:
        loss: The loss after the step: on all samples, or on the next draw of a problem function.
        losses: Each term's contribution to `loss`, by name.
        seconds: The time since `fit` was called.
        damping: The λ of (G + λI)⁻¹∇L.
        length: The step size, as a fraction of that step. It is 0 for an escape from a saddle.
        route: "cholesky", or "qr" or "sketch" where Cholesky was not accurate enough.
        rows: The number of rows of J from which the step was computed.
        validation: The loss of `fit`'s `validation` after the step, or None without one.
    """

    loss: np.ndarray
    losses: dict[str, np.ndarray]
    seconds: np.ndarray
    damping: np.ndarray
    length: np.ndarray
    route: np.ndarray
    rows: np.ndarray
    validation: np.ndarray | None

    def __len__(self) -> int:
        return len(self.loss)

    def __repr__(self) -> str:
        return f"History({len(self)} steps of {', '.join(self.__dataclass_fields__)})"


@dataclass(frozen=True, repr=False)
class FitResult:
    """The outcome of `fit`.

    Attributes:
        params: The params with the lowest evaluated loss, or the lowest validation loss. They
            have the structure of the initial params.
        loss: The loss at `params`.
        steps: The number of steps taken, including those restored from a checkpoint.
        status: The termination status.
        reason: A sentence that explains `status`.
        seconds: The wall time, including compilation.
        history: The loss, time, damping and route of each step.
    """

    params: PyTree
    loss: float
    steps: int
    status: Status
    reason: str
    seconds: float
    history: History
    _damping: float = field(repr=False)  # the initial damping of a `fit` that resumes from here
    _checkpoint_failure: str = field(default="", repr=False)  # the end of `reason`, if any

    def __repr__(self) -> str:
        return (
            f"{self.status}: loss {self.loss:.6g} after {self.steps:,} steps "
            f"in {self.seconds:.3g} s. {self.reason}"
        )
