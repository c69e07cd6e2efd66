"""Steady Navier–Stokes flow behind a grid: a system for the velocity and the pressure."""

import jax
import jax.numpy as jnp
import numpy as np

import orbigrad as og
from orbigrad import pde

jax.config.update("jax_enable_x64", True)
VISCOSITY = 1 / 40
RATE = 1 / (2 * VISCOSITY) - np.sqrt(1 / (4 * VISCOSITY**2) + 4 * np.pi**2)


def compute_velocity(z):
    size, angle = jnp.exp(RATE * z[0]), 2 * jnp.pi * z[1]
    return jnp.array([1 - size * jnp.cos(angle), RATE / (2 * jnp.pi) * size * jnp.sin(angle)])


def equation(u, z):  # u(z) has the two velocities and the pressure
    gradients, friction = jax.jacfwd(u)(z), VISCOSITY * og.laplacian(u)(z)[:2]
    momentum = gradients[:2] @ u(z)[:2] + gradients[2] - friction
    return momentum, jnp.trace(gradients[:2])


domain = pde.Box([-0.5, -0.5], [1.0, 1.5])
conditions = [pde.Dirichlet(domain.boundary, compute_velocity, component=(0, 1))]
solution = pde.solve_pde(equation, domain, conditions, output_count=3, rtol=1e-4)

points = domain.interior.sample(np.random.default_rng(0), 1000)
error = jnp.abs(solution(points)[:, :2] - jax.vmap(compute_velocity)(points)).max()
print(f"{solution}\nLargest error of the velocity: {error:.1e}")
