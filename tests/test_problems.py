import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import linear

import orbigrad as og
from orbigrad import likelihoods

X, Y, PARAMS = np.arange(6.0).reshape(3, 2), np.array([1.0, 0.0, 2.0]), np.array([0.5, -1.0])
RESIDUAL = X @ PARAMS - Y
PROBLEM = og.squares(linear, X, Y)


def test_weights_reductions_and_names():
    weights = np.array([1.0, 0.0, 3.0])
    problem = (
        og.squares(linear, X, Y, weights=weights)
        + np.float64(10) * og.squares(linear, X, Y, weights=weights, reduction="sum")
        + og.squares(lambda p: {"a": p[0], "b": p}, name="prior") / 2
        + og.decay(4)
    )
    weighted_sum = weights @ RESIDUAL**2 / 2
    expected = {
        "linear": weighted_sum / 4,
        "linear_2": 10 * weighted_sum,
        "prior": 1.5 / 4,
        "decay": 2.5,
    }
    assert jax.tree.map(float, problem.losses(PARAMS)) == pytest.approx(expected)
    assert problem.loss(PARAMS) == pytest.approx(sum(expected.values()))
    outputs = problem.outputs(PARAMS)
    np.testing.assert_allclose(outputs["linear_2"], RESIDUAL)
    np.testing.assert_allclose(outputs["prior"]["b"], PARAMS)


def test_the_loss_can_be_differentiated():
    np.testing.assert_allclose(jax.grad(sum([PROBLEM, PROBLEM]).loss)(PARAMS), RESIDUAL @ X * 2 / 3)


def compute_step(problem, params=PARAMS, *inverse):
    return og.natural_gradient(problem, params, *inverse)


def compute_logits(params, x):
    return params * x


def create_metric_problem(metric):
    return og.objective(compute_logits, X, loss=lambda out, x: out.sum(), metric=lambda *_: metric)


BAD_INPUT = {
    r"'linear': data\[1\] is nan at sample 2": lambda: og.squares(linear, X, [0, 0, np.nan]),
    r"data\[0\] has 3, data\[1\] has 2": lambda: og.squares(linear, X, Y[:2]),
    "has no samples": lambda: og.squares(linear, X[:0], Y[:0]),
    "is a scalar": lambda: og.squares(linear, X, 1.0),
    "not a rectangular array": lambda: og.squares(linear, X, ["a", "b", "c"]),
    "weights is -1 at sample 1": lambda: og.squares(linear, X, Y, weights=[1, -1, 1]),
    "weights are all zero": lambda: og.squares(linear, X, Y, weights=[0, 0, 0]),
    "one weight for each": lambda: og.squares(linear, X, Y, weights=[1, 1]),
    "reduction must be": lambda: og.squares(linear, X, Y, reduction="max"),
    "noise is 0": lambda: og.squares(linear, X, Y, noise=0),
    "weight of a problem": lambda: -1 * PROBLEM,
    "nothing to train": lambda: compute_step(PROBLEM, np.array([1, 2])),
    "no term's outputs depend": lambda: og.fit(og.squares(lambda p, x: x, X), PARAMS),
    "params holds NaN": lambda: og.fit(PROBLEM, PARAMS * np.nan),
    "sample 0: the output is NaN": lambda: compute_step(og.squares(lambda p, x: jnp.log(x @ p), X)),
    "their derivatives": lambda: og.fit(og.squares(lambda p: jnp.sqrt(p) + 1), 0.0),
    "past the end of axis 0": lambda: og.fit(og.squares(lambda p: p[0] * p[2]), PARAMS),
    "must be a Problem": lambda: compute_step(linear),
    "only a decay": lambda: compute_step(og.decay(1)),
    "must be an Inverse": lambda: compute_step(PROBLEM, PARAMS, 1e-3),
    "damping must be finite": lambda: og.Damped(-1),
    r"rtol must be in \[0, 1\), got 2.0": lambda: og.MoorePenrose(2.0),
    "not positive definite": lambda: compute_step(
        PROBLEM, PARAMS, og.MinimumNorm(np.diag([1.0, -1]))
    ),
    "not symmetric": lambda: compute_step(
        PROBLEM, PARAMS, og.MinimumNorm(np.array([[2.0, 1], [0, 2]]))
    ),
    "but params has shape": lambda: og.pushforward(PROBLEM, PARAMS, np.ones(3)),
    "steps must be": lambda: og.fit(PROBLEM, PARAMS, steps=-1),
    "cannot be called under jit": lambda: jax.jit(lambda p: og.fit(PROBLEM, p))(PARAMS),
    "sample 2: y is out of range": lambda: compute_step(
        likelihoods.categorical(compute_logits, X, [0, 1, 2])
    ),
    "sample 1: y is out of range": lambda: likelihoods.categorical(
        compute_logits, X, [0, 5, 1]
    ).loss(PARAMS),
    "Labels must be non-negative integers": lambda: likelihoods.categorical(
        compute_logits, X, [0, -1, 1]
    ),
    r"Labels lie in \[0, 1\]": lambda: likelihoods.bernoulli(jnp.dot, X, [1, -1, 1]),
    "Counts cannot be negative": lambda: likelihoods.poisson(jnp.dot, X, [1, -1, 1]),
    "must return the pair": lambda: compute_step(likelihoods.gaussian(jnp.dot, X, Y)),
    "not symmetric positive semi": lambda: compute_step(
        create_metric_problem(np.array([[1.0, 2], [2, 1]]))
    ),
    "metric returned shape": lambda: compute_step(create_metric_problem(np.eye(3))),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_names_its_cause(message):
    with pytest.raises((ValueError, TypeError, FloatingPointError), match=message):
        BAD_INPUT[message]()


def test_a_traced_failure_is_nan():
    problem = og.squares(lambda p, x: jnp.log(x @ p), X)
    assert np.isnan(jax.jit(compute_step)(problem, PARAMS)).all()
    assert not og.natural_gradient(problem, PARAMS, return_info=True)[1].converged
