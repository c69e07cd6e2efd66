"""The checkpoint format: the key under which each entry of a run's state is stored.

The keys and codes here are fixed by released files. Only the attribute paths may be renamed. A new
entry needs a new format version, and belongs in `_OPTIONAL_KEYS`.
"""

import copy
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from orbigrad.training.records import Records, get_record_dtype
from orbigrad.training.run import RunState
from orbigrad.training.state import Termination
from orbigrad.training.strategies.adaptive import AdaptiveState
from orbigrad.training.strategies.full_batch import FullBatchState
from orbigrad.training.strategies.minibatch import MinibatchState
from orbigrad.training.strategies.resampling import ResamplingState

type Schema = dict[str, str]  # from attribute paths to keys


def _nest(attribute: str, key: str, schema: Schema) -> Schema:
    return {f"{attribute}.{path}": f"{key}/{name}" for path, name in schema.items()}


_LM_STATE = {
    "damping": "damping",
    "rejection_count": "refusals",
    "curvature_scale": "stiffness",
    "predicted_reduction": "promised",
    "rank": "rank",
}
_SNAPSHOT = {"params": "0"} | _nest("lm_state", "1", _LM_STATE)
_COMMON = {"params": "leaves", "loss": "loss", "termination": "outcome"}
_COMMON |= _nest("lm_state", "control", _LM_STATE)
_SUBSAMPLING = {
    "subsampling.stage_index": "rung",
    "subsampling.draw_count": "draws",
    "subsampling.generalization_gap": "overfit",
}
_FULL_BATCH = {
    "current_params": "walker",
    "has_unaccepted_iterate": "strayed",
    "sketch_size": "columns",
}
_SUBSAMPLE_PROGRESS = {
    "progress.sample_losses.scores": "survey/scores",
    "progress.best_params": "lowest/0",
    "progress.best_record": "lowest/1",
    "progress.stall_count": "idle",
    "progress.reference_loss": "mark",
    "progress.has_stepped": "gained",
    **_nest("progress.second_last_step", "recent/0", _SNAPSHOT),
    **_nest("progress.last_step", "recent/1", _SNAPSHOT),
}
_RESAMPLING = {
    "step_count": "step",
    "stationary_count": "resting",
    "rollback_params": "anchor",
    "draw_params": "drawn_at",
    "min_damping": "floor",
    "window_dampings": "dampings",
    "noisy_step_count": "noisy_step_count",
}
_ADAPTIVE = {
    "step_count": "step",
    "counts": "counts",
    "traces": "traces",
    "gaps": "gaps",
    "best_params": "best/leaves",
    "best_losses": "best/losses",
    "milestone_vectors": "milestones/vectors",
    "milestone_losses": "milestones/losses",
    "milestone_work": "milestones/work",
    "work": "work",
    "retained_leaves": "retained",
}
_OPTIMIZER_STATE = {
    "velocity": "velocity",
    "trust_damping": "caution",
    "batch_hash": "batch",
    "loss": "loss",
    "trend.mean": "trend/mean",
    "trend.minimum": "trend/least",
    "trend.stall_count": "trend/age",
    **_nest("lm_state", "control", _LM_STATE),
}
_MINIBATCH = {
    "draw_count": "draws",
    "best.params": "best_snapshot/leaves",
    "best.loss": "best_snapshot/loss",
    **_nest("optimizer_state", "carried", _OPTIMIZER_STATE),
}
_BEST_STEP = {"params": "leaves", "step": "step", "loss": "loss", "validation_loss": "validation"}

# Entries that earlier versions lack. They keep their initial values.
_OPTIONAL_KEYS = "course/carried/trend/", "course/best_snapshot/", "course/noisy_step_count"
_TERMINATIONS = (
    Termination.NONE,
    Termination.ZERO_RESIDUAL,
    Termination.STATIONARY,
    Termination.NO_PROGRESS,
    Termination.ZERO_JACOBIAN,
    Termination.NOT_FINITE,
    Termination.SAMPLING_NOISE,
    Termination.STAGNATION,
)
_DEFAULT_ROUTES = "cholesky", "qr", "sketch"  # versions 1 and 2 have no list of their own
# The columns of a table of steps, before the loss of each term. A single step has no times.
_STEP_COLUMNS = "route", "damping", "step_size", "row_count"
_TABLE_COLUMNS = "seconds", "validation", *_STEP_COLUMNS


