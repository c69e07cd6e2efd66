"""`solve_pde` against closed forms and SciPy."""

import shutil
import subprocess
import sys
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from oracle import gap

import orbigrad as og
from orbigrad import pde
from orbigrad.pde import differentiate
from orbigrad.pde.solve import create_system

INTERVAL, X = pde.Box([0], [1]), np.linspace(0, 1, 301)
ENDS = [pde.Dirichlet(INTERVAL.boundary, 0.0)]


def solve_small(equation, domain, conditions, output_count=1, width=10, **options):
    model = pde.MLP(domain, output_count, width=width, depth=2)
    return pde.solve_pde(
        equation, domain, conditions, output_count=output_count, model=model, **options
    )


def assert_solved(solution, points, expected, rtol):
    assert solution.status == "converged", solution
    assert solution.error_estimate <= rtol
    assert (
        solution.error_estimate / 100
        < gap(solution(points), expected)
        < 10 * solution.error_estimate
    )


def compute_poisson_residual(u, z):
    return differentiate(u, 0, 2)(z) + np.pi**2 * jnp.sin(np.pi * z[0])


@pytest.fixture(scope="module")
def solution():
    return pde.solve_pde(compute_poisson_residual, INTERVAL, ENDS)


def test_defaults_end_at_six_digits(solution):
    assert_solved(solution, X, np.sin(np.pi * X), 1e-6)
    assert solution.coefficients is solution.standard_errors is None
    assert list(solution.history.losses) == ["equation", "dirichlet"]
    assert solution.history.error_estimate[-1] == solution.error_estimate


def test_solution_is_differentiable_and_checks_its_points(solution):
    assert jax.grad(solution)(jnp.array([0.25]))[0] == pytest.approx(np.pi / 2**0.5, 1e-5)
    assert abs(compute_poisson_residual(solution, jnp.array([0.3]))) < 1e-3
    assert solution(np.zeros((4, 3, 1))).shape == (4, 3)
    with pytest.raises(ValueError, match=r"1 coordinates .* shape \(4, 2\)"):
        solution(np.zeros((4, 2)))


def test_saved_solution_opens_in_a_new_process(solution, tmp_path):
    solution.save(path := tmp_path / "solution.npz")
    code = (
        "import jax, sys; jax.config.update('jax_enable_x64', True); from orbigrad import pde; "
        "s = pde.load_solution(sys.argv[1]); s.plot().savefig(sys.argv[1] + '.png'); "
        "print(float(s(0.3)), s)"
    )
    output = subprocess.check_output([sys.executable, "-c", code, path], text=True)
    assert output.strip() == f"{float(solution(0.3))} {solution}"
    assert Path(f"{path}.png").stat().st_size > 10_000


def test_solution_of_version_1_opens(tmp_path):
    stored = pde.load_solution(
        shutil.copy(Path(__file__).parent / "stored/solution-1.npz", tmp_path)
    )
    points = np.random.default_rng(0).uniform(size=(50, 2))
    expected = np.exp(-0.01 * np.pi**2 * points[:, 1]) * np.sin(np.pi * points[:, 0])
    assert gap(stored(points), expected) < 1e-3
    assert abs(stored.coefficients["k"] - 0.01) < 4 * stored.standard_errors["k"] < 1e-3
    assert (stored.status, len(stored.plot().axes)) == ("converged", 6)


@pytest.mark.parametrize(
    ("factor", "length", "amplitude", "offset"),
    [(1e6, 1, 1, 0), (1, 1e3, 1, 0), (1, 1, 1e-4, 0), (1e-9, 1e-6, 1e7, 0), (1, 1, 1e-2, 300)],
)
def test_units_do_not_matter(factor, length, amplitude, offset):
    """Bratu's equation v″ + 2eᵛ = 0, for v = (u − offset)/amplitude."""
    units = np.array([factor, length, amplitude, offset], float)

    def equation(u, z):
        factor, length, amplitude, offset = jnp.asarray(units)
        curvature = differentiate(u, 0, 2)(z) * length**2 / amplitude
        return factor * (curvature + 2 * jnp.exp((u(z) - offset) / amplitude))

    theta = scipy.optimize.brentq(lambda t: t - 2 * np.cosh(t / 4), 0, 4, xtol=1e-15)
    expected = -2 * np.log(np.cosh((X - 0.5) * theta / 2) / np.cosh(theta / 4))
    domain = pde.Box([0], [length])
    result = solve_small(
        equation, domain, [pde.Dirichlet(domain.boundary, offset)], rtol=1e-12 if offset else 1e-8
    )
    assert result.status == "converged"
    assert len(result.history) < 40
    assert gap((result(length * X) - offset) / amplitude, expected) < 1e-7


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
@pytest.mark.parametrize("is_forced_inside", [False, True])
def test_round_off_in_the_data_does_not_set_the_scale(size, is_forced_inside):
    """The values have a mean of round-off size, and one condition holds nothing else."""
    domain, source = pde.SpaceTime(pde.Box([-1], [1]), 1), np.array(size * is_forced_inside)
    start = np.array(size * (not is_forced_inside))
    conditions = [
        pde.Dirichlet(domain.initial, lambda z: start * jnp.sin(np.pi * z[0])),
        pde.Dirichlet(domain.boundary, lambda z: np.array(size) * jnp.sin(np.pi * z[0]) ** 2),
    ]
    system, _ = create_system(
        lambda u, z: differentiate(u, 1)(z) - source, domain, conditions, pde.MLP(domain), 1, None
    )
    assert 0.1 < system.scaling.amplitude[0] / size < 10


