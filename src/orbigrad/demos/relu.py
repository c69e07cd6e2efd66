"""The network of Jerray's ORBITADOR examples: f(w, x) = Σ aᵣ·relu(x·wᵣ)/√m, with only w trained."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from orbigrad.core.files import open_atomic
from orbigrad.dynamics import signals
from orbigrad.dynamics.forcing import Forcing
from orbigrad.dynamics.simulate import Run
from orbigrad.problems.problem import Problem, squares


def error(signs: Array, w: Array, x: Array, y: Array) -> Array:
    gate = w @ x
    # The slope at zero is 1, where jax.nn.relu has 0.
    return jnp.where(gate >= 0, gate, 0) @ signs / len(signs) ** 0.5 - y


def draw_data(n: int, m: int, d: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Inputs of unit length, standard normal targets, and the fixed signs a."""
    rng = np.random.default_rng([seed, 0])
    x = rng.normal(size=(n, d))
    return (
        x / np.linalg.norm(x, axis=1, keepdims=True),
        rng.normal(size=n),
        rng.choice([-1.0, 1.0], m),
    )


def draw_weights(m: int, d: int, seed: int) -> np.ndarray:
    return np.random.default_rng([seed, 1]).normal(size=(m, d))


def make_problem(x: np.ndarray, y: np.ndarray, signs: np.ndarray) -> Problem:
    return squares(Partial(error, signs), x, y, name="error", reduction="sum")


def make_forcing(
    amplitude: float, envelope: float = 10 * np.pi, carrier: float = 4 * np.pi
) -> Forcing:
    return Forcing(amplitude, signals.triangle(envelope), signals.cosine(carrier))


def save_path(run: Run, file: Path) -> None:
    """One row for each record: the time, the loss, the errors v and the weights w."""
    errors, weights = run.outputs["error"], run.path
    names = ["t", "loss", *(f"v{i + 1}" for i in range(errors.shape[1]))]
    names += [f"w{r + 1}_{j + 1}" for r, j in np.ndindex(weights.shape[1:])]
    rows = np.c_[run.times, run.losses, errors, weights.reshape(len(weights), -1)]
    with open_atomic(file) as stream:
        np.savetxt(stream, rows, "%.17g", ",", header=",".join(names), comments="")
