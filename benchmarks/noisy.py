"""Test error on noisy regression: fit beside exact damped and Moore–Penrose steps.

python benchmarks/noisy.py [SEEDS]
"""

import sys

import jax
import numpy as np
from scipy.stats import gmean
from timing import machine

import orbigrad as og
from orbigrad.demos.network import apply_scalar_mlp, compute_residual, init_layers

STEPS, NOISE = 20, 0.1
SHAPES = {
    "600 rows, 4-48-48-1": (600, (4, 48, 48, 1)),
    "2,000 rows, 4-22-22-1": (2000, (4, 22, 22, 1)),
}


def moved(params, step, length=1.0):
    return jax.tree.map(lambda p, s: p - length * s, params, step)


def by_fit(problem, params):
    path = []
    og.fit(problem, params, steps=STEPS, callback=lambda now: path.append(now.params))
    return path


def by_fit_on_all_rows(problem, params):
    """Exact damped steps under fit's own rule: any decay turns sampling and sketching off."""
    return by_fit(problem + og.decay(0.0), params)


def by_damping(problem, params):
    """Marquardt's rule, with his factor of 10."""
    path, damping = [params], 1.0
    while len(path) <= STEPS and damping < 1e6:
        trial = moved(path[-1], og.natural_gradient(problem, path[-1], og.Damped(damping)))
        better = problem.loss(trial) < problem.loss(path[-1])
        path, damping = path + [trial] * bool(better), damping * (0.1 if better else 10)
    return path


def by_moore_penrose(problem, params):
    """With the best step length of 1, 1/2, 1/4 and so on."""
    path = [params]
    for _ in range(STEPS):
        step = og.natural_gradient(problem, path[-1])
        path.append(min((moved(path[-1], step, 0.5**k) for k in range(30)), key=problem.loss))
    return path


def errors(method, rows, sizes, seed):
    """The least along the path, which early stopping would get, and the last."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows + 3000, 4))
    y = np.sin(3 * x[:, 0]) * x[:, 1] + x[:, 2] ** 2
    problem = og.squares(compute_residual, x[:rows], y[:rows] + NOISE * rng.normal(size=rows))
    path = method(problem, init_layers(sizes, rng))
    found = [
        np.sqrt(np.mean((apply_scalar_mlp(params, x[rows:]) - y[rows:]) ** 2)) for params in path
    ]
    return min(found), found[-1]


def main(seeds=12):
    print(f"{machine()}; test RMSE over {seeds} seeds, noise {NOISE}, {STEPS} steps")
    for name, shape in SHAPES.items():
        for method in (by_fit, by_fit_on_all_rows, by_damping, by_moore_penrose):
            least, last = gmean([errors(method, *shape, seed) for seed in range(seeds)])
            print(f"{name}, {method.__name__}: least {least:.4f}, last {last:.4f}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
