"""One damped step by each method: `method(fn, params, data)` gives a call that returns it."""

import jax
import jax.numpy as jnp
import models
import numpy as np

DAMPING = 1e-3


def orbigrad(fn, params, data):
    import orbigrad as og

    make = og.likelihoods.categorical if fn is models.apply_mlp else og.squares
    problem = make(fn, *data)
    return lambda: og.natural_gradient(problem, params, og.Damped(DAMPING))


def under_jit(fn, params, data):
    """As the by-hand step is. It leaves out the checks in Python, which only a tiny step feels."""
    step = jax.jit(lambda params, data: orbigrad(fn, params, data)())
    return lambda: step(params, data)


def forward_laplacian(_, params, data):
    import orbigrad as og

    laplacian = og.laplacian(models.apply_scalar_mlp, 1)
    return orbigrad(lambda params, x, source: laplacian(params, x) + source, params, data)


def _softmax_rows(fn, params, x, label):
    """The rows 2√p have the Fisher metric, and (p − y)/√p is their residual."""
    probabilities = jax.nn.softmax(fn(params, x))
    rows = jax.jacrev(lambda p: 2 * jnp.sqrt(jax.nn.softmax(fn(p, x))))(params)
    hot = jax.nn.one_hot(label, len(probabilities))
    return (probabilities - hot) / jnp.sqrt(probabilities), rows


def by_hand(fn, params, data):
    """vmap(grad), the smaller of JJᵀ (leaf by leaf) and JᵀJ, and Cholesky, under jit."""

    def solve(square, vector):
        square += len(data[0]) * DAMPING * jnp.eye(len(square))
        return jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor(square), vector)

    @jax.jit
    def step(params, data):
        one = (
            jax.tree_util.Partial(_softmax_rows, fn)
            if fn is models.apply_mlp
            else jax.value_and_grad(fn)
        )
        residual, rows = jax.vmap(lambda sample: one(params, *sample))(data)
        rows = [leaf.reshape(residual.size, -1) for leaf in jax.tree.leaves(rows)]
        if residual.size > sum(leaf.shape[1] for leaf in rows):
            return solve((whole := jnp.hstack(rows)).T @ whole, residual.ravel() @ whole)
        dual = solve(sum(leaf @ leaf.T for leaf in rows), residual.ravel())
        return [dual @ leaf for leaf in rows]

    return lambda: step(params, data)


def nlls_gram(fn, params, data):
    from nlls_gram import LevenbergMarquardt, vmap_rows

    rows = vmap_rows(fn, in_axes=(None, *[0] * len(data)))
    solver = LevenbergMarquardt(
        lambda params, data: rows(params, *data) / len(data[0]) ** 0.5,
        init_damping=DAMPING,
        geodesic_acceleration=False,  # a plain damped step, like the others
        cache_jacobian=False,
    )
    state, update = solver.init(params, data), jax.jit(solver.update)
    return lambda: jax.tree.map(jnp.subtract, params, update(params, state, data)[0])


def _predict(variables, x):
    return models.apply_scalar_mlp(variables["params"], x)


def netket(fn, params, data):
    """The solve of `VMC_SR(use_ntk=True, on_the_fly=True)`. It centres J, so its step differs."""
    from netket._src.ngd.srt_onthefly import srt_onthefly
    from netket.optimizer.solver import cholesky

    options = {"diag_shift": DAMPING, "solver_fn": cholesky, "mode": "real"}
    energies = fn(params, *data) / 2
    return lambda: srt_onthefly(_predict, energies, params, {}, data[0], **options)[0]


def somax(fn, params, data):
    import somax

    method = somax.egn_mse(predict_fn=models.apply_scalar_mlp, lam0=DAMPING)
    state, step = method.init(params), jax.jit(method.step)
    arguments = params, dict(zip("xy", data, strict=True)), state, jax.random.key(0)
    return lambda: jax.tree.map(jnp.subtract, params, step(*arguments)[0])


def torch_lm(fn, params, data):
    """With one attempt, from the same weights each time."""
    import torch
    from torch_levenberg_marquardt import damping, training

    torch.set_default_dtype(torch.float64)
    layers = [torch.nn.Linear(*weights.shape) for weights, _ in params]
    model = torch.nn.Sequential(*[m for layer in layers for m in (layer, torch.nn.Tanh())][:-1])
    start = [torch.tensor(np.array(leaf.T)) for leaf in jax.tree.leaves(params)]
    x, y = torch.tensor(np.array(data[0])), torch.tensor(np.array(data[1]))[:, None]
    rule = damping.StandardDampingStrategy(DAMPING, 1.0, 1.0)
    module = training.LevenbergMarquardtModule(
        model, damping_strategy=rule, attempts_per_step=1, solve_method="cholesky"
    )

    def step():
        model.load_state_dict(dict(zip(model.state_dict(), start, strict=True)))
        module.backup_parameters()
        module.training_step(x, y)
        pairs = zip(start, model.parameters(), strict=True)
        return [(old - new).detach().numpy().T for old, new in pairs]

    return step
