"""The time, radius, rate and basin of `certify`, and its reasons where it proves nothing.

python benchmarks/proofs.py [CASE ...]
"""

import sys
import time

import jax.numpy as jnp
import numpy as np
from timing import machine

import orbigrad as og
from orbigrad.demos import relu
from orbigrad.demos.certificate import duffing


def forced(g, state, amplitude=1.0, period=2 * np.pi, direction=1.0):
    drive = og.Forcing(amplitude, carrier=og.signals.cosine(period), direction=direction)
    return og.flow(g, drive), state


def network(units=2, decay=0.05, samples=8, seed=0):
    def misfit(params, x, y):
        return jnp.tanh(x * params[0] + params[1]) @ params[2] - y

    x = np.linspace(-2, 2, samples)
    problem = og.squares(misfit, x, np.sin(2 * x) + x**2 / 4) + og.decay(decay)
    start = og.fit(problem, np.random.default_rng(seed).normal(size=(3, units))).params
    return og.flow(problem, relu.make_forcing(0.05)), start


def relu_network():
    problem, forcing = relu.make_problem(*relu.draw_data(10, 20, 3, 0)), relu.make_forcing(0.05)
    run = og.simulate(problem, relu.draw_weights(20, 3, 0), forcing, step_size=0.15, steps=8378)
    return og.flow(problem, forcing), run.params


def van_der_pol(y):
    return jnp.array([y[1], (1 - y[0] ** 2) * y[1] - y[0]])


CASES = {
    "linear": lambda: forced(jnp.negative, 0.0),
    "oscillator": lambda: forced(
        lambda y: jnp.array([y[1], -0.2 * y[1] - y[0]]), [0, 0], direction=[0, 1]
    ),
    "duffing": lambda: forced(duffing, [1, 0], 0.2, 2 * np.pi / 1.2, [0, 1]),
    "cubic": lambda: (og.flow(lambda y: -y - y**3, relu.make_forcing(0.07)), 0.0),
    "network": network,
    "network-12": lambda: network(units=4, decay=0.02, samples=12, seed=1),
    "van-der-pol": lambda: forced(van_der_pol, [0, 2], 1.0, 2 * np.pi, [0, 1]),
    "unstable": lambda: forced(duffing, [1, 0], 0.28, 2 * np.pi / 1.2, [0, 1]),
    "barely-unstable": lambda: forced(lambda y: 1e-6 * y, 0.0),
    "relu": relu_network,
}

if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or CASES:
        field, state = CASES[name]()
        orbit = state if name == "relu" else og.find_orbit(field, state)
        began = time.perf_counter()
        found = og.certify(field, orbit)
        print(f"{name}, {time.perf_counter() - began:.1f} s, {found.tube}\n  {found}", flush=True)
