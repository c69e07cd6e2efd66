"""Domains and regions against closed forms of their geometry."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orbigrad.pde import Ball, Box, Polygon, SpaceTime

SQUARE, L_VERTICES = Box([-1, -1], [1, 1]), [(-1, -1), (1, -1), (1, 0), (0, 0), (0, 1), (-1, 1)]
LENS_AREA = 2 * np.pi / 3 - 3**0.5 / 2
# Each domain with its volume and the measure of its boundary.
DOMAINS = {
    "interval": (Box([2], [5]), 3, 2),
    "box": (Box([0, 0, 0], [1, 2, 3]), 6, 22),
    "ball": (Ball([1, 0, 0], 2), 32 * np.pi / 3, 16 * np.pi),
    "polygon": (Polygon(L_VERTICES), 3, 8),
    "closed clockwise polygon": (Polygon([(0, 0), (0, 3), (4, 0), (0, 0)]), 6, 12),
    "difference with shared faces": (SQUARE - Box([0, 0], [1, 1]), 3, 8),
    "hole": (SQUARE - Ball([0.2, 0], 0.5), 4 - np.pi / 4, 8 + np.pi),
    "touching union": (SQUARE | Box([1, -1], [2, 0]), 5, 10),
    "overlapping union": (SQUARE | Box([0, -1], [2, 1]), 6, 10),
    "lens": (Ball([0, 0], 1) & Ball([1, 0], 1), LENS_AREA, 4 * np.pi / 3),
    "nested": ((SQUARE - Box([0, 0], [2, 2])) | Box([0.5, 0.5], [1, 1]), 3.25, 10),
}


@pytest.mark.parametrize("name", DOMAINS)
def test_boundary_satisfies_the_divergence_theorem(rng, name):
    domain, volume, area = DOMAINS[name]
    points, normals = domain.boundary.with_normals().sample(rng, 200_000)
    inside = domain.interior.sample(rng, 100_000)
    offsets, centroid = points - inside.mean(0), np.zeros(domain.dimension)
    np.testing.assert_allclose(np.linalg.norm(normals, axis=1), 1, rtol=1e-14)
    # ∮ x⊗n = volume·I, and ∮ xᵢ²nᵢ = 2·volume·centroidᵢ.
    moments = area * offsets.T @ normals / len(points) / volume
    np.testing.assert_allclose(moments, np.eye(domain.dimension), atol=0.02)
    np.testing.assert_allclose(area * (offsets**2 * normals).mean(0) / volume, centroid, atol=0.04)
    assert domain.contains(inside).all()
    assert domain.contains(points - 1e-11 * normals).all()
    assert not domain.contains(points + 1e-11 * normals).any()


@settings(max_examples=25)
@given(st.integers(1, 12), st.floats(-6, 6), st.integers(0, 99))
def test_shell_is_uniform_in_any_dimension_and_unit(dimension, exponent, seed):
    rng, radius = np.random.default_rng(seed), 10**exponent
    center = radius * rng.normal(size=dimension)
    shell = Ball(center, radius) - Ball(center, radius * 0.5 ** (1 / dimension))
    volumes = (
        np.linalg.norm(shell.interior.sample(rng, 4000) - center, axis=1) / radius
    ) ** dimension
    np.testing.assert_allclose(np.quantile(volumes, [0, 0.5, 1]), [0.5, 0.75, 1], atol=0.02)
    points, normals = shell.boundary.with_normals().sample(rng, 200)
    distances = np.linalg.norm(points - center, axis=1, keepdims=True)
    signs = np.where(distances > 0.99 * radius, 1, -1)
    np.testing.assert_allclose(normals, signs * (points - center) / distances, atol=1e-12)


def test_space_time_has_a_lateral_boundary_and_an_initial_slice(rng):
    domain = SpaceTime(Ball([0, 0], 1), 2)
    points, normals = domain.boundary.with_normals().sample(rng, 5000)
    np.testing.assert_array_equal(normals, points * [1, 1, 0])
    points, normals = domain.initial.with_normals().sample(rng, 100)
    assert not points[:, 2].any()
    assert (normals == [0, 0, -1]).all()
    for space in (domain.space, Box([0], [1]), SQUARE - Ball([0, 0], 0.5)):
        inside = SpaceTime(space, 2).interior.sample(rng, 20_000)
        counts = np.histogram2d(inside[:, 0] > np.median(inside[:, 0]), inside[:, -1], (2, 4))[0]
        np.testing.assert_allclose(counts, 2500, rtol=0.08)


def test_periodic_faces_are_no_boundary(rng):
    channel = Box([0, 0], [4, 1], periodic=[0])
    for domain in (channel, channel - Box([0, 0], [1, 0.5]), channel & Box([0, 0], [4, 0.5])):
        assert domain.periodic == (0,)
        assert not np.isin(domain.boundary.sample(rng, 2000)[:, 0], [0, 4]).any()


def test_selection_keeps_normals_and_exact_coordinates(rng):
    lid = Box([0, 0], [1, 0.3]).boundary.select(lambda z: z[1] == 0.3).select(lambda z: z[0] < 0.01)
    points, normals = lid.with_normals().sample(rng, 500)
    assert (normals == [0, 1]).all()
    assert points[:, 0].mean() == pytest.approx(0.005, rel=0.1)


@pytest.mark.parametrize(
    ("create_region", "message"),
    [
        (lambda: Box([0, 1], [1, 1]), "Box is empty"),
        (lambda: Box([0], [1, 1]), "one length"),
        (lambda: Box([0], [np.inf]), "finite"),
        (lambda: Box([0, 0], [1, 1], periodic=[True, False]), "periodic must list axes"),
        (lambda: Ball([0], 0), "radius must be positive"),
        (lambda: Polygon([(0, 0), (1, 1), (2, 2)]), "Polygon is empty"),
        (lambda: Polygon([(0, 0), (2, 1), (1, 0), (0, 1)]), "edges cross"),
        (lambda: SQUARE - Ball([0], 1), "dimensions 2 and 1"),
        (lambda: SQUARE & Ball([5, 5], 1), "is empty"),
        (lambda: Box([0], [1], periodic=0) | Box([0], [2]), "extent of a periodic axis"),
        (lambda: SpaceTime(SQUARE, 0), "end_time must be"),
        (lambda: (SQUARE - Ball([0, 0], 2)).interior, "is empty"),
        (lambda: Box([0], [1], periodic=0).boundary, "periodic axis has no boundary"),
        (lambda: SQUARE.boundary.select(lambda z: z[0] > 1), r"select\(…\) is empty"),
        (lambda: SQUARE.boundary.select(jnp.abs), "one bool"),
    ],
)
def test_invalid_geometry_names_its_cause(rng, create_region, message):
    with pytest.raises(ValueError, match=message):
        create_region().sample(rng, 10)
