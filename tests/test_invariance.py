import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from numpy.testing import assert_allclose
from oracle import flat, gap

import orbigrad as og
from orbigrad.demos.network import apply_mlp, apply_scalar_mlp, compute_residual, init_layers

EXACT = {"rtol": 0, "atol": 1e-12}


def summed(xi):
    return jnp.array([xi[0] + xi[1], 0])


def doubled(eta):
    return jnp.array([2 * eta[0], eta[1]])


def first_squared(outputs):
    return outputs[0] ** 2


EXAMPLE = og.objective(summed, loss=first_squared)


def test_example_1():
    xi, eta = np.array([2.0, 1.0]), np.ones(2)
    in_eta = og.objective(lambda eta: summed(doubled(eta)), loss=first_squared)
    assert_allclose(og.fisher(EXAMPLE, xi), [[1, 1], [1, 1]], **EXACT)
    assert_allclose(og.fisher(in_eta, eta), [[4, 2], [2, 1]], **EXACT)
    assert_allclose(jax.grad(EXAMPLE.loss)(xi), [6, 6], **EXACT)
    assert_allclose(jax.grad(in_eta.loss)(eta), [12, 6], **EXACT)
    least = og.natural_gradient(EXAMPLE, xi, og.MinimumNorm(np.diag([0.25, 1])))
    check = og.check_invariance(EXAMPLE, doubled, eta)
    assert_allclose(check.natural_gradients, [[3, 3], [2.4, 1.2]], **EXACT)
    assert_allclose([check.mapped, least], [[4.8, 1.2]] * 2, **EXACT)
    assert_allclose(flat(check.pushforwards), [6, 0, 6, 0], **EXACT)
    assert_allclose([check.parameter_gap, check.output_gap], [0.6, 0], **EXACT)
    assert check.loses_rank is False


def eight(t):
    return jnp.array([jnp.sin(2 * t), jnp.sin(t)])


def test_example_2():
    a, b = 0.7, -1.9
    problem = og.objective(eight, loss=lambda out: a * out[0] + b * out[1])
    branches = og.compare_branches(problem, 0.0, np.pi)
    assert (branches.same_point, branches.singular) == (True, True)
    expected = [(2 * a + b) / 5 * np.array([2, 1]), (b - 2 * a) / 5 * np.array([-2, 1])]
    assert_allclose(flat(branches.pushforwards), flat(expected), **EXACT)
    assert_allclose(branches.angles, [np.arccos(3 / 5)], **EXACT)
    assert_allclose([og.fisher(problem, t)[0, 0] for t in (0.0, np.pi)], 5, **EXACT)
    turned = og.check_invariance(problem, lambda t: np.pi - t, 0.0)
    assert_allclose(turned.pushforwards[1]["eight"], expected[1], **EXACT)

    again, apart = (og.compare_branches(problem, 0.3, t) for t in (0.3 + 2 * np.pi, 1.0))
    assert (again.same_point, again.singular) == (True, False)
    assert (apart.same_point, apart.singular) == (False, False)


def test_permuted_units_are_one_branch(rng):
    (w, b), (v, c) = params = init_layers((2, 3, 3), rng)
    order = np.array([2, 0, 1])
    problem = og.likelihoods.categorical(
        apply_mlp, rng.normal(size=(40, 2)), rng.integers(3, size=40)
    )
    branches = og.compare_branches(problem, params, [(w[:, order], b[order]), (v[order], c + 5)])
    assert (branches.same_point, branches.singular, branches.ranks) == (True, False, (17, 17))


def two(params, x):
    return apply_mlp(params, x)[:2]


PROBLEMS = {
    "squares": lambda x, y: og.squares(compute_residual, x, y),
    "categorical": lambda x, y: og.likelihoods.categorical(apply_mlp, x, y),
    "gaussian": lambda x, y: og.likelihoods.gaussian(two, x, y),
    "mixed": lambda x, y: (
        og.likelihoods.bernoulli(apply_scalar_mlp, x, y)
        + og.likelihoods.poisson(apply_scalar_mlp, x, y)
    ),
}
LIKE = init_layers((2, 5, 4, 3), np.random.default_rng(0))
SIZE, RESTORE = len(flat(LIKE)), ravel_pytree(LIKE)[1]


def warped(mixing, coordinates):
    """Nonlinear, and with three redundant coordinates."""
    return RESTORE(jnp.sinh(coordinates[:SIZE]) + jnp.tanh(mixing @ coordinates))


@pytest.mark.parametrize(
    ("kind", "weighted"), [*zip(PROBLEMS, [True, False, False, True], strict=True)]
)
@settings(max_examples=6)
@given(st.integers(0, 9999))
def test_pushforwards_agree_while_the_vectors_differ(kind, weighted, seed):
    rng = np.random.default_rng(seed)
    problem = PROBLEMS[kind](rng.normal(size=(4, 2)), rng.integers(2, size=4))
    change = Partial(warped, rng.normal(size=(SIZE, SIZE + 3)) / 20)
    inverses = og.MoorePenrose(), og.MoorePenrose()
    if weighted:
        inverses = tuple(og.MinimumNorm(rng.uniform(0.2, 5, n)) for n in (SIZE, SIZE + 3))
    check = og.check_invariance(problem, change, rng.normal(size=SIZE + 3) / 2, inverses)
    assert check.output_gap < 1e-9
    assert gap(*check.pushforwards) < 1e-9
    assert check.parameter_gap > 1e-2
    assert check.loses_rank is False


def test_damping_breaks_the_invariance():
    check = og.check_invariance(EXAMPLE, doubled, np.ones(2), og.Damped(1))
    assert check.output_gap == pytest.approx((5 / 6) / (2 / 3) - 1)
    assert "damping" in repr(check)


@pytest.mark.parametrize("size", [2, 1500])
def test_coordinates_that_lose_rank(size):
    problem = og.squares(lambda p: p[:2] - 3)
    coordinates = np.linspace(1, 2, size)
    assert og.check_invariance(problem, jnp.sinh, coordinates).loses_rank is False
    for change in (lambda c: (c - 1) ** 3, lambda c: c.at[:2].set(c[0] + c[1])):
        check = og.check_invariance(problem, change, coordinates)
        assert check.loses_rank
        assert "does not apply" in repr(check)


@pytest.mark.parametrize(
    ("problem", "change"),
    [(og.squares(jnp.dot, np.eye(2)), lambda c: jnp.append(c, 1)), (EXAMPLE, lambda c: c[:1])],
    ids=["too long", "too short"],
)
def test_a_reparametrisation_of_the_wrong_shape(problem, change):
    with pytest.raises(ValueError, match="reparametrise gave params of shape"):
        og.check_invariance(problem, change, np.ones(2))
