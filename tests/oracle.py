"""Steps from an explicit Jacobian and NumPy's SVD. Nothing here uses orbigrad."""

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

EPS = np.finfo(float).eps


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def gap(found, expected):
    return np.linalg.norm(flat(found) - flat(expected)) / (np.linalg.norm(flat(expected)) or 1)


def rows(fn, params, *data, mode=jax.jacrev):
    """J and r of the mean of ½‖fn‖² over the samples."""
    vector, restore = ravel_pytree(params)

    def residual(v, sample):
        return ravel_pytree(fn(restore(v), *sample))[0]

    both = jax.vmap(lambda *a: (mode(residual)(*a), residual(*a)), (None, 0))
    jacobian, each = (np.asarray(part, float) for part in jax.jit(both)(vector, data))
    return jacobian.reshape(each.size, -1) / len(each) ** 0.5, each.ravel() / len(each) ** 0.5


def step(jacobian, residual, damping=0.0):
    u, s, vt = np.linalg.svd(jacobian, full_matrices=False)
    kept = s > (1 if damping else max(jacobian.shape)) * EPS * s[0]
    return (s[kept] / (s[kept] ** 2 + damping) * (residual @ u[:, kept])) @ vt[kept]


def with_spectrum(rng, shape, values):
    left, right = (np.linalg.qr(rng.normal(size=(n, len(values))))[0] for n in shape)
    return left * values @ right.T


def real_form(fn, params):
    """`fn` on real and imaginary parts, its params in that form, and the way to that form."""

    def parts(tree):
        return jax.tree.map(lambda x: [x.real, x.imag] if np.iscomplexobj(x) else x, tree)

    def real_fn(real, *sample):
        whole = jax.tree.map(
            lambda p, x: x[0] + 1j * x[1] if np.iscomplexobj(p) else x, params, real
        )
        return parts(fn(whole, *sample))

    return real_fn, parts(params), parts


def linear(params, row, target):
    return row @ params - target
