import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import signal

import orbigrad as og
from orbigrad import signals

TIMES = np.linspace(0, 9, 50)


@pytest.mark.parametrize(
    ("make", "wave"),
    [
        (signals.triangle, lambda angle: signal.sawtooth(angle, 0.5)),
        (signals.cosine, np.cos),
        (signals.square, signal.square),
    ],
)
def test_signals_span_the_range_of_their_role(make, wave):
    expected = wave(2 * np.pi * TIMES / 3.3 + 0.4)
    assert_allclose(og.Forcing(2, carrier=make(3.3, 0.4))(TIMES), 2 * expected, atol=1e-13)
    assert_allclose(og.Forcing(2, envelope=make(3.3, 0.4))(TIMES), 1 + expected, atol=1e-13)


@given(st.integers(1, 40), st.integers(1, 40), st.floats(1e-3, 1e3))
def test_the_common_period(a, b, unit):
    forcing = og.Forcing(1, signals.triangle(a * unit), signals.cosine(b * unit))
    assert forcing.period == pytest.approx(math.lcm(a, b) * unit)


def test_no_common_period():
    for other in (2**0.5, np.pi, np.e, 1000 * 3**0.5):
        assert og.Forcing(1, signals.triangle(1), signals.cosine(other)).period is None
    assert og.Forcing(1).period is None
    assert og.Forcing(1, signals.triangle(1), jnp.sin).period is None
    assert (
        og.Forcing(1, signals.triangle(np.pi), signals.custom(jnp.sin, 2 * np.pi)).period
        == 2 * np.pi
    )


def test_a_frequency_phase_and_direction_for_each_parameter():
    carrier = signals.cosine({"a": np.array([2.0, 3.0]), "b": 4.0}, phase={"a": 0.0, "b": 1.0})
    forcing = og.Forcing(0.5, carrier=carrier, direction={"a": [1, -1], "b": 0.2})
    value = forcing(0.7)
    assert_allclose(value["a"], [0.5, -0.5] * np.cos(1.4 * np.pi / np.array([2, 3])))
    assert_allclose(value["b"], 0.1 * np.cos(0.35 * np.pi + 1))
    assert forcing.period == 12


def test_corners():
    field = og.flow(jnp.negative, og.Forcing(1, signals.triangle(4), signals.square(2, np.pi / 2)))
    assert_allclose(field.corners, [0, 0.5, 1.5, 2, 2.5, 3.5])


def forced(forcing, updates):
    return og.entrain(forcing, 0.1).update(updates, og.entrain(forcing, 0.1).init(updates))


BAD_INPUT = {
    "amplitude must be finite and not negative": lambda: og.Forcing(-0.1),
    "period must be positive": lambda: signals.cosine(0),
    "but is -2": lambda: signals.triangle([1, -2]),
    r"envelope must be within \[0, 1\]": lambda: og.Forcing(1, jnp.sin),
    r"carrier must be within \[-1, 1\]": lambda: og.Forcing(1, carrier=signals.constant(1.5)),
    "direction must be": lambda: og.Forcing(1, direction=[2, 0]),
    "does not repeat": lambda: signals.custom(jnp.sin, 5),
    "jax.numpy in place of math": lambda: og.Forcing(1, carrier=math.sin),
    "step_size must be positive": lambda: og.entrain(og.Forcing(1), 0),
    "does not fit the params": lambda: forced(og.Forcing(np.ones(3)), np.zeros((2, 2))),
    "must be a Forcing": lambda: og.entrain(0.1, 0.1),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_names_its_cause(message):
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_INPUT[message]()


@pytest.mark.parametrize("step_size", [0.1, 0.01])
@pytest.mark.parametrize("optimiser", [optax.sgd, optax.adam])
def test_a_zero_gradient_leaves_the_forcing_alone(optimiser, step_size):
    forcing = og.Forcing(3, carrier=signals.cosine(2 * np.pi))
    chain = optax.chain(optimiser(step_size), og.entrain(forcing, step_size))
    zeros = {"w": jnp.zeros((2, 2), jnp.float32), "b": jnp.zeros(())}
    state, update = chain.init(zeros), jax.jit(chain.update)
    for k in range(3):
        updates, state = update(zeros, state, zeros)
        assert updates["w"].dtype == jnp.float32
        for leaf in updates.values():
            assert_allclose(leaf, step_size * 3 * np.cos(step_size * k), rtol=1e-6)
