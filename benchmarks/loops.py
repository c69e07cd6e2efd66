"""Training loops: a step through each library beside fit's, and a converted Adam script.

python benchmarks/loops.py [steps | sinc]
"""

import sys
import time

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from timing import machine, timed

import orbigrad as og
from orbigrad.demos.network import compute_residual, init_layers

STEPS = 12


def _loop(step, params, opt):
    def run():
        carry = params, opt.init(params)
        for _ in range(STEPS):
            carry = step(*carry)
        return carry[0]

    return run


def by_fit(layers, x, y):
    problem = og.squares(compute_residual, x, y)
    return lambda: og.fit(problem, layers, steps=STEPS).params


def by_optax(layers, x, y):
    opt, problem = og.optimizer(), og.squares(compute_residual, x, y)

    @jax.jit
    def step(params, state, problem):
        updates, state = opt.update(None, state, params, problem=problem)
        return optax.apply_updates(params, updates), state

    return _loop(lambda *carry: step(*carry, problem), layers, opt)


def by_equinox(layers, x, y):
    model = eqx.nn.MLP(x.shape[1], "scalar", len(layers[0][1]), 2, jnp.tanh, key=jax.random.key(0))
    values = [leaf for w, b in layers for leaf in (w.T, b)]
    model = eqx.tree_at(lambda m: jax.tree.leaves(m.layers), model, values)
    opt, problem = og.optimizer(), og.squares(lambda m, x, y: m(x) - y, x, y)

    @eqx.filter_jit
    def step(model, state, problem):
        updates, state = opt.update(None, state, model, problem=problem)
        return eqx.apply_updates(model, updates), state

    return _loop(lambda *carry: step(*carry, problem), model, opt)


def by_flax(layers, x, y):
    from flax import nnx

    dense = [nnx.Linear(*w.shape, param_dtype=float, rngs=nnx.Rngs(0)) for w, _ in layers]
    for layer, (w, b) in zip(dense, layers, strict=True):
        layer.kernel[...], layer.bias[...] = w, b
    model = nnx.Sequential(dense[0], jnp.tanh, dense[1], jnp.tanh, dense[2])

    @nnx.jit
    def step(model, optimizer, x, y):
        graph, params = nnx.split(model)
        problem = og.squares(lambda p, x, y: nnx.merge(graph, p)(x) - y, x, y)
        optimizer.update(model, jax.grad(problem.loss)(params), problem=problem)

    opt = og.optimizer()

    def run():
        copy = nnx.clone(model)
        optimizer = nnx.Optimizer(copy, opt, wrt=nnx.Param)
        for _ in range(STEPS):
            step(copy, optimizer, x, y)
        return nnx.state(copy)

    return run


def steps():
    """Both are below the size from which fit samples rows, so that all take the same steps."""
    for rows, width in ((500, 40), (150, 16)):
        rng = np.random.default_rng(0)
        x = jnp.array(rng.normal(size=(rows, 4)))
        task, base = (init_layers((4, width, width, 1), rng), x, jnp.sin(x[:, 0]) * x[:, 1]), None
        for method in (by_fit, by_optax, by_equinox, by_flax):
            _, first, later = timed(method(*task))
            base = base or later
            print(
                f"{rows} rows, width {width}, {method.__name__}: {later / STEPS * 1e3:.2f} ms, "
                f"{later / base:.2f}×, first call {first:.1f} s"
            )


def sinc(seed, opt, epochs, goal=0.0):
    """20,000 points in shuffled batches of 1,000, and 20 tanh units. Gives the MSE and seconds."""
    rng, x = np.random.default_rng(seed), np.linspace(-1, 1, 20_000)[:, None]
    y, params = np.sinc(10 * x[:, 0]), init_layers((1, 20, 1), rng)
    jax.clear_caches()
    began, state = time.perf_counter(), opt.init(params)

    @jax.jit
    def step(params, state, x, y):
        problem = og.squares(compute_residual, x, y)
        loss, grads = jax.value_and_grad(problem.loss)(params)
        updates, state = opt.update(grads, state, params, problem=problem)
        return optax.apply_updates(params, updates), state, 2 * loss

    for _ in range(epochs):
        losses = []
        for batch in rng.permutation(len(x)).reshape(-1, 1000):
            params, state, loss = step(params, state, x[batch], y[batch])
            losses.append(loss)
        if np.mean(losses) <= goal:
            break
    return np.mean(losses), time.perf_counter() - began


def race():
    adam = optax.with_extra_args_support(optax.adam(0.01))
    for seed, epochs in ((0, 1000), (1, 1000), (2, 1000), (0, 100)):
        error, seconds = sinc(seed, adam, epochs)
        ours = sinc(seed, og.optimizer(), epochs, error)
        print(
            f"seed {seed}, {epochs} epochs: Adam {error:.1e} in {seconds:.1f} s, "
            f"optimizer() {ours[0]:.1e} in {ours[1]:.1f} s"
        )


if __name__ == "__main__":
    print(machine())
    for part in sys.argv[1:] or ("steps", "sinc"):
        {"steps": steps, "sinc": race}[part]()
