"""Find the diffusivity κ in uₜ = κuₓₓ from noisy temperatures, with no initial condition."""

import jax
import numpy as np

from orbigrad import pde

jax.config.update("jax_enable_x64", True)
DIFFUSIVITY, NOISE = 0.25, 0.01


def equation(u, z, diffusivity):
    return pde.differentiate(u, axis=1)(z) - diffusivity * pde.differentiate(u, axis=0, order=2)(z)


rng = np.random.default_rng(0)
x, t = (points := rng.uniform(size=(150, 2))).T
measured = np.exp(-DIFFUSIVITY * np.pi**2 * t) * np.sin(np.pi * x) + NOISE * rng.normal(size=150)

domain = pde.SpaceTime(pde.Box([0], [1]), end_time=1.0)
conditions = [pde.Dirichlet(domain.boundary, 0.0), pde.Observations(points, measured, NOISE)]
solution = pde.solve_pde(equation, domain, conditions, coefficients=1.0)

error = abs(solution.coefficients - DIFFUSIVITY) / solution.standard_errors
print(f"{solution}\nDiffusivity: {solution.coefficients:.4f} ± {solution.standard_errors:.4f}")
print(f"That is {error:.1f} standard errors from the true value.")
