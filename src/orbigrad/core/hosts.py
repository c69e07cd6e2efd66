"""Communication between the processes of a `jax.distributed` job."""

import jax
import numpy as np
from jax.experimental import multihost_utils

from orbigrad.core.trees import PyTree


def spans_hosts(tree: PyTree) -> bool:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    return not all(array.is_fully_addressable for array in arrays)


def gather_from_hosts(is_multi_host: bool, *values: float) -> np.ndarray:
    """Return one row of `values` for each process. All processes get the same array."""
    row = np.array(values, np.float32 if is_multi_host else float)
    return multihost_utils.process_allgather(row) if is_multi_host else row[None]