def test_neumann_and_robin_use_the_outward_normal_of_a_hole(rng):
    """u = 1 + log r + x on an annulus."""
    domain = pde.Ball([0, 0], 2) - pde.Ball([0, 0], 1)
    inner, outer = (domain.boundary.select(lambda z, s=s: s * (z @ z - 2) > 0) for s in (-1, 1))
    conditions = [
        pde.Neumann(inner, lambda z: -1 - z[0]),
        pde.Robin(outer, lambda z: 3 * (1 + np.log(2) + z[0]) + 1 + z[0], alpha=3, beta=2),
    ]
    result = solve_small(lambda u, z: og.laplacian(u)(z), domain, conditions, width=16, rtol=1e-3)
    points = domain.interior.sample(rng, 500)
    assert_solved(result, points, 1 + np.log(np.hypot(*points.T)) + points[:, 0], 1e-3)


def test_periodic_system_with_outputs_of_different_sizes(rng):
    """Acoustics with the pressure 1e5·sin(x − t) and the velocity sin(x − t)."""

    def equation(u, z):
        (p_x, p_t), (v_x, v_t) = jax.jacfwd(u)(z)
        return {"mass": p_t + 1e5 * v_x, "momentum": v_t + 1e-5 * p_x}

    domain = pde.SpaceTime(pde.Box([0], [2 * np.pi], periodic=[0]), 2)
    conditions = [
        pde.Dirichlet(domain.initial, lambda z: 1e5 * jnp.sin(z[0]), component=0),
        pde.Condition(domain.initial, lambda u, z: u(z)[1] - jnp.sin(z[0])),
    ]
    result = solve_small(equation, domain, conditions, 2, rtol=1e-4)
    points = domain.interior.sample(rng, 500)
    assert result.status == "converged"
    assert gap(result(points) / np.array([1e5, 1]), np.sin(points @ [[1, 1], [-1, -1]])) < 3e-4
    assert gap(result(points + np.array([2 * np.pi, 0])), result(points)) < 1e-13
    assert len(result.plot().axes) == 8


@pytest.mark.parametrize("noise", [0.01, None])
def test_inverse_problem_equals_the_fit_of_the_closed_form(rng, noise):
    def evaluate_closed_form(t, rate, source):
        return source / rate * (1 - np.exp(-rate * t)) + np.exp(-rate * t)

    def equation(u, z, coefficients):
        return differentiate(u, 0)(z) + coefficients["rate"] * u(z) - 1e3 * coefficients["source"]

    t = np.linspace(0.02, 1, 40)
    values = evaluate_closed_form(t, 4, 1) + 0.01 * rng.normal(size=40)
    expected, covariance = scipy.optimize.curve_fit(
        evaluate_closed_form, t, values, sigma=np.full(40, 0.01), absolute_sigma=noise is not None
    )
    conditions = [
        pde.Dirichlet(INTERVAL.boundary.select(lambda z: z[0] == 0), 1.0),
        pde.Observations(t, values, noise),
    ]
    start = {"rate": 1, "source": 2e-3, "unused": 1.0}
    result = solve_small(equation, INTERVAL, conditions, coefficients=start)
    errors = np.diag(covariance) ** 0.5
    assert (result.status, "noise" in result.reason) == ("converged", True)
    assert len(result.history) < 60
    for name, unit, value, error in zip(start, (1, 1e-3), expected, errors, strict=False):
        assert result.coefficients[name] == pytest.approx(unit * value, abs=0.1 * unit * error)
        assert result.standard_errors[name] == pytest.approx(unit * error, rel=0.05)
    assert result.standard_errors["unused"] == np.inf
    assert 0.1 < gap(result(X), evaluate_closed_form(X, 4, 1)) / result.error_estimate < 3


def test_observations_that_contradict_the_equation_are_reported():
    observations = pde.Observations(X[::10], np.sin(2 * np.pi * X[::10]), 0.01)
    result = solve_small(compute_poisson_residual, INTERVAL, [*ENDS, observations])
    assert (result.status, "times their noise" in result.reason) == ("stalled", True)


