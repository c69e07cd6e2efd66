import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import lax
from oracle import gap

import orbigrad as og
from orbigrad.core.program import trace
from orbigrad.core.subexpressions import merge_subexpressions
from orbigrad.demos.network import apply_scalar_mlp, init_layers
from orbigrad.pde import differentiate


def test_repeated_evaluations_of_a_network_share_their_streams(rng):
    def compute_residual(params, z):
        def u(z):
            return apply_scalar_mlp(params, jnp.where(np.array([True, False]), jnp.cos(z), z))

        return differentiate(u, 1)(z) + u(z) * differentiate(u, 0)(z) + differentiate(u, 0, 3)(z)

    params, points = init_layers((2, 40, 40, 1), rng), rng.normal(size=(20, 2))
    problem = og.squares(compute_residual, points)
    assert "5 outer products" in str(og.explain(problem, params))  # u, uₜ, uₓ, uₓₓ and uₓₓₓ
    expected = oracle.step(*oracle.rows(compute_residual, params, points), 1e-3)
    assert gap(og.natural_gradient(problem, params, og.Damped(1e-3)), expected) < 1e-9


def test_two_biases_on_one_product_keep_their_own_columns(rng):
    def compute_residual(params, x):
        left, right = (x @ params["w"] + params[name] for name in "ab")
        return jnp.tanh(left) @ jnp.sin(right)

    params = {"w": rng.normal(size=(30, 30)) / 5, "a": rng.normal(size=30), "b": np.ones(30)}
    x = rng.normal(size=(8, 30))
    step = og.natural_gradient(og.squares(compute_residual, x), params, og.Damped(1e-3))
    assert gap(step, oracle.step(*oracle.rows(compute_residual, params, x), 1e-3)) < 1e-10


def increment_two_refs(x):
    refs = jax.new_ref(x), jax.new_ref(x)
    for ref in (*refs, refs[0]):
        ref[...] += 1
    return [ref[...] for ref in refs]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (1 / (x * 0.0), 1 / (x * -0.0)),
        lambda x: (x - 2.0, 2.0 - x),
        lambda x: (x**2, x**3),
        lambda x: (jax.nn.relu(x), jax.nn.relu(-x)),
        lambda x: [jax.random.normal(jax.random.key(seed)) + x for seed in range(2)],
        increment_two_refs,
    ],
    ids=["signed zero", "order", "parameter", "custom rule", "keys", "refs"],
)
def test_different_values_stay_apart(fn):
    x = jnp.array(3.0)
    np.testing.assert_array_equal(merge_subexpressions(trace(fn, x)).run([x])[0], fn(x))


def test_stateful_random_numbers_stay_apart():
    program = trace(lambda x: (lax.rng_uniform(0.0, x, ()), lax.rng_uniform(0.0, x, ())), 1.0)
    assert len(set(merge_subexpressions(program).outputs)) == 2
