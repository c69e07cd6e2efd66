"""The sizes of the outputs and of the residuals, which make a run independent of its units."""

import jax
import numpy as np

from orbigrad.core.params import Parameters
from orbigrad.pde.system import EquationSystem

# All are heuristic. An amplitude has to be right within an order of magnitude only.
_MAX_ITERATIONS = 10
_AMPLITUDE_RTOL = 3.0
_NEGLIGIBLE_RATIO = 1e-3  # of the conditions' amplitude to the equation's, as from round-off
_ROUNDOFF_RATIO = 1e3  # times eps: a smaller relative change of a residual counts as none
_PROBE_COUNT, _PROBE_SIZE = 4, 1e-3


def scale_outputs(system: EquationSystem, point: Parameters) -> EquationSystem:
    """Center each output on its prescribed values, and size it to match the inhomogeneities."""
    offset, zeros = _compute_offset(system, point), np.zeros_like(system.scaling.amplitude)
    amplitudes = zeros.copy()
    system = system.with_scaling(system.scaling._replace(offset=offset, amplitude=zeros))
    condition_indices, outputs = range(1, len(system.terms)), range(len(offset))
    for output in outputs:
        amplitudes[output] = _match_amplitude(system, point, condition_indices, output, zeros)
    from_conditions = amplitudes.copy()
    # An output without data, such as a pressure, balances the terms of the others in the equation.
    for output in 2 * list(outputs) if len(outputs) > 1 else outputs:
        from_equation = _match_amplitude(system, point, range(1), output, amplitudes)
        if from_conditions[output] < _NEGLIGIBLE_RATIO * from_equation:
            amplitudes[output] = from_equation
    amplitudes = np.where(amplitudes > 0, amplitudes, np.where(offset != 0, np.abs(offset) / 4, 1))
    return system.with_scaling(system.scaling._replace(amplitude=_round_bits(amplitudes)))


def scale_residuals(system: EquationSystem, point: Parameters) -> EquationSystem:
    """Balance the entries of each vector residual, as `fit` balances whole terms."""
    rng, factors = np.random.default_rng(0), []
    for index, (term, residual) in enumerate(zip(system.terms, system.residuals, strict=True)):
        if term.sampler is None or len(residual.factors) == 1:
            factors.append(residual.factors)
            continue
        base, changes = system.compute_residuals(index, point), []
        for _ in range(_PROBE_COUNT):
            leaves = [np.asarray(x) + _PROBE_SIZE * rng.normal(size=x.shape) for x in point.leaves]
            leaves = [new.astype(old.dtype) for new, old in zip(leaves, point.leaves, strict=True)]
            moved = point.with_leaves(jax.device_put(leaves))
            changes.append(system.compute_residuals(index, moved) - base)
        sizes = _compute_rms(np.concatenate(changes))
        sizes = np.where(np.isfinite(sizes) & (sizes > 0), sizes, np.nan)
        factors.append(_round_bits(np.nan_to_num(np.fmax.reduce(sizes) / sizes, nan=1)))
    return system.with_factors(factors)


def find_free_constants(system: EquationSystem, point: Parameters) -> np.ndarray:
    """Return whether each output is determined only up to a constant, as a pressure often is."""
    scaling, indices = system.scaling, range(len(system.terms))
    bases = [system.compute_residuals(index, point) for index in indices]

    def is_invariant(shift: np.ndarray) -> bool:
        shifted = system.with_scaling(scaling._replace(offset=scaling.offset + shift))
        return all(np.array_equal(shifted.compute_residuals(i, point), bases[i]) for i in indices)

    return np.array(list(map(is_invariant, np.diag(scaling.amplitude))))


def _compute_offset(system: EquationSystem, point: Parameters) -> np.ndarray:
    zeros = np.zeros_like(system.scaling.offset)
    system = system.with_scaling(system.scaling._replace(offset=zeros, amplitude=zeros))
    sums, counts = zeros.copy(), zeros.copy()
    for index, condition in enumerate(system.conditions, 1):
        if (outputs := condition.get_prescribed_outputs(len(zeros))) is not None:
            np.add.at(sums, outputs, -system.compute_residuals(index, point).mean(0))
            np.add.at(counts, outputs, 1)
    return np.nan_to_num(sums / np.maximum(counts, 1), posinf=0, neginf=0)


def _match_amplitude(
    system: EquationSystem, point: Parameters, indices: range, output: int, others: np.ndarray
) -> float:
    """Return the amplitude at which one output changes the residuals by their size without it.

    Each condition has to be met, so the largest counts. Of the equations, the most sensitive does.
    """

    def compute_residuals(amplitude: float) -> list[np.ndarray]:
        amplitudes = np.where(np.arange(len(others)) == output, amplitude, others)
        scaled = system.with_scaling(system.scaling._replace(amplitude=amplitudes))
        return [scaled.compute_residuals(index, point) for index in indices]

    bases = compute_residuals(0)
    sizes = np.concatenate(list(map(_compute_rms, bases)))
    is_forced = np.isfinite(sizes) & (sizes > 0)
    if not is_forced.any():
        return 0.0
    roundoff = _ROUNDOFF_RATIO * np.finfo(point.dtype).eps
    is_equation = indices.start == 0
    # From too low a start, round-off would hide the change of the largest residual.
    guess = 1.0 if is_equation else float(sizes[is_forced].max())
    amplitude = max(abs(float(system.scaling.offset[output])), guess)
    for iteration in range(_MAX_ITERATIONS):
        pairs = zip(compute_residuals(amplitude), bases, strict=True)
        changes = np.concatenate([_compute_rms(new - base) for new, base in pairs])
        ratios = changes[is_forced] / sizes[is_forced]
        if not np.isfinite(ratios).all():  # outside the domain of the function
            amplitude *= roundoff**0.25
        elif not len(ratios := ratios[ratios > roundoff]):
            if iteration >= 2:  # no forced residual depends on this output
                return 0.0
            amplitude /= roundoff**0.5
        else:
            factor = 1 / (ratios.max() if is_equation else ratios.min())
            if 1 / _AMPLITUDE_RTOL < factor < _AMPLITUDE_RTOL:
                return amplitude * factor
            # The first correction is exact for a linear residual. Later ones must not oscillate.
            amplitude *= factor if iteration == 0 else factor**0.5
    return amplitude


def _compute_rms(rows: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.sqrt(np.mean(np.square(rows, dtype=float), 0))


def _round_bits(values: np.ndarray) -> np.ndarray:
    """Keep few bits, so that round-off on other hardware does not change a checkpoint's problem."""
    mantissas, exponents = np.frexp(values)
    return np.ldexp(np.round(16 * mantissas) / 16, exponents)
