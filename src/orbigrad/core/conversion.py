"""The one conversion of the user's values to JAX arrays. It preserves each value or raises.

`label` names the argument in error messages, for example "Term 'fit': data[0]".
"""

import datetime
import numbers
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PRECISION_ADVICE = (
    "Subtract an offset or rescale the values, or compute in 64 bits: call "
    "jax.config.update('jax_enable_x64', True) and use float64 params."
)
_TIME_TYPES = (datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64)

# Any large random sample has a few values that round to the same float32, which is harmless.
# Merging is significant if the merged values are this far apart, relative to the column's range,
_MAX_MERGED_GAP = 1e-4
# or if it affects this fraction of the distinct values of integers or of a column with an offset.
_MAX_MERGED_FRACTION = 0.1
_MIN_OFFSET_TO_RANGE = 100


def read_array(value: Any, label: str) -> Array | np.ndarray:
    """Return a numeric array with the precision and the mask of `value`.

    The missing values of pandas become NaN. JAX arrays are returned unchanged.
    """
    if isinstance(value, jax.Array):
        return value
    pandas = sys.modules.get("pandas")  # imported by whoever passes its types
    if pandas and isinstance(value, pandas.DataFrame) and value.shape[1]:
        return _read_data_frame(value, label)
    if pandas and isinstance(value, pandas.Series | pandas.Index):
        value = value.array
    if getattr(getattr(value, "dtype", None), "kind", None) in ("M", "m"):
        raise _make_time_error(label, f"dtype {value.dtype}")
    if isinstance(value, np.ma.MaskedArray) and value.dtype.names is None:
        filled = read_array(value.filled(0) if value.dtype == object else value.data, label)
        return np.ma.array(filled, mask=np.ma.getmaskarray(value))
    try:
        if isinstance(value, list | tuple) and _contains_masked_array(value):
            return np.ma.stack([read_array(item, label) for item in value])
        array = np.asarray(value)
    except TypeError, ValueError:
        raise _make_type_error(label) from None
    if array.dtype.kind in "Mm":
        raise _make_time_error(label, f"dtype {array.dtype}")
    if array.dtype == object:
        return _read_objects(array, label)
    if not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
        raise _make_type_error(label)
    return array


def convert_samples(array: Array | np.ndarray, label: str, keep_distinct: bool = True) -> Array:
    """Convert an unmasked result of `read_array`, with samples on axis 0, to JAX's precision."""
    if isinstance(array, jax.Array):
        return array
    dtype = _get_jax_dtype(array.dtype)
    require_in_range(np.atleast_1d(array), dtype, label, by_column=True)
    if keep_distinct and dtype != array.dtype and dtype.kind in "fc":
        _require_distinct(array, dtype, label)
    with jax.ensure_compile_time_eval():  # so that constants are validated under jit too
        return _copy_to_device(array, dtype)


def convert_parameter(leaf: Any, dtype: Any, label: object) -> Array:
    """Convert a trainable leaf to `dtype`, or to JAX's substitute for it."""
    dtype = _get_jax_dtype(np.dtype(dtype))
    if not isinstance(leaf, jax.Array):
        if np.ma.is_masked(leaf):
            raise ValueError(f"{label} has masked entries. Give each entry a start value.")
        leaf = np.asarray(leaf)
        require_in_range(leaf, dtype, label)
        return _copy_to_device(leaf, dtype)
    return jnp.array(leaf, dtype)


def _copy_to_device(array: np.ndarray, dtype: np.dtype) -> Array:
    """Unlike `jnp.array`, this compiles nothing for a new shape."""
    return jax.device_put(np.array(array, dtype, order="C"), may_alias=True)


def require_in_range(array: np.ndarray, dtype: Any, label: object, by_column: bool = False) -> None:
    """Raise `ValueError` if a value overflows `dtype`, or if a whole array or column underflows."""
    dtype = _get_jax_dtype(np.dtype(dtype))
    if dtype.itemsize >= array.dtype.itemsize or not array.size:
        return
    if dtype.kind in "iu":
        values = np.array([array.min(), array.max()])
        is_invalid = (values < np.iinfo(dtype).min) | (values > np.iinfo(dtype).max)
    else:
        axis = 0 if by_column and len(array) > 1 else None
        values = np.ravel(np.abs(array).max(axis, initial=0, where=np.isfinite(array)))
        limits = jnp.finfo(dtype)
        is_invalid = (values > float(limits.max)) | ((values > 0) & (values < float(limits.tiny)))
    if is_invalid.any():
        raise ValueError(
            f"{label} has a value of magnitude {abs(values[is_invalid][0].item())}, which is "
            f"outside the range of {dtype}. {PRECISION_ADVICE}"
        )


