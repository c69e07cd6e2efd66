"""Compiled programs are keyed by what the user's function computes, and their number is bounded."""

import functools
import gc
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import psutil
import pytest
from oracle import gap

import orbigrad as og
from orbigrad.core import compile as compile_module

X = np.linspace(0, 1, 9)
NU = 1.0
SETTINGS = types.ModuleType("settings")


def read_global(params, x):
    return params - NU + 0 * x


def read_helper():
    return NU


class Holder:
    value = 1.0

    def read(self):
        return self.value


class Scaled(eqx.Module):
    weight: jax.Array

    def __call__(self, x):
        return self.weight - NU + 0 * x


def create_mutable_sources():
    """Pairs of a function that reads some Python state, and one that sets that state."""
    table, items, array, holder = {"nu": 1.0}, [1.0], np.ones(3), Holder()
    frame, large, cell = pd.DataFrame({"nu": [1.0]}), np.ones(300_000), 1.0

    def set_cell(value):
        nonlocal cell
        cell = value

    def set_frame(value):
        frame.loc[0, "nu"] = value

    return {
        "helper": (read_helper, lambda value: globals().update(NU=value)),
        "dict": (lambda: table["nu"], functools.partial(table.__setitem__, "nu")),
        "list": (lambda: items[0], functools.partial(items.__setitem__, 0)),
        "array": (lambda: jnp.mean(array), array.fill),
        "large array": (lambda: large[-1], large.fill),
        "attribute": (holder.read, functools.partial(setattr, holder, "value")),
        "class": (Holder().read, functools.partial(setattr, Holder, "value")),
        "module": (lambda: SETTINGS.nu, functools.partial(setattr, SETTINGS, "nu")),
        "closure": (lambda: cell, set_cell),
        "data frame": (lambda: frame.nu[0], set_frame),
    }


@pytest.mark.parametrize("kind", create_mutable_sources())
def test_changed_python_state_is_seen(kind):
    read, write = create_mutable_sources()[kind]
    problem = og.squares(lambda p, x: p - read() + 0 * x, X)
    for value in (1.0, 2.0, 1.0):
        write(value)
        assert og.fit(problem, 0.0).params == pytest.approx(value)
        assert problem.loss(0.0) == pytest.approx(value**2 / 2)


def test_changed_global_is_seen_by_every_entry_point(monkeypatch):
    class Multiple(og.Inverse):
        def solve(self, system):
            return NU * system.gradient()

    problem, constant = og.squares(read_global, X), og.squares(lambda p: p - 1)
    objective = og.objective(lambda p: p, loss=lambda out: (out - NU) ** 2)
    module_problem = og.squares(lambda model, x: model(x), X)
    forcing = og.Forcing(1.0, carrier=og.signals.custom(lambda t: NU / 4 + 0 * t))
    descent = og.flow(problem)

    def field(t, y):
        return NU + 0 * y

    for nu in (1.0, 2.0):
        monkeypatch.setitem(globals(), "NU", nu)
        actual = {
            "natural_gradient": -og.natural_gradient(problem, 0.0),
            "inverse": -og.natural_gradient(constant, 0.0, Multiple()),
            "objective": objective.loss(0.0) ** 0.5,
            "module": -module_problem.outputs(Scaled(jnp.zeros(())))["squares"][0],
            "integrate": og.integrate(field, 0.0, [0, 1])[-1],
            "flow": og.integrate(descent, 0.0, [0, 1])[-1] / (1 - np.exp(-1)),
            "forcing": 4 * (og.simulate(constant, 1.0, forcing, step_size=1, steps=1).params - 1),
        }
        assert jax.tree.map(float, actual) == pytest.approx(dict.fromkeys(actual, nu))


def test_changed_derivative_rule_is_seen():
    def create_problem(slope):
        identity = jax.custom_jvp(lambda p: p)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        return og.squares(lambda p: identity(p) - 1)

    for slope in (1.0, 2.0):
        assert og.natural_gradient(create_problem(slope), 0.0) == pytest.approx(-1 / slope)


def test_new_lambdas_closures_and_lengths_compile_nothing(rng, compilations):
    def compute_residual(params, x, y):
        return params[0] * jax.nn.relu(x) + params[1] - y

    def fit_line(length, wrap):
        x, y, offset = *rng.normal(size=(2, length)), rng.normal(size=2)
        problem = og.squares(wrap(lambda p, x, y: compute_residual(p + offset, x, y)), x, y)
        expected = np.polyfit(np.maximum(x, 0), y, 1) - offset
        assert gap(og.fit(problem, np.ones(2)).params, expected) < 1e-9

    fit_line(41, lambda fn: fn)
    compilations.clear()
    for length in range(41, 53):
        fit_line(length, lambda fn: lambda *args: fn(*args))
    assert not compilations


def test_terms_that_share_a_function_keep_their_losses(rng):
    def compute_residual(params, x, y):
        return params @ x - y

    data = [(rng.normal(size=(n, 3)), rng.normal(size=n)) for n in range(2, 32)]
    weights, scales = [rng.uniform(size=len(y)) for _, y in data], rng.uniform(1, 9, len(data))
    problem = og.decay(0.5) + sum(
        scale * og.squares(compute_residual, x, y, weights=w)
        for (x, y), w, scale in zip(data, weights, scales, strict=True)
    )
    factors = np.concatenate([s * w / w.sum() for s, w in zip(scales, weights, strict=True)])
    x, y = map(np.concatenate, zip(*data, strict=True))
    expected = np.linalg.solve(x.T * factors @ x + 0.5 * np.eye(3), x.T * factors @ y)
    result = og.fit(problem, np.zeros(3))
    assert gap(result.params, expected) < 1e-9
    assert gap(og.natural_gradient(problem, np.zeros(3)), -expected) < 1e-12
    last_losses = {name: losses[-1] for name, losses in result.history.losses.items()}
    assert last_losses == pytest.approx(jax.tree.map(float, problem.losses(result.params)))


def test_one_compilation_after_an_interrupted_one(compilations):
    problem, pending = og.squares(lambda p, x: jnp.exp(p * x) - 2 * x - 1.25, X), [True]

    def interrupt(event, *_, **__):
        if event.endswith("jaxpr_to_mlir_module_duration") and pending:
            pending.clear()
            raise KeyboardInterrupt

    og.fit(og.squares(read_global, X), 1.0)  # so that only the step is left to compile
    jax.monitoring.register_event_duration_secs_listener(interrupt)
    try:
        assert og.fit(problem, 0.5).status == "interrupted"
    finally:
        jax.monitoring.unregister_event_duration_listener(interrupt)
    counts = []
    og.fit(problem, 0.5, steps=4, callback=lambda _: counts.append(len(compilations)))
    assert len(counts) == 4
    assert len(set(counts)) == 1


@pytest.mark.skipif(not psutil.LINUX, reason="counts Linux's memory mappings")
def test_distinct_programs_are_evicted(monkeypatch):
    def count_mappings(constants):
        for constant in constants:
            assert og.squares(lambda p, c=constant: p - c).loss(0.0) == constant**2 / 2
        gc.collect()
        return len(psutil.Process().memory_maps(grouped=False))

    monkeypatch.setattr(compile_module, "MAX_PROGRAMS_PER_FUNCTION", 4)
    before = count_mappings(range(100, 110))
    assert count_mappings(range(110, 170)) < before + 60  # each program has three or more