def _get_schema(state: RunState) -> Schema:
    match state.strategy_state:
        case FullBatchState(progress=None):
            own = _FULL_BATCH | _SUBSAMPLING
        case FullBatchState():
            own = _FULL_BATCH | _SUBSAMPLING | _SUBSAMPLE_PROGRESS
        case ResamplingState():
            own = _RESAMPLING | _SUBSAMPLING
        case AdaptiveState():
            own = _ADAPTIVE
        case MinibatchState():
            own = _MINIBATCH
        case other:
            raise TypeError(f"{type(other).__name__} has no checkpoint schema.")
    schema = _nest("strategy_state", "course", _COMMON | own) | _nest("best", "best", _BEST_STEP)
    return schema | {"records": "table"}


def serialize_state(state: RunState) -> dict[str, np.ndarray]:
    values = {key: operator.attrgetter(path)(state) for path, key in _get_schema(state).items()}
    used_routes = {
        route
        for value in values.values()
        if _is_records(value)
        for route in np.unique(value["route"])
    }
    routes = [*_DEFAULT_ROUTES, *sorted(used_routes - {*_DEFAULT_ROUTES})]
    arrays = {"routes": np.array(routes)}
    for key, value in values.items():
        arrays.update(_encode(key, value, routes))
    return arrays


def deserialize_state(arrays: Mapping[str, np.ndarray], initial: RunState) -> RunState:
    """Return the stored state. `initial` supplies its structure, its dtypes and missing entries."""
    state, routes = initial, arrays.get("routes", np.array(_DEFAULT_ROUTES))
    for path, key in _get_schema(initial).items():
        is_stored = key in arrays or f"{key}/0" in arrays
        # Merged terms may give a run stages that it did not have when it was stored.
        if is_stored or not (key.startswith(_OPTIONAL_KEYS) or ".progress." in path):
            value = _decode(key, operator.attrgetter(path)(initial), arrays, routes)
            state = _replace_path(state, path.split("."), value)
    return state


def _replace_path(node: Any, path: Sequence[str], value: object) -> Any:
    name, *remainder = path
    child = _replace_path(getattr(node, name), remainder, value) if remainder else value
    return copy.replace(node, **{name: child})


def _is_records(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.names is not None


def _get_columns(key: str) -> tuple[str, ...]:
    return _TABLE_COLUMNS if key == "table" else _STEP_COLUMNS


def _encode(key: str, value: Any, routes: list[str]) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from _encode(f"{key}/{index}", item, routes)
    elif isinstance(value, Termination):
        yield key, np.asarray(_TERMINATIONS.index(value))
    elif _is_records(value):
        columns = {name: value[name] for name in _get_columns(key)}
        columns["route"] = (value["route"][:, None] == np.array(routes)).argmax(1)
        yield key, np.column_stack([*columns.values(), value["losses"]])
    else:  # the .npy format has no bfloat16
        is_bfloat16 = getattr(value, "dtype", None) == jnp.bfloat16
        yield key, np.asarray(value, np.float32 if is_bfloat16 else None)


def _decode(key: str, like: Any, arrays: Mapping[str, np.ndarray], routes: np.ndarray) -> Any:
    if isinstance(like, list | tuple):
        count = sum(name.rpartition("/")[0] == key for name in arrays)
        items = (
            _decode(f"{key}/{i}", like[min(i, len(like) - 1)], arrays, routes) for i in range(count)
        )
        return type(like)(items)
    stored = arrays[key]
    if isinstance(like, Termination):
        return _TERMINATIONS[int(stored)]
    if _is_records(like):
        return _decode_records(stored, _get_columns(key), routes)
    if isinstance(like, jax.Array):
        return jax.device_put(stored.astype(like.dtype))
    return type(like)(stored) if type(like) in (bool, int, float) else stored[()]


def _decode_records(table: np.ndarray, names: Sequence[str], routes: np.ndarray) -> Records:
    records = np.zeros(len(table), get_record_dtype(table.shape[1] - len(names)))
    records["losses"] = table[:, len(names) :]
    # The placeholder for a step that has not been taken is infinite in every column.
    columns = np.where(np.isinf(table).all(1, keepdims=True), 0, table).T
    for name, column in zip(names, columns, strict=False):
        records[name] = routes[column.astype(int)] if name == "route" else column
    return records
