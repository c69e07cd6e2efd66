"""The other optimisers. Each takes the problem's own residual functions and points.

A peer is `make(problem, params, setting) -> (update, state, params_of)`, with
`update(state, data) -> state`. A setting of None is its default.
"""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree


def data_of(problem):
    return [term.data for term in problem.terms]


def _residual(problem, mapped=jax.vmap):
    def residual(params, data):
        parts = []
        for term, arrays in zip(problem.terms, data, strict=True):
            rows = mapped(term.fn.value, in_axes=(None, *[0] * len(arrays)))
            parts.append(rows(params, *arrays).ravel() / term.count**0.5)
        return jnp.concatenate(parts)

    return residual


def _loss(problem):
    residual = _residual(problem)
    return lambda params, data: jnp.sum(residual(params, data) ** 2) / 2


def _given(**settings):
    return {name: value for name, value in settings.items() if value is not None}


def _first(state):
    return state[0]


def nlls_gram(problem, params, damping):
    from nlls_gram import LevenbergMarquardt, vmap_rows

    solver = LevenbergMarquardt(_residual(problem, vmap_rows), **_given(init_damping=damping))
    state = params, solver.init(params, data_of(problem))
    return lambda state, data: solver.update(*state, data)[:2], state, _first


def engd(problem, params, cut_off):
    """Müller and Zeinhofer (2023): `lstsq` on G, and the best step length of 2⁻ᵏ."""
    loss, (start, unravel) = _loss(problem), ravel_pytree(params)

    def update(vector, data):
        fisher = 0
        for term, arrays in zip(problem.terms, data, strict=True):
            row = jax.jacrev(lambda v, s, fn=term.fn.value: fn(unravel(v), *s))
            rows = jax.vmap(row, (None, 0))(vector, arrays).reshape(-1, len(vector))
            fisher += rows.T @ rows / term.count
        gradient = jax.grad(lambda v: loss(unravel(v), data))(vector)
        step = jnp.linalg.lstsq(fisher, gradient, cut_off)[0]
        trials = vector - 0.5 ** jnp.arange(31)[:, None] * step
        return trials[jnp.nanargmin(jax.lax.map(lambda v: loss(unravel(v), data), trials))]

    return update, start, unravel


def lbfgs(problem, params, memory):
    loss, solver = _loss(problem), optax.lbfgs(**_given(memory_size=memory))

    def update(state, data):
        def value_fn(params):
            return loss(params, data)

        params, inner = state
        value, grad = optax.value_and_grad_from_state(value_fn)(params, state=inner)
        change, inner = solver.update(
            grad, inner, params, value=value, grad=grad, value_fn=value_fn
        )
        return optax.apply_updates(params, change), inner

    return update, (params, solver.init(params)), _first


def adam(problem, params, rate):
    loss, solver = _loss(problem), optax.adam(rate or 1e-3)

    def update(state, data):
        change, inner = solver.update(jax.grad(loss)(state[0], data), state[1])
        return optax.apply_updates(state[0], change), inner

    return update, (params, solver.init(params)), _first


def eng(problem, params, regularisation):
    import scimba_peer

    return scimba_peer.make(problem, params, "ENG", _given(matrix_regularization=regularisation))


def anagram(problem, params, threshold):
    import scimba_peer

    return scimba_peer.make(problem, params, "ANaGRAM", _given(svd_threshold=threshold))


def dsgnar(problem, params, sketch_size):
    import scimba_peer

    settings = _given(residual_sketch=sketch_size, parameter_sketch=sketch_size, batch_size=256)
    return scimba_peer.make(problem, params, "DSGNAR", settings)


def ssbroyden(problem, params, _setting):
    """After 500 steps of Adam. Its Hessian approximation needs fixed points."""
    from ssbroyden_optimistix import SSBroyden

    loss, solver = _loss(problem), SSBroyden(rtol=0.0, atol=0.0)
    adam_update, adam_state, _ = adam(problem, params, None)
    params, _ = jax.lax.fori_loop(0, 500, lambda _, x: adam_update(x, data_of(problem)), adam_state)

    def compute_loss(params, data):
        return loss(params, data), None

    scalar = jax.ShapeDtypeStruct((), jnp.float64)
    state = solver.init(compute_loss, params, data_of(problem), {}, scalar, None, frozenset())
    arrays, static = eqx.partition(state, eqx.is_array)

    def update(state, data):
        inner = eqx.combine(state[1], static)
        params, inner, _ = solver.step(compute_loss, state[0], data, {}, inner, frozenset())
        return params, eqx.filter(inner, eqx.is_array)

    return update, (params, arrays), _first


# With the values of its main setting that are tried beside the default.
PEERS = {
    "scimba ENG": (eng, (1e-9, 1e-11)),
    "scimba ANaGRAM": (anagram, (1e-8,)),
    "nlls-gram": (nlls_gram, (1.0,)),
    "ENGD": (engd, (1e-15,)),
    "L-BFGS": (lbfgs, (100,)),
    "Adam": (adam, (1e-2,)),
}
