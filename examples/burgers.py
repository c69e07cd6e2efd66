"""Burgers' equation uₜ + uuₓ = νuₓₓ, whose wave u(x, 0) = −sin πx steepens into a shock."""

import jax
import jax.numpy as jnp

from orbigrad import pde

jax.config.update("jax_enable_x64", True)


def equation(u, z):  # one point z = (x, t)
    u_x, u_t = jax.grad(u)(z)
    return u_t + u(z) * u_x - 0.01 / jnp.pi * pde.differentiate(u, axis=0, order=2)(z)


domain = pde.SpaceTime(pde.Box([-1], [1]), end_time=1.0)
conditions = [
    pde.Dirichlet(domain.initial, lambda z: -jnp.sin(jnp.pi * z[0])),
    pde.Dirichlet(domain.boundary, 0.0),
]
solution = pde.solve_pde(equation, domain, conditions, rtol=1e-4)

# The shock's steepest slope is −152.00516, at t = 1.6037/π (Basdevant and others, 1986).
slope = jax.grad(solution)(jnp.array([0, 1.6037 / jnp.pi]))[0]
error = abs(slope / -152.00516 - 1)
print(f"{solution}\nSteepest slope: {slope:.4f}, which is off by {error:.1e}")
