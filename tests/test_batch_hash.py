"""`optimizer` recognises a new minibatch, however the problem expresses it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import gap, linear

import orbigrad as og

RNG = np.random.default_rng(0)
X, Y = jnp.array(RNG.normal(size=(24, 3))), jnp.array(RNG.normal(size=24))
BATCHES = RNG.permutation(24).reshape(4, 6)
PARAMS = jnp.zeros(3)
OPTIMIZER = og.optimizer()


def train(create_problem):
    def step(carry, indices):
        params, state = carry
        updates, state = OPTIMIZER.update(None, state, params, problem=create_problem(indices))
        return (optax.apply_updates(params, updates), state), None

    return jax.lax.scan(step, (PARAMS, OPTIMIZER.init(PARAMS)), BATCHES)[0][0]


def create_closure_problem(indices):
    x, y = X[indices], Y[indices]
    return og.squares(lambda params, row: linear(params, x[row], y[row]), jnp.arange(6))


def create_masked_problem(indices):
    return og.squares(linear, X, Y, weights=jnp.zeros(24).at[indices].set(1))


def test_a_batch_in_a_closure_or_a_mask_gets_the_steps_of_a_batch_in_the_data():
    expected = train(lambda indices: og.squares(linear, X[indices], Y[indices]))
    assert gap(train(create_closure_problem), expected) < 1e-10
    assert gap(train(create_masked_problem), expected) < 1e-10


@jax.jit
def get_batch_hash(problem):
    return OPTIMIZER.update(None, OPTIMIZER.init(PARAMS), PARAMS, problem=problem)[1].batch_hash


def create_mask(indices):
    return np.isin(np.arange(24), indices).astype(float)


@given(st.permutations(range(24)))
def test_the_hash_depends_on_the_weighted_samples_and_not_on_their_order(order):
    order, mask = np.array(order), create_mask(BATCHES[0])
    x, y = np.asarray(X), np.asarray(Y)
    expected = get_batch_hash(og.squares(linear, x, y, weights=mask))
    assert get_batch_hash(og.squares(linear, x[order], y[order], weights=mask[order])) == expected
    is_same_mask = np.array_equal(mask[order], mask)
    assert (
        get_batch_hash(og.squares(linear, x, y, weights=mask[order])) == expected
    ) == is_same_mask


@pytest.mark.parametrize(
    ("y", "is_same_batch"),
    [(Y[::-1], False), (Y + 1e-12, False), (np.where(create_mask(BATCHES[0]), Y, 7.0), True)],
    ids=["other pairs", "below float32 resolution", "other padding"],
)
def test_the_hash_sees_exactly_the_samples_with_weight(y, is_same_batch):
    mask = create_mask(BATCHES[0])
    hashes = [get_batch_hash(og.squares(linear, X, labels, weights=mask)) for labels in (Y, y)]
    assert (hashes[0] == hashes[1]) == is_same_batch


def test_the_hash_sees_a_closed_over_key_but_no_scalar_coefficient():
    @jax.jit
    def get_closure_hash(key, coefficient):
        def compute_residual(params):
            return jax.random.normal(key, (6, 3)) @ params - coefficient

        return get_batch_hash(og.squares(compute_residual))

    expected = get_closure_hash(jax.random.key(0), 1.0)
    assert get_closure_hash(jax.random.key(0), 2.0) == expected
    assert get_closure_hash(jax.random.key(1), 1.0) != expected


def test_eager_closures_over_different_batches_have_different_hashes():
    assert len({int(get_batch_hash(create_closure_problem(batch))) for batch in BATCHES[:2]}) == 2
