"""Pytrees in versioned files, without pickle."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from orbigrad.core.archive import ArchiveFormat
from orbigrad.core.trees import PyTree

PARAMS_FORMAT = ArchiveFormat("params file", version=1)

type Description = dict[str, Any]  # of one node, in JSON


def save_params(path: str | os.PathLike[str], params: PyTree) -> None:
    """Write a pytree to a `.npz` file with a format version and no pickle, atomically.

    Arrays, PRNG keys, numbers and strings are stored. Other leaves, such as a module's activation
    function, are not, and `load_params` takes them from `like`.
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"Call save_params(path, params). The path is a {type(path).__name__}.")
    PARAMS_FORMAT.write(Path(path), *encode_tree(params, "params"))


def load_params(path: str | os.PathLike[str], like: PyTree = None) -> PyTree:
    """Read a pytree that `save_params` wrote. Every leaf has the value and dtype that it had.

    Args:
        path: The file.
        like: A pytree of the same structure and shapes, such as a newly initialised model. It is
            required unless the tree consists of dicts, lists and tuples.
    """
    archive = PARAMS_FORMAT.read(Path(path))
    return decode_tree(archive.metadata, archive.arrays, "params", like)


def encode_tree(tree: PyTree, name: str) -> tuple[Description, dict[str, np.ndarray]]:
    """Return the metadata and the arrays of `tree`. The keys of the arrays start with `name`."""
    arrays, leaves = {}, []
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(tree)):
        description: Description = {"path": jax.tree_util.keystr(path)}
        if eqx.is_array(leaf):
            description |= {"shape": leaf.shape, "is_numpy": not isinstance(leaf, jax.Array)}
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                description["key_impl"], leaf = (
                    str(jax.random.key_impl(leaf)),
                    jax.random.key_data(leaf),
                )
            if np.ma.isMaskedArray(leaf) or leaf.dtype.hasobject:
                raise TypeError(f"{name}{description['path']} must be a plain array of numbers.")
            array = np.asarray(leaf)
            if array.dtype.type.__module__ != "numpy":  # .npy has no bfloat16 or float8
                description["dtype"], array = array.dtype.name, array.astype(np.float32)
            arrays[f"{name}/{index}"] = array
        elif type(leaf) is complex:
            description["complex"] = leaf.real, leaf.imag
        elif type(leaf) in (bool, int, float, str):
            description["value"] = leaf
        leaves.append(description)
    return {"structure": _encode_structure(tree), "leaves": leaves}, arrays


def decode_tree(
    metadata: Description,
    arrays: Mapping[str, np.ndarray],
    name: str,
    like: PyTree,
    argument: str = "like",
) -> PyTree:
    """The inverse of `encode_tree`. Error messages call `like` `argument`."""
    descriptions = metadata["leaves"]
    if like is None:
        like = _decode_structure(metadata["structure"], argument)
    else:
        _require_same_leaves(descriptions, like, argument)
    templates, structure = jax.tree.flatten(like)
    return structure.unflatten(
        _decode_leaf(description, arrays.get(f"{name}/{index}"), template)
        for index, (description, template) in enumerate(zip(descriptions, templates, strict=True))
    )


def _encode_structure(node: PyTree) -> Description:
    if node is None:
        return {"type": "none"}
    if type(node) in (list, tuple):
        return {"type": type(node).__name__, "items": list(map(_encode_structure, node))}
    if type(node) is dict and all(type(key) in (str, int) for key in node):
        return {"type": "dict", "items": [(k, _encode_structure(v)) for k, v in node.items()]}
    if eqx.is_array(node) or type(node) in (bool, int, float, complex, str):
        return {"type": "leaf"}
    return {"type": "other", "name": type(node).__name__}


def _decode_structure(description: Description, argument: str) -> PyTree:
    items = description.get("items", ())
    match description["type"]:
        case "none":
            return None
        case "leaf":
            return 0
        case "list":
            return [_decode_structure(item, argument) for item in items]
        case "tuple":
            return tuple(_decode_structure(item, argument) for item in items)
        case "dict":
            return {key: _decode_structure(item, argument) for key, item in items}
        case _:
            raise ValueError(
                f"The file holds a {description['name']}, and no code is stored. "
                f"Pass an object of the same structure as {argument}=."
            )


def _require_same_leaves(descriptions: list[Description], like: PyTree, argument: str) -> None:
    stored = [f"{leaf['path']} of shape {tuple(leaf.get('shape', ()))}" for leaf in descriptions]
    given = [
        f"{jax.tree_util.keystr(path)} of shape {tuple(getattr(leaf, 'shape', ()))}"
        for path, leaf in jax.tree.leaves_with_path(like)
    ]
    for expected, actual in zip(
        [*stored, "no further leaf"], [*given, "no further leaf"], strict=False
    ):
        if expected != actual:
            raise ValueError(f"The file has {expected} where {argument} has {actual}.")


def _decode_leaf(description: Description, array: np.ndarray | None, template: object) -> object:
    if "complex" in description:
        return complex(*description["complex"])
    if array is None:
        return description.get("value", template)
    if "key_impl" in description:
        return jax.random.wrap_key_data(jnp.asarray(array), impl=description["key_impl"])
    array = array.astype(jnp.dtype(description.get("dtype", array.dtype)), copy=False)
    # Without jax_enable_x64, a JAX array would round 64-bit values.
    if description["is_numpy"] or jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        return array[()]
    return jax.device_put(array)
