"""NIST's 54 small fits, by fit and by SciPy's least_squares with exact, compiled Jacobians.

ORBIGRAD_DATA=FOLDER python benchmarks/small.py [NAME ...]
"""

import functools
import os
import sys
import timeit
from pathlib import Path
from statistics import geometric_mean

import jax
import numpy as np
from scipy.optimize import least_squares
from timing import machine

import orbigrad as og

sys.path.append(str(Path(__file__).parent.parent / "tests"))
import nist

TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "max_nfev": 20_000}


def methods(found):
    def residual(b):
        return jax.vmap(found.residual, (None, 0, 0))(b, found.x, found.y)

    values, jacobian = jax.jit(residual), jax.jit(jax.jacfwd(residual))
    problem = og.squares(found.residual, found.x, found.y)

    def scipy(method, start):
        return least_squares(values, start, jacobian, method=method, **TIGHT).x

    return {
        "fit": lambda start: og.fit(problem, start).params,
        "trf": functools.partial(scipy, "trf"),
        "lm": functools.partial(scipy, "lm"),
    }


def main(names):
    print(machine())
    results = {}
    for name in names or sorted(nist.MODELS):
        found, line = nist.read(Path(os.environ["ORBIGRAD_DATA"]), name), f"{name:9}"
        for method, solve in methods(found).items():
            for start in found.starts:
                with np.errstate(all="ignore"):
                    digits = nist.digits(solve(start), found.certified)
                    took = min(timeit.repeat(functools.partial(solve, start), number=1, repeat=5))
                results.setdefault(method, []).append((took, digits))
                line += f" | {method} {1e3 * took:6.2f} ms {digits:4.1f}"
        print(line, flush=True)
    for method, rows in results.items():
        times, digits = np.array(rows).T
        ratios = times / np.array(results["fit"])[:, 0]
        print(
            f"{method}: {sum(digits >= 6)} with 6 digits, {1e3 * geometric_mean(times):.2f} ms in "
            f"the geometric mean, {geometric_mean(ratios):.2f} of fit's, "
            f"slower in {sum(ratios > 1)}"
        )


if __name__ == "__main__":
    main(sys.argv[1:])