def find_merged_values(array: np.ndarray, dtype: Any) -> tuple[Any, Any] | None:
    """Return two values of a column that round to one `dtype` value, if merging is significant."""
    if array.dtype.kind == "c":
        real_dtype = jnp.finfo(dtype).dtype
        parts = (find_merged_values(part, real_dtype) for part in (array.real, array.imag))
        return next(filter(None, parts), None)
    if array.size < 2:
        return None
    columns = array.reshape(len(array) if len(array) > 1 else array.size, -1)
    with np.errstate(all="ignore"):
        low, high = np.fmin.reduce(columns).astype(float), np.fmax.reduce(columns).astype(float)
        magnitude = np.maximum(-low, high)
        has_offset = magnitude > _MIN_OFFSET_TO_RANGE * (high - low)
        has_inexact_integers = magnitude * float(jnp.finfo(dtype).eps) >= 2
        for index in np.flatnonzero(has_offset | has_inexact_integers):
            if merged := _find_merged_in_column(columns[:, index], dtype, has_offset[index]):
                return merged
    return None


def _find_merged_in_column(
    column: np.ndarray, dtype: Any, has_offset: bool
) -> tuple[Any, Any] | None:
    values = np.unique(column[np.isfinite(column)])
    gaps = np.diff(values)
    is_merged = np.diff(values.astype(dtype)) == 0
    are_integers = column.dtype.kind in "iu"
    if not are_integers:
        # Values that differ by their own round-off, such as 0.1 + 0.2 and 0.3, are not distinct.
        is_merged &= gaps > 64 * np.finfo(float).eps * np.abs(values[1:])
        are_integers = np.all((values % 1 == 0) & (np.abs(values) < 2**53))
    if not is_merged.any():
        return None
    index = np.argmax(np.where(is_merged, gaps, 0))
    is_wide_gap = gaps[index] > _MAX_MERGED_GAP * (float(values[-1]) - float(values[0]))
    is_frequent = (has_offset or are_integers) and is_merged.mean() > _MAX_MERGED_FRACTION
    return (values[index], values[index + 1]) if is_wide_gap or is_frequent else None


def _require_distinct(array: np.ndarray, dtype: Any, label: str) -> None:
    if merged := find_merged_values(array, dtype):
        raise ValueError(
            f"{label} has distinct values, such as {merged[0]} and {merged[1]}, that are equal "
            f"in {np.dtype(dtype)}. {PRECISION_ADVICE}"
        )


def _get_jax_dtype(dtype: np.dtype) -> np.dtype:
    """Return `dtype` in native byte order, and at most as wide as JAX currently supports."""
    substitutes = {np.longdouble: np.float64, np.clongdouble: np.complex128}
    return np.dtype(jax.dtypes.canonicalize_dtype(substitutes.get(dtype.type, dtype.type)))


def _contains_masked_array(items: list[Any] | tuple[Any, ...]) -> bool:
    types = set(map(type, items))
    if any(issubclass(item_type, np.ma.MaskedArray) for item_type in types):
        return True
    nested = (item for item in items if isinstance(item, list | tuple))
    return bool(types & {list, tuple}) and any(map(_contains_masked_array, nested))


def _read_data_frame(frame: Any, label: str) -> np.ndarray:
    """Convert column by column, because NumPy's common dtype of bool and float is object."""
    labels = [f"{label}, column {name!r}," for name in frame.columns]
    columns = [
        np.asarray(read_array(column, column_label))
        for (_, column), column_label in zip(frame.items(), labels, strict=True)
    ]
    array = np.stack(columns, axis=1)
    for column, column_label in zip(columns, labels, strict=True):
        if column.dtype.kind in "iu" and array.dtype.kind == "f":
            _require_distinct(column, array.dtype, column_label)
    return array


def _read_objects(array: np.ndarray, label: str) -> np.ndarray:
    """Read an object array of numbers. NumPy's own cast would also parse strings."""
    missing = getattr(sys.modules.get("pandas"), "NA", None)
    items = [np.nan if item is None or item is missing else item for item in array.flat]
    for item_type in set(map(type, items)):
        if issubclass(item_type, _TIME_TYPES) or item_type.__name__ == "Period":
            raise _make_time_error(label, f"values of type {item_type.__name__}")
        if not issubclass(item_type, numbers.Number | np.bool_):
            raise _make_type_error(label)
    values = np.array(items).reshape(array.shape)
    # Decimals, fractions and integers beyond 64 bits remain objects.
    return values.astype(float) if values.dtype == object else values


def _make_type_error(label: str) -> TypeError:
    return TypeError(
        f"{label} is not a rectangular array of numbers. "
        "Encode text as numbers, and give every sample the same shape."
    )


def _make_time_error(label: str, description: str) -> TypeError:
    return TypeError(
        f"{label} has {description}, and dates and durations have no implicit unit. Convert them "
        "to numbers, for example with (t - t.min()) / np.timedelta64(1, 'D') for days."
    )
