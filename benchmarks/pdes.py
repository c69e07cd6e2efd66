"""Seven PDEs with known solutions. Each gives residual functions, points and an error measure."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import orbigrad as og
from orbigrad.demos.network import apply_mlp, apply_scalar_mlp, init_layers


class Pde(NamedTuple):
    residual: Callable
    solution: Callable  # of many points, with a column for each output that has a condition
    low: tuple
    high: tuple
    sizes: tuple
    interior: int
    boundary: int
    evolves: bool = False  # the last coordinate is time, whose end has no condition
    redrawn: bool = False


def _curvatures(params, x):
    return jnp.diagonal(jax.hessian(apply_scalar_mlp, 1)(params, x))


def poisson2(params, x):
    return _curvatures(params, x).sum() + 2 * jnp.pi**2 * jnp.sin(jnp.pi * x).prod()


def heat(params, x):
    return jax.grad(apply_scalar_mlp, 1)(params, x)[1] - _curvatures(params, x)[0] / 4


def helmholtz(params, x):
    source = (1 - 17 * jnp.pi**2) * jnp.sin(jnp.pi * x[0]) * jnp.sin(4 * jnp.pi * x[1])
    return _curvatures(params, x).sum() + apply_scalar_mlp(params, x) - source


def poisson5(params, x):
    return _curvatures(params, x).sum() + jnp.pi**2 * jnp.cos(jnp.pi * x).sum()


def burgers(params, x):
    u, (u_x, u_t) = jax.value_and_grad(apply_scalar_mlp, 1)(params, x)
    return u_t + u * u_x - 0.01 / jnp.pi * _curvatures(params, x)[0]


def kovasznay(params, x):
    (u, v, _), slopes = apply_mlp(params, x), jax.jacfwd(apply_mlp, 1)(params, x)
    friction = og.laplacian(apply_mlp, 1)(params, x)[:2] / 40
    momentum = slopes[:2] @ jnp.array([u, v]) + slopes[2] - friction
    return jnp.append(momentum, jnp.trace(slopes))


def poisson10(params, x):
    return og.laplacian(apply_scalar_mlp, 1)(params, x)


def boundary(params, x, values):
    return apply_mlp(params, x)[: len(values)] - values


def _wake(x):
    rate = 20 - np.sqrt(400 + 4 * np.pi**2)
    size, angle = np.exp(rate * x[:, 0]), 2 * np.pi * x[:, 1]
    return np.stack([1 - size * np.cos(angle), rate / (2 * np.pi) * size * np.sin(angle)], 1)


def _cole_hopf(points, viscosity=0.01 / np.pi):
    nodes, weights = np.polynomial.hermite.hermgauss(200)
    y = np.pi * (points[:, :1] - np.sqrt(4 * viscosity * points[:, 1:]) * nodes)
    kernel = weights * np.exp(-np.cos(y) / (2 * np.pi * viscosity))
    return -(np.sin(y) * kernel).sum(1) / kernel.sum(1)


def _wave(x, axis, half_periods=1):
    return np.sin(half_periods * np.pi * x[:, axis])


def _cooling(x):
    return np.exp(-(np.pi**2) * x[:, 1] / 4) * _wave(x, 0)


_SQUARE, _SMALL = ((0, 0), (1, 1)), (2, 32, 32, 1)
PDES = {
    "poisson2": Pde(poisson2, lambda x: _wave(x, 0) * _wave(x, 1), *_SQUARE, _SMALL, 900, 120),
    "heat": Pde(heat, _cooling, *_SQUARE, _SMALL, 900, 120, evolves=True),
    "helmholtz": Pde(
        helmholtz, lambda x: _wave(x, 0) * _wave(x, 1, 4), (-1, -1), (1, 1), _SMALL, 2000, 400
    ),
    "poisson5": Pde(
        poisson5, lambda x: np.cos(np.pi * x).sum(1), (0,) * 5, (1,) * 5, (5, 32, 32, 1), 3000, 500
    ),
    "burgers": Pde(burgers, _cole_hopf, (-1, 0), (1, 1), (2, 20, 20, 20, 20, 1), 4000, 300, True),
    "kovasznay": Pde(
        kovasznay, _wake, (-0.5, -0.5), (1, 1.5), (2, 50, 50, 50, 50, 3), 400, 100, redrawn=True
    ),
    "poisson10": Pde(
        poisson10,
        lambda x: (x[:, ::2] * x[:, 1::2]).sum(1),
        (0,) * 10,
        (1,) * 10,
        (10, 256, 256, 128, 128, 1),
        3000,
        500,
    ),
}
HEADLINE = tuple(PDES)[:5]
PDES["poisson2-wide"] = PDES["poisson2"]._replace(sizes=(2, 128, 128, 128, 1))


def draw(name, seed):
    """The problem, starting params, and the relative L2 error on 3,000 fresh points.

    A problem with redrawn points is a function, as `fit` takes it.
    """
    pde, rng = PDES[name], np.random.default_rng(seed)
    dimension = len(pde.low)

    def points(rng, count):
        return rng.uniform(pde.low, pde.high, (count, dimension))

    def solution(x):
        return pde.solution(x).reshape(len(x), -1)

    def problem(rng):
        inside, edge = points(rng, pde.interior), points(rng, pde.boundary)
        axes, ends = np.divmod(np.arange(pde.boundary) % (2 * dimension - pde.evolves), 2)
        edge[np.arange(pde.boundary), axes] = np.array([pde.low, pde.high])[ends, axes]
        return og.squares(pde.residual, inside) + og.squares(boundary, edge, solution(edge))

    def redraw(_key, step, _params):
        return problem(np.random.default_rng([seed, step + 1]))

    fixed, fresh = problem(rng), points(rng, 3000)
    truth = solution(fresh)

    def error(params):
        found = np.asarray(_predict(params, fresh))[:, : truth.shape[1]]
        return float(np.linalg.norm(found - truth) / np.linalg.norm(truth))

    return redraw if pde.redrawn else fixed, init_layers(pde.sizes, rng), error


_predict = jax.jit(apply_mlp)
