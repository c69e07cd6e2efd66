"""The elementary domains."""

import math
import numbers
from collections.abc import Sequence
from typing import override

import numpy as np
from jax.typing import ArrayLike

from orbigrad.pde.domains import Domain


def _read_coordinates(values: ArrayLike | Sequence[object], name: str, ndim: int = 1) -> np.ndarray:
    array = np.array(values, float, ndmin=1)
    if array.ndim != ndim or not array.size or not np.isfinite(array).all():
        raise ValueError(f"{name} must be a {ndim}-D array of finite numbers, got {values!r}.")
    return array


class Box(Domain):
    """The points with `lower` ≤ z ≤ `upper`, in any dimension.

    Args:
        lower: The least value of each coordinate.
        upper: The greatest value of each coordinate.
        periodic: The axes along which the solution is periodic. Their faces are no boundary.
    """

    def __init__(
        self,
        lower: ArrayLike | Sequence[float],
        upper: ArrayLike | Sequence[float],
        periodic: Sequence[int] | int = (),
    ) -> None:
        self.lower, self.upper = (
            _read_coordinates(lower, "lower"),
            _read_coordinates(upper, "upper"),
        )
        if self.lower.shape != self.upper.shape:
            raise ValueError(f"lower and upper must have one length, got {lower} and {upper}.")
        if (self.lower >= self.upper).any():
            raise ValueError(f"The Box is empty: lower {lower} must be below upper {upper}.")
        axes = np.atleast_1d(periodic)
        if axes.size and (
            axes.dtype.kind not in "iu" or not np.isin(axes, range(self.dimension)).all()
        ):
            raise ValueError(
                f"periodic must list axes from 0 to {self.dimension - 1}, got {periodic!r}."
            )
        self.periodic = tuple(sorted(set(axes.tolist())))
        widths = self.upper - self.lower
        self._face_areas = np.array([np.delete(widths, i).prod() for i in range(self.dimension)])
        self._face_areas[list(self.periodic)] = 0
        self.surface_measure = 2 * self._face_areas.sum()

    @override
    def test_points(self, points: np.ndarray) -> np.ndarray:
        return ((self.lower <= points) & (points <= self.upper)).all(1)

    @override
    def propose_boundary(self, rng: np.random.Generator, count: int) -> np.ndarray:
        if not self.surface_measure:
            return np.zeros((0, 2 * self.dimension))
        axes = rng.choice(self.dimension, count, p=self._face_areas / self._face_areas.sum())
        normals = np.eye(self.dimension)[axes] * rng.choice([-1, 1], (count, 1))
        points = rng.uniform(self.lower, self.upper, (count, self.dimension))
        points = np.select([normals < 0, normals > 0], [self.lower, self.upper], points)
        return np.hstack([points, normals])

    def __repr__(self) -> str:
        suffix = f", periodic={self.periodic}" if self.periodic else ""
        return f"Box({self.lower.tolist()}, {self.upper.tolist()}{suffix})"


class Ball(Domain):
    """The points within `radius` of `center`, in any dimension."""

    def __init__(self, center: ArrayLike | Sequence[float], radius: float) -> None:
        if not (isinstance(radius, numbers.Real) and 0 < float(radius) < np.inf):
            raise ValueError(
                f"The Ball is empty or unbounded: radius must be positive, got {radius!r}."
            )
        self.center, self.radius = _read_coordinates(center, "center"), float(radius)
        self.lower, self.upper = self.center - self.radius, self.center + self.radius
        half = self.dimension / 2
        unit_area = 2 * math.exp(half * math.log(math.pi) - math.lgamma(half))
        self.surface_measure = unit_area * self.radius ** (self.dimension - 1)

    @override
    def test_points(self, points: np.ndarray) -> np.ndarray:
        return ((points - self.center) ** 2).sum(1) <= self.radius**2

    @override
    def propose_interior(self, rng: np.random.Generator, count: int) -> np.ndarray:
        radii = self.radius * rng.random((count, 1)) ** (1 / self.dimension)
        return self.center + radii * self._draw_directions(rng, count)

    @override
    def propose_boundary(self, rng: np.random.Generator, count: int) -> np.ndarray:
        normals = self._draw_directions(rng, count)
        return np.hstack([self.center + self.radius * normals, normals])

    def _draw_directions(self, rng: np.random.Generator, count: int) -> np.ndarray:
        vectors = rng.normal(size=(count, self.dimension))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def __repr__(self) -> str:
        return f"Ball({self.center.tolist()}, {self.radius:g})"


class Polygon(Domain):
    """The simple polygon with these `vertices`, of shape (count, 2), in either orientation."""

    def __init__(self, vertices: ArrayLike | Sequence[Sequence[float]]) -> None:
        points = _read_coordinates(vertices, "vertices", ndim=2)
        if points.shape[1] != 2:
            raise ValueError(f"vertices must have shape (count, 2), got {points.shape}.")
        points = points[(points != np.roll(points, -1, 0)).any(1)]  # such as a repeated first one
        edges = np.roll(points, -1, 0) - points
        if _has_crossing(points, edges):
            raise ValueError("The Polygon's edges cross. List its vertices along its boundary.")
        area = _cross(points - points[:1], edges).sum() / 2
        self._lengths = np.hypot(*edges.T)
        self.surface_measure = self._lengths.sum()
        if abs(area) <= 1e-14 * self.surface_measure**2:
            raise ValueError("The Polygon is empty. Give three or more vertices, not on one line.")
        self.vertices, self._edges = points, edges
        self.lower, self.upper = points.min(0), points.max(0)
        self._normals = np.sign(area) * edges[:, ::-1] * [1, -1] / self._lengths[:, None]

    @override
    def test_points(self, points: np.ndarray) -> np.ndarray:
        """Count the edges that a ray from each point crosses."""
        is_inside, heights = np.zeros(len(points), bool), points[:, 1]
        for start, end in zip(self.vertices, np.roll(self.vertices, -1, 0), strict=True):
            is_left = (_cross(end - start, points - start) > 0) == (end[1] > start[1])
            is_inside ^= ((start[1] > heights) != (end[1] > heights)) & is_left
        return is_inside

    @override
    def propose_boundary(self, rng: np.random.Generator, count: int) -> np.ndarray:
        indices = rng.choice(len(self._edges), count, p=self._lengths / self.surface_measure)
        points = self.vertices[indices] + rng.random((count, 1)) * self._edges[indices]
        return np.hstack([points, self._normals[indices]])

    def __repr__(self) -> str:
        return f"Polygon({len(self.vertices)} vertices)"


def _cross(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left[..., 0] * right[..., 1] - left[..., 1] * right[..., 0]


def _has_crossing(starts: np.ndarray, edges: np.ndarray) -> bool:
    """Two edges cross if the ends of each lie on opposite sides of the other."""
    ends = np.roll(starts, -1, 0)
    for start, end, edge in zip(starts, ends, edges, strict=True):
        splits_others = _cross(edge, starts - start) * _cross(edge, ends - start) < 0
        is_split = _cross(edges, start - starts) * _cross(edges, end - starts) < 0
        if (splits_others & is_split).any():
            return True
    return False
