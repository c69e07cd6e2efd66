"""The QR solvers on the host, for a J whose singular values span 16 decades."""

from functools import partial

import numpy as np
from scipy.linalg import solve_triangular
from timing import machine, timed

from orbigrad.linalg.operator import DenseOperator
from orbigrad.linalg.qr import CholeskyQRSolver, QRSolver, TriangularQRSolver
from orbigrad.linalg.system import LinearSystem

SHAPES = [(256, 1200), (640, 1200), (1600, 2000), (8000, 1000)]
RELATIVE_DAMPING = 1e-22


def compare_solvers(shape, rng):
    values = np.logspace(0, -16, min(shape))
    left, right = (np.linalg.qr(rng.normal(size=(size, len(values))))[0] for size in shape)
    operator, vectors = DenseOperator(left * values @ right.T), min(left, right, key=len)
    system = LinearSystem(operator, np.zeros(shape[0]), None, *np.array([0, RELATIVE_DAMPING, 0]))
    for solver in (QRSolver(), CholeskyQRSolver(), TriangularQRSolver()):
        (factor, _, shift), _, seconds = timed(partial(solver.factorize, system), seconds=0.5)
        root = vectors * np.sqrt(values**2 + shift)
        is_inverse = not isinstance(solver, TriangularQRSolver)
        # An exact factor would make this matrix orthogonal.
        spectrum = np.linalg.svdvals(
            factor @ root if is_inverse else solve_triangular(factor, root, lower=True)
        )
        error = np.abs(spectrum - 1).max()
        print(f"{shape!s:14}{solver.description:28}{1e3 * seconds:7.1f} ms, error {error:.0e}")


if __name__ == "__main__":
    print(machine())
    for shape in SHAPES:
        compare_solvers(shape, np.random.default_rng(0))
