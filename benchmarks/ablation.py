"""Disable one heuristic of `fit` at a time, on two PDEs and on NIST's 54 fits.

ORBIGRAD_DATA=DIRECTORY python benchmarks/ablation.py [HEURISTIC ...]
"""

import math
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import geometric_mean
from unittest import mock

import numpy as np
import race
from timing import machine

import orbigrad as og
from orbigrad.linalg import selection
from orbigrad.training import config

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import nist

PDE_RUNS = [("poisson2", 1), ("heat", 2)]  # with their seeds
TARGET_ERROR, TIMEOUT = 1e-10, 10
ABLATIONS = {
    "none": (config.DAMPING, {}),
    "acceleration": (config.ACCELERATION, {"max_corrections": 0}),
    "anderson-mixing": (config.ACCELERATION, {"history_size": 1}),
    "denoising": (config.ACCELERATION, {"denoising_threshold_exponent": math.inf}),
    "backtracking": (config.DAMPING, {"acceptance_factors": config.DAMPING.acceptance_factors[:1]}),
    "polishing": (config.TERMINATION, {"min_contraction": 0}),
    "subsampling": (config.SUBSAMPLING, {"max_fraction": 0}),
    "sample-priorities": (config.SUBSAMPLING, {"uniform_priority": 1e9}),
    "sketching": (selection.CONFIG, {"min_sketch_rows": math.inf}),
}


def override_fields(settings, fields):
    """The configs are frozen singletons, so patch their dictionaries."""
    return mock.patch.dict(vars(settings), fields)


def format_pde_run(heuristic, name, seed):
    with override_fields(*ABLATIONS[heuristic]):
        seconds, _, error = race.by_fit(name, seed, TIMEOUT, TARGET_ERROR)[-1]
    return f"{name} {seconds:.1f} s" if error <= TARGET_ERROR else f"{name} only {error:.0e}"


def format_nist_runs(datasets):
    digits, step_counts = [], []
    # On the host, a changed config takes effect without a new compilation.
    with override_fields(config.EXECUTION, {"max_compiled_terms": 0}):
        for dataset in datasets:
            problem = og.squares(dataset.residual, dataset.x, dataset.y)
            for start in dataset.starts:
                result = og.fit(problem, start)
                digits.append(nist.digits(result.params, dataset.certified))
                step_counts.append(max(result.steps, 1))
    return (
        f"NIST: {np.sum(np.array(digits) >= 6)} with 6 digits, {np.mean(digits):.1f} digits, "
        f"{geometric_mean(step_counts):.1f} steps"
    )


def main(names):
    print(machine())
    datasets = [nist.read(Path(os.environ["ORBIGRAD_DATA"]), name) for name in sorted(nist.MODELS)]
    for name in names or ABLATIONS:
        with ProcessPoolExecutor(1) as pool:  # a new process has no cached plans
            cells = [pool.submit(format_pde_run, name, *run).result() for run in PDE_RUNS]
        with override_fields(*ABLATIONS[name]):
            cells.append(format_nist_runs(datasets))
        print(f"{name:18}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