def test_problem_without_a_solution_stalls():
    conditions = [pde.Dirichlet(INTERVAL.boundary, lambda z: z[0])]
    result = solve_small(lambda u, z: differentiate(u, 0)(z) + u(z), INTERVAL, conditions, width=2)
    assert (result.status, "Check that the conditions" in result.reason) == ("stalled", True)
    assert result.error_estimate > 1e-2


def test_checkpoint_resumes_a_stopped_run_bitwise(tmp_path):
    problem, path, steps = (compute_poisson_residual, INTERVAL, ENDS), tmp_path / "run.npz", []
    stopped = solve_small(
        *problem, checkpoint=path, callback=lambda now: steps.append(now) or now.step == 4
    )
    assert (stopped.status, len(stopped.history)) == ("stopped", 4)
    assert gap(steps[-1](X), stopped(X)) == 0
    original, resumed = solve_small(*problem), solve_small(*problem, checkpoint=path)
    assert (gap(resumed(X), original(X)), resumed.error_estimate) == (0, original.error_estimate)
    assert solve_small(*problem, timeout=0).status == "timeout"


class ConstrainedModel(eqx.Module):
    network: eqx.nn.MLP

    def __call__(self, z):
        return z[0] * (1 - z[0]) * self.network(z)


def test_own_model_is_used_as_it_is_and_loads_with_a_template(tmp_path):
    model, template = (
        ConstrainedModel(eqx.nn.MLP(1, "scalar", 8, 1, jnp.tanh, key=jax.random.key(seed)))
        for seed in range(2)
    )
    result = pde.solve_pde(compute_poisson_residual, INTERVAL, ENDS, model=model, rtol=1e-5)
    assert_solved(result, X, np.sin(np.pi * X), 1e-5)
    assert result(1.0) == 0
    result.save(tmp_path / "solution")
    assert gap(pde.load_solution(tmp_path / "solution", model=template)(X), result(X)) == 0
    with pytest.raises(ValueError, match=r"ConstrainedModel.*model="):
        pde.load_solution(tmp_path / "solution")
    ring = pde.Box([0], [1], periodic=0)
    with pytest.raises(ValueError, match="periodic along axis 0, but model is not"):
        pde.solve_pde(compute_poisson_residual, ring, [pde.Observations([0], [0])], model=model)


def test_float32_ends_at_three_digits():
    with jax.enable_x64(False):
        result = solve_small(compute_poisson_residual, INTERVAL, ENDS)
        assert_solved(result, X, np.sin(np.pi * X), 1e-3)


def test_derivatives_equal_their_closed_forms():
    def compute_field(z):
        return jnp.array([jnp.sin(2 * z[0]) * z[1] ** 3, z[0]])

    mixed = differentiate(differentiate(compute_field, 0, 4), -1)(np.array([1, 2]))
    assert gap(mixed, [16 * np.sin(2) * 12, 0]) < 1e-14


SQUARE = pde.Box([0, 0], [1, 1])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"conditions": []}, "conditions is empty"),
        ({"conditions": [0.0]}, r"conditions\[0\] must be a Dirichlet"),
        ({"domain": INTERVAL - pde.Box([-1], [2])}, "is empty"),
        ({"conditions": [pde.Dirichlet(INTERVAL.interior.select(lambda z: z[0] > 2), 0)]}, "empty"),
        ({"conditions": [pde.Dirichlet(INTERVAL.boundary, [0, 1])]}, r"value has shape \(2,\)"),
        ({"conditions": [pde.Dirichlet(INTERVAL.boundary, 0, 1)]}, "component must index the 1"),
        ({"conditions": [pde.Dirichlet(SQUARE.boundary, 0)]}, r"conditions\[0\] must have 1 coord"),
        ({"conditions": [pde.Observations([[0, 0]], [0])]}, "must have 1 coordinates"),
        ({"conditions": [pde.Observations([0], [[0, 1]])]}, r"value has shape \(2,\)"),
        ({"equation": lambda u, z: u(z) - z[1]}, "indexes past the end of the point"),
        ({"equation": lambda u, z: u(jnp.zeros(2))}, r"1 coordinates .* shape \(2,\)"),
        ({"equation": lambda u, z: differentiate(u, 1)(z)}, "axis=1 must index"),
        ({"equation": lambda u, z: u(z) - jnp.log(z[0] - 0.1)}, r"at the point \[0\.0\d+\]"),
        ({"coefficients": 1.0}, r"function of \(u, z, coefficients\)"),
        ({"model": pde.MLP(INTERVAL, 2)}, "output_count is 1"),
        ({"rtol": -1}, "rtol must be"),
        ({"timeout": -1}, "timeout must be"),
    ],
)
def test_invalid_input_raises_before_training(changes, message):
    arguments = {"equation": compute_poisson_residual, "domain": INTERVAL, "conditions": ENDS}
    with pytest.raises((ValueError, TypeError), match=message):
        pde.solve_pde(**arguments | changes, callback=pytest.fail)
