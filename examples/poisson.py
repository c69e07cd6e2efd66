"""Poisson's equation on a plate with a hole, whose edge has a prescribed flux."""

import jax
import jax.numpy as jnp
import numpy as np

import orbigrad as og
from orbigrad import pde

jax.config.update("jax_enable_x64", True)


def compute_exact(z):
    return jnp.sin(jnp.pi * z).prod(-1)


def equation(u, z):  # one point
    return og.laplacian(u)(z) + 2 * jnp.pi**2 * compute_exact(z)


def compute_flux(z):  # the outward normal points into the hole
    return jax.grad(compute_exact)(z) @ (0.5 - z) / 0.2


square = pde.Box([0, 0], [1, 1])
domain = square - pde.Ball([0.5, 0.5], 0.2)
hole = domain.boundary.select(lambda z: jnp.linalg.norm(z - 0.5) < 0.3)
conditions = [pde.Dirichlet(square.boundary, 0.0), pde.Neumann(hole, compute_flux)]
solution = pde.solve_pde(equation, domain, conditions, rtol=1e-7)

points = domain.interior.sample(np.random.default_rng(0), 1000)
error = jnp.abs(solution(points) - compute_exact(points)).max()
print(f"{solution}\nLargest error: {error:.1e}")
