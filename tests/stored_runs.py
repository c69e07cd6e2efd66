"""The `fit` calls behind tests/stored/checkpoint-VERSION-NAME.npz.

`python stored_runs.py VERSION NAME...` writes the files with the installed orbigrad, each with an
`-expected.npz` that holds the result of the call. Never regenerate the files of a released version.
"""

import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import orbigrad as og

STORED = Path(__file__).parent / "stored"
HISTORY_FIELDS = "loss", "seconds", "damping", "length", "route", "rows"
X = np.linspace(-1, 1, 30)
DECAY_Y = 2 * np.exp(-1.5 * X) + 0.05 * np.cos(40 * X)
NOISE = np.resize([0.01, 1.0], len(X))
COUNTS = np.arange(0, 3000, 100, dtype=np.int32)


def network_residual(params, x, y):
    hidden = x[None]
    for weights, bias in params[:-1]:
        hidden = jnp.tanh(hidden @ weights + bias)
    return (hidden @ params[-1][0] + params[-1][1])[0] - y


def decay_residual(params, x, y):
    return params["scale"] * jnp.exp(params["rate"] * x) - y


def cubic_residual(params, x, y):
    return params * x**3 - y


def draw_problem(key, step, params):
    x = jax.random.uniform(key, (30,), minval=-1)
    return og.squares(network_residual, x, jnp.sin(5 * x))


def make_network_run(sample_count, *widths, **options):
    rng, x = np.random.default_rng(0), np.linspace(-1, 1, sample_count)
    shapes = zip((1, *widths), (*widths, 1), strict=True)
    params = [(rng.normal(size=(m, n)) / m**0.5, 0.1 * rng.normal(size=n)) for m, n in shapes]
    y = np.sin(5 * x) + 0.01 * rng.normal(size=sample_count)
    return {"problem": og.squares(network_residual, x, y, **options), "params": params}


def make_decay_run(dtype=np.float64, y=DECAY_Y, **options):
    x, y = X.astype(np.finfo(dtype).dtype), y.astype(dtype)
    params = {"scale": np.array(1, dtype), "rate": np.array(0.5, dtype)}
    return {"problem": og.squares(decay_residual, x, y, **options), "params": params}


def make_redrawn_run():
    run = make_network_run(30, 10)
    return run | {"problem": draw_problem, "validation": run["problem"], "key": 3}


def draw_noisy_problem(key, step, params):
    x = jax.random.uniform(key, (30,), minval=-1)
    return og.squares(network_residual, x, jnp.sin(5 * x), noise=0.1)


def make_noisy_redrawn_run():
    validation = og.squares(network_residual, X, np.sin(5 * X), noise=NOISE)
    return make_redrawn_run() | {"problem": draw_noisy_problem, "validation": validation}


def make_integer_run():
    return {"problem": og.squares(cubic_residual, COUNTS, 2.0 * (1.0 * COUNTS) ** 3), "params": 1.0}


# Name: the arguments of `fit`, and the `steps` of the stored call.
RUNS = {
    "fixed": (lambda: make_network_run(30, 10), 3),
    "subsampled": (lambda: make_network_run(800, 27, 27), 2),
    "subsampled-all-rows": (lambda: make_network_run(800, 27, 27), 14),
    "redrawn-validation": (make_redrawn_run, 7),
    "batch-size": (lambda: make_network_run(30, 10) | {"batch_size": 20}, 5),
    "planned-minibatches": (lambda: make_network_run(3000, 20, 20) | {"memory": 8e6}, 3),
    "converged": (make_decay_run, 100),
    "float32": (lambda: make_decay_run(np.float32), 2),
    "complex": (lambda: make_decay_run(np.complex128, DECAY_Y * np.exp(0.5j * X)), 2),
    "noise": (lambda: make_decay_run(noise=NOISE), 100),
    "noise-redrawn": (make_noisy_redrawn_run, 5),
    "noise-batch-size": (lambda: make_network_run(30, 10, noise=0.1) | {"batch_size": 20}, 5),
    "integers": (make_integer_run, 100),
}


def write_run(version, name):
    make_arguments, steps = RUNS[name]
    path = STORED / f"checkpoint-{version}-{name}.npz"
    result = og.fit(**make_arguments(), steps=steps, checkpoint=path)
    history = {field: getattr(result.history, field) for field in HISTORY_FIELDS}
    np.savez_compressed(
        path.with_stem(f"{path.stem}-expected"),
        params=np.hstack([np.ravel(leaf) for leaf in jax.tree.leaves(result.params)]),
        status=result.status,
        **history,
    )
    print(name, result, result.history.rows)


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name in sys.argv[2:]:
        write_run(sys.argv[1], name)
