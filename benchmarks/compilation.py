"""The time spent tracing and compiling. Each case runs in a new process.

python benchmarks/compilation.py [CASE ...]

PYTHONPATH can select another version of orbigrad. For 0.4.0, copy `demos/network.py` into it.
"""

import subprocess
import sys
import time
from statistics import median

import jax
import jax.numpy as jnp
import numpy as np
import pdes
import psutil
from jax.flatten_util import ravel_pytree
from timing import Stopwatch, machine

import orbigrad as og

RNG = np.random.default_rng(0)


def time_fit(problem, params, **options):
    with Stopwatch() as watch:
        result = og.fit(problem, params, **options)
    return watch, result


def run_by_hand():
    """One plain Levenberg–Marquardt step of poisson2: vmap(grad), JJᵀ and Cholesky."""
    problem, params, _ = pdes.draw("poisson2", 0)
    vector, unravel = ravel_pytree(params)

    def compute_rows(fn, vector, data):
        def residual(vector, sample):
            return jnp.ravel(fn(unravel(vector), *sample))[0]

        return jax.vmap(jax.value_and_grad(residual), (None, 0))(vector, data)

    @jax.jit
    def step(vector, damping, interior, edge):
        parts = (
            compute_rows(pdes.poisson2, vector, interior),
            compute_rows(pdes.boundary, vector, edge),
        )
        residual, jacobian = map(jnp.concatenate, zip(*parts, strict=True))
        gram = jacobian @ jacobian.T + damping * jnp.eye(len(residual))
        dual = jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(gram), residual)
        return vector - dual @ jacobian

    with Stopwatch() as watch:
        step(vector, 1e-3, *(term.data for term in problem.terms)).block_until_ready()
    return watch.compiling, watch.cold


def run_poisson2():
    problem, params, compute_error = pdes.draw("poisson2", 0)
    compute_error(params)
    watch, _ = time_fit(problem, params, callback=lambda now: compute_error(now.params) <= 1e-9)
    return watch.compiling, watch.cold


def create_decay_problem(length):
    t = np.linspace(0, 4, length)
    y = 3 * np.exp(-0.7 * t) + 0.01 * RNG.normal(size=length)
    return og.squares(lambda p, t, y: p[0] * jnp.exp(-p[1] * t) - y, t, y)


def fit_lengths(lengths):
    with Stopwatch() as watch:
        for length in lengths:
            og.fit(create_decay_problem(length), np.ones(2))
    return watch.compiling, watch.cold


def run_thousand():
    """Returns the megabytes and the memory mappings that 1,000 fits of new lengths add."""
    fit_lengths([41])
    process = psutil.Process()
    memory, mapping_count = process.memory_info().rss, len(process.memory_maps(grouped=False))
    fit_lengths(range(42, 1042))
    added_mappings = len(process.memory_maps(grouped=False)) - mapping_count
    return (process.memory_info().rss - memory) / 1e6, added_mappings


def run_new_lambda():
    fit_lengths([41])
    return fit_lengths([41])


def run_layers(count):
    def residual(params, x, y):
        for weight, bias in params:
            x = x + 0.1 * jnp.tanh(x @ weight + bias)
        return x[0] - y

    params = [(RNG.normal(size=(8, 8)) / 8, np.zeros(8)) for _ in range(count)]
    x = RNG.normal(size=(200, 8))
    watch, _ = time_fit(og.squares(residual, x, np.sin(x[:, 1])), params, steps=1)
    return watch.compiling, watch.cold


def run_leaves(count):
    def residual(params, x, y):
        return jnp.cos(jnp.arange(count) * x) @ jnp.tanh(jnp.stack(list(params.values()))) - y

    x, params = np.linspace(0, 3, 600), {f"p{i:03}": 0.01 for i in range(count)}
    watch, _ = time_fit(og.squares(residual, x, np.exp(-x)), params, steps=1)
    return watch.compiling, watch.cold


def run_terms(count, is_shared=True):
    def residual(params, x, y):
        return jnp.tanh(x * params[0] + params[1]) @ params[2] - y

    def create_term(index):
        x = RNG.normal(size=10 + index)
        fn = residual if is_shared else lambda params, x, y: residual(params, x + index + 1, y)
        return og.squares(fn, x, np.sin(x))

    watch, _ = time_fit(sum(map(create_term, range(count))), list(RNG.normal(size=(3, 8))), steps=1)
    return watch.compiling, watch.cold


def run_timeout(seconds):
    """Returns the overrun of `seconds`, and the time of the longest step."""
    problem, params, _ = pdes.draw("poisson5", 0)
    start = time.perf_counter()
    result = og.fit(problem, params, seconds=seconds)
    return time.perf_counter() - start - seconds, np.diff(result.history.seconds).max(initial=0)


CASES = {
    "by-hand": run_by_hand,
    "poisson2": run_poisson2,
    "one-length": lambda: fit_lengths([41]),
    "twelve-lengths": lambda: fit_lengths(range(41, 53)),
    "new-lambda": run_new_lambda,
    **{f"layers-{n}": lambda n=n: run_layers(n) for n in (4, 40)},
    **{f"leaves-{n}": lambda n=n: run_leaves(n) for n in (50, 500)},
    **{f"terms-{n}": lambda n=n: run_terms(n) for n in (5, 50)},
    **{f"distinct-terms-{n}": lambda n=n: run_terms(n, False) for n in (5, 50)},
    "timeout-5": lambda: run_timeout(5),
    "thousand": run_thousand,
}
LABELS = {"timeout-5": ("s overrun", "s longest step"), "thousand": ("MB", "mappings")}


def main(names):
    print(machine())
    for name in names or CASES:
        command = [sys.executable, __file__, "--worker", name]
        repeat_count = 3 if name in ("by-hand", "poisson2") else 1
        runs = [subprocess.check_output(command, text=True).split() for _ in range(repeat_count)]
        values = (median(map(float, column)) for column in zip(*runs, strict=True))
        labels = LABELS.get(name, ("s compiling", "s in all"))
        pairs = zip(values, labels, strict=True)
        print(f"{name:18}", ", ".join(f"{value:.2f} {label}" for value, label in pairs), flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--worker"]:
        og.fit  # noqa: B018 (resolves the lazy import before the clock starts)
        print(*CASES[sys.argv[2]]())
    else:
        main(sys.argv[1:])
