"""Operations on samples that are sharded over the devices of JAX's current mesh, if any."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from orbigrad.core.chunks import fold_chunks, map_chunks, slice_samples
from orbigrad.core.trees import PyTree


def get_mesh(tree: PyTree) -> AbstractMesh | None:
    """Return the current mesh, or else that of the arrays in `tree`. None within `shard_map`."""
    arrays = (leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array))
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)]
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None or AxisType.Manual in mesh.axis_types else mesh


def get_device_count(tree: PyTree = None) -> int:
    return 1 if (mesh := get_mesh(tree)) is None else mesh.size


def get_axis_names() -> tuple[str, ...]:
    return jax.sharding.get_abstract_mesh().axis_names


def map_devices[T](fn: Callable[..., T], *samples: PyTree, is_replicated: bool = False) -> T:
    """Apply `fn` to each device's shard of `samples`, and concatenate the results on axis 0.

    With `is_replicated`, all devices compute the same result, which is returned once. The last
    sample is repeated until the sample count is a multiple of the device count.
    """

    def pad_leaf(x: Array) -> Array:
        pad_count = -len(x) % get_device_count()
        return jnp.concatenate([x, jnp.broadcast_to(x[-1], (pad_count, *x.shape[1:]))])

    samples = jax.tree.map(pad_leaf, samples)
    in_spec = PartitionSpec(get_axis_names())
    out_spec = PartitionSpec() if is_replicated else in_spec
    return jax.shard_map(fn, in_specs=in_spec, out_specs=out_spec, check_vma=False)(*samples)


def all_gather[T](tree: T) -> T:
    """Concatenate the arrays of all devices on axis 0. Valid only within `map_devices`."""
    return jax.tree.map(lambda x: lax.all_gather(x, get_axis_names(), tiled=True), tree)


def replicate[T](tree: T) -> T:
    return tree if get_mesh(None) is None else lax.with_sharding_constraint(tree, PartitionSpec())


def map_samples[T](fn: Callable[[PyTree], T], samples: PyTree, max_size: int) -> T:
    """Return `vmap(fn)(samples)`, in chunks of at most `max_size`. The result stays sharded."""
    if get_device_count() == 1:
        return map_chunks(fn, samples, max_size)
    sample_count = len(jax.tree.leaves(samples)[0])
    padded = map_devices(lambda shard: map_chunks(fn, shard, max_size), samples)
    return jax.tree.map(lambda x: x[:sample_count], padded)


def sum_over_devices(total: Array, partial_sum: Array) -> Array:
    return total + lax.psum(partial_sum, get_axis_names())


def fold_samples(
    accumulate: Callable[[Array, PyTree, Array], Array],
    total: Array,
    samples: PyTree,
    max_size: int,
    merge: Callable[[Array, Array], Array] = sum_over_devices,
) -> Array:
    """Run `accumulate(total, chunk, is_new)` over `samples`. `is_new` is False for repeated ones.

    With several devices, each starts from zero, and `merge(total, result)` combines the results.
    """
    sample_count = len(jax.tree.leaves(samples)[0])

    def fold_shard(initial: Array, shard: PyTree, offset: ArrayLike) -> Array:
        def process_chunk(carry: Array, start: ArrayLike, size: int, is_new: Array) -> Array:
            is_new &= offset + start + jnp.arange(size) < sample_count
            return accumulate(carry, slice_samples(shard, start, size), is_new)

        return fold_chunks(process_chunk, initial, len(jax.tree.leaves(shard)[0]), max_size)

    def fold_and_merge(shard: PyTree) -> Array:
        offset = lax.axis_index(get_axis_names()) * len(jax.tree.leaves(shard)[0])
        return merge(total, fold_shard(jnp.zeros(total.shape, total.dtype), shard, offset))

    if get_device_count() == 1:
        return fold_shard(total, samples, 0)
    return map_devices(fold_and_merge, samples, is_replicated=True)


def replicate_like[T](reference: PyTree, tree: T) -> T:
    """Replicate `tree` over the mesh of `reference`, or else over the current mesh, if any.

    A compiled function of both returns that sharding, so a second call does not recompile.
    """
    shardings = (getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(reference))
    meshes = (sharding.mesh for sharding in shardings if isinstance(sharding, NamedSharding))
    mesh = next(meshes, None) or jax.sharding.get_mesh()
    return tree if mesh.empty else jax.device_put(tree, NamedSharding(mesh, PartitionSpec()))
