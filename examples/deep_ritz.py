"""−Δu = f on the unit square, as the least value of the energy ∫ ½|∇u|² − fu."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

import orbigrad as og

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)


def init(*sizes):
    return [
        (rng.normal(size=(m, n)) / m**0.5, 0.1 * rng.normal(size=n))
        for m, n in itertools.pairwise(sizes)
    ]


def mlp(layers, x):
    for w, b in layers[:-1]:
        x = jnp.tanh(x @ w + b)
    return x @ layers[-1][0] + layers[-1][1]


def exact(x):
    return jnp.sin(jnp.pi * x).prod()


def u(params, x):  # zero on the edge by construction
    return 16 * (x * (1 - x)).prod() * mlp(params, 2 * x - 1)[0]


def energy(outputs, x):
    value, slope = outputs
    return slope @ slope / 2 - 2 * jnp.pi**2 * exact(x) * value


# The optimiser exploits any error of the quadrature, so this takes Gauss's and not random points.
nodes, weights = np.polynomial.legendre.leggauss(24)
problem = og.objective(
    jax.value_and_grad(u, 1),
    np.array(list(itertools.product((nodes + 1) / 2, repeat=2))),
    weights=np.outer(weights, weights).ravel(),
    loss=energy,
    metric=lambda outputs, x: jnp.array([0.0, 1.0, 1.0]),  # the energy's own curvature
)
result = og.fit(problem, init(2, 32, 1), steps=100)

fresh = rng.uniform(size=(1000, 2))
error = jnp.abs(jax.vmap(lambda x: u(result.params, x) - exact(x))(fresh)).max()
print(f"{result}\nLargest error: {error:.1e}")
