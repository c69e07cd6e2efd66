"""The steps of a run, as a NumPy structured array with one entry for each step."""

import functools

import numpy as np

from orbigrad.linalg.solver import ROUTE_NAMES
from orbigrad.training.state import StepInfo

type Records = np.ndarray


@functools.cache
def get_record_dtype(loss_count: int) -> np.dtype:
    floats = [(name, float) for name in ("seconds", "validation", "damping", "step_size")]
    return np.dtype([*floats, ("route", "U16"), ("row_count", int), ("losses", float, loss_count)])


def create_records(info: StepInfo, row_count: int) -> Records:
    """Return a record for each iteration. The run fills in its time and validation loss."""
    records = np.zeros(len(info.losses), get_record_dtype(info.losses.shape[1]))
    records["damping"], records["step_size"] = info.damping, info.step_size * info.is_accepted
    records["route"] = np.array(ROUTE_NAMES)[info.route]
    records["row_count"], records["losses"] = row_count, info.losses
    return records


def create_restart_record(losses: np.ndarray, row_count: int) -> Records:
    """Return the record of a move that is no damped step, such as the escape from a saddle."""
    record = np.zeros(1, get_record_dtype(len(losses)))
    record["route"], record["row_count"], record["losses"] = "qr", row_count, losses
    return record


def get_total_losses(records: Records) -> np.ndarray:
    return records["losses"].sum(1)
