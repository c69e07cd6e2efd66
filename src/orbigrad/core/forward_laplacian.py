"""Propagate a value, its gradient and its Laplacian through a traced function.

For y = f(v), ∇y = f′·∇v and Δy = f′·Δv + Σᵢ f″[∂ᵢv, ∂ᵢv]. Every f′ and f″ comes from `jax.jvp` of
the primitive itself. The tables below only select a cheaper form of the same formula.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from orbigrad.core.program import Operation, Program, primitives, trace
from orbigrad.core.trees import PyTree


def _parse_names(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Linear in all floating-point inputs together.
_LINEAR = _parse_names(
    "add add_any sub neg select_n convert_element_type copy real imag conj complex reduce_sum "
    "cumsum reshape squeeze broadcast_in_dim transpose rev slice dynamic_slice gather pad split "
    "dynamic_update_slice concatenate stack unstack tile scatter-add fft"
)
_BILINEAR = frozenset({"mul", "dot_general", "conv_general_dilated"})
# Elementwise, and holomorphic for complex inputs.
_HOLOMORPHIC = _parse_names(
    "add add_any sub neg mul div pow integer_pow square sqrt rsqrt cbrt exp exp2 expm1 log log1p "
    "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh logistic one_minus_square"
)
_ELEMENTWISE = _HOLOMORPHIC | _parse_names(
    "abs sign max min erf erfc erf_inv lgamma digamma atan2 select_n convert_element_type "
    "eq ne lt le gt ge and or not is_finite stop_gradient"
)
# Their derivatives are infinite at an end of the domain, where their values are finite.
_SINGULAR = frozenset({"sqrt", "cbrt", "pow", "asin", "acos", "acosh"})


class UnsupportedProgramError(Exception):
    """The chain rule over single operations might differ from `jax.hessian`."""


@dataclass(frozen=True)
class Jet:
    """An array that depends on x.

    Attributes:
        gradient: Has one leading axis over the coordinates of x.
        laplacian: None where it is identically zero.
        is_constant: Marks the entries for which a `where` or a ReLU has selected a constant.
            Reverse mode gives them a zero derivative even if a later one is infinite.
    """

    value: Array
    gradient: Array
    laplacian: Array | None = None
    is_constant: Array | None = None


def propagate_laplacian(program: Program, leaves: Sequence[Array]) -> PyTree:
    """Return the Laplacian of each output of `program`, whose arguments `leaves` make up x.

    Raises:
        UnsupportedProgramError: For a mutable reference, for a value that varies over the devices
            of a `shard_map`, or for a custom derivative that is not also the derivative of the
            value that its rule returns.
    """
    if not all(map(_is_plain_array, [*program.types, *map(jax.typeof, leaves)])):
        raise UnsupportedProgramError
    sizes = [leaf.size for leaf in leaves]
    blocks = np.split(np.eye(sum(sizes)), np.cumsum(sizes)[:-1], axis=1)
    jets = [
        Jet(leaf, jnp.asarray(block.reshape(len(block), *leaf.shape), leaf.dtype))
        for leaf, block in zip(leaves, blocks, strict=True)
    ]
    outputs, _ = program.run(jets, functools.partial(_apply_operation, program))
    return jax.tree.map(lambda y: _get_laplacian(y) if _is_jet(y) else jnp.zeros_like(y), outputs)


def _is_plain_array(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and not aval.manual_axis_type.varying


def _is_jet(value: Any) -> bool:
    return isinstance(value, Jet)


def _get_laplacian(jet: Jet) -> Array:
    return jnp.zeros_like(jet.value) if jet.laplacian is None else jet.laplacian


def _apply_operation(program: Program, operation: Operation, *inputs: Any) -> Sequence[Any]:
    values = [x.value if _is_jet(x) else x for x in inputs]
    jet_indices = [i for i, x in enumerate(inputs) if _is_jet(x)]
    output_types = [program.types[i] for i in operation.outputs]
    varying = [i for i, aval in enumerate(output_types) if jnp.issubdtype(aval.dtype, jnp.inexact)]
    if not (jet_indices and varying):
        return operation.apply(*values)

    def apply_to(*arguments: Array) -> list[Array]:
        """Return the `varying` outputs, as a function of the inputs that depend on x."""
        replaced = dict(zip(jet_indices, arguments, strict=True))
        outputs = operation.apply(*(replaced.get(i, x) for i, x in enumerate(values)))
        return [outputs[i] for i in varying]

    name, jets = operation.primitive.name, [inputs[i] for i in jet_indices]
    is_linear = name in _LINEAR or (name in _BILINEAR and len(jets) == 1)
    is_linear |= name == "div" and jet_indices == [0]
    is_unary = len(jets) == len(output_types) == 1 and jets[0].value.shape == output_types[0].shape
    is_elementwise = is_unary and name in _HOLOMORPHIC
    if not (is_linear or is_elementwise or name in _BILINEAR):
        derivative = _trace_derivative(program, operation, apply_to, jets)
        varying = [varying[i] for i in _find_nonzero_tangents(derivative, len(jets))]
        is_elementwise = is_unary and _is_real_elementwise(derivative)

    outputs = list(operation.apply(*values))
    if not varying:
        return outputs
    is_constant = jets[0].is_constant if is_elementwise else None
    if is_linear:
        derivatives = _differentiate_linear(apply_to, jets)
    elif is_elementwise:
        mask = is_constant if name in _SINGULAR else None
        derivatives = [_differentiate_elementwise(apply_to, jets[0], mask)]
    else:
        derivatives = _differentiate_general(apply_to, jets)
    if name == "select_n" or (is_elementwise and name == "custom_jvp_call"):
        is_constant = _find_constant_entries(apply_to, jets)
    for i, (gradient, laplacian) in zip(varying, derivatives, strict=True):
        outputs[i] = Jet(outputs[i], gradient, laplacian, is_constant)
    return outputs


type _Function = Callable[..., list[Array]]
type _Derivatives = tuple[Array, Array | None]


def _push_forward(fn: _Function, jets: Sequence[Jet], tangents: Sequence[Array]) -> list[Array]:
    return jax.jvp(fn, [jet.value for jet in jets], list(tangents))[1]


def _differentiate_linear(fn: _Function, jets: Sequence[Jet]) -> list[_Derivatives]:
    push = functools.partial(_push_forward, fn, jets)
    gradients = jax.vmap(push)([jet.gradient for jet in jets])
    if all(jet.laplacian is None for jet in jets):
        return [(gradient, None) for gradient in gradients]
    return list(zip(gradients, push(list(map(_get_laplacian, jets))), strict=True))


def _differentiate_elementwise(fn: _Function, jet: Jet, is_constant: Array | None) -> _Derivatives:
    ones = jnp.ones_like(jet.value)
    first, second = jax.jvp(lambda v: jax.jvp(fn, (v,), (ones,))[1][0], (jet.value,), (ones,))
    if is_constant is not None:
        first, second = jnp.where(is_constant, 0, first), jnp.where(is_constant, 0, second)
    laplacian = second * jnp.sum(jnp.square(jet.gradient), 0)
    if jet.laplacian is not None:
        laplacian += first * jet.laplacian
    return first[None] * jet.gradient, laplacian


def _differentiate_general(fn: _Function, jets: Sequence[Jet]) -> list[_Derivatives]:
    def differentiate_twice(tangents: list[Array]) -> tuple[list[Array], list[Array]]:
        values = [jet.value for jet in jets]
        return jax.jvp(lambda *v: jax.jvp(fn, list(v), tangents)[1], values, tangents)

    gradients, curvatures = jax.vmap(differentiate_twice)([jet.gradient for jet in jets])
    laplacians = [jnp.sum(curvature, 0) for curvature in curvatures]
    if any(jet.laplacian is not None for jet in jets):
        pushed = _push_forward(fn, jets, list(map(_get_laplacian, jets)))
        laplacians = list(map(jnp.add, laplacians, pushed, strict=True))
    return list(zip(gradients, laplacians, strict=True))


def _find_constant_entries(fn: _Function, jets: Sequence[Jet]) -> Array:
    """A NaN tangent reaches every entry that no selection shields from it."""
    with jax.debug_nans(False):
        tangents = [jnp.full_like(jet.value, jnp.nan) for jet in jets]
        return ~jnp.isnan(_push_forward(fn, jets, tangents)[0])


def _trace_derivative(
    program: Program, operation: Operation, fn: _Function, jets: Sequence[Jet]
) -> Program:
    """Trace (values, tangents) ↦ (outputs, output tangents), and check its custom derivatives.

    `jax.hessian` differentiates the value that a custom rule returns. That gives the rule's own
    tangent again only if the rule obtains the value by calling the function.
    """
    single = dataclasses.replace(program, operations=[operation])
    if single.contains(primitives.custom_vjp_call_p):
        raise UnsupportedProgramError
    values = [jet.value for jet in jets]
    derivative = trace(functools.partial(jax.jvp, fn), values, values)
    if single.contains(primitives.custom_jvp_call_p):
        calls = [x for x in derivative.operations if _is_same_call(x, operation)]
        primal_outputs = derivative.outputs[: len(derivative.outputs) // 2]
        if not any(set(primal_outputs) <= set(call.outputs) for call in calls):
            raise UnsupportedProgramError
    return derivative


def _is_same_call(left: Operation, right: Operation) -> bool:
    if not left.primitive is right.primitive is primitives.custom_jvp_call_p:
        return False
    sources = [x.params["call_jaxpr"].debug_info.func_src_info for x in (left, right)]
    return sources[0] == sources[1]


def _find_nonzero_tangents(derivative: Program, input_count: int) -> list[int]:
    """Return the indices of the outputs whose tangents depend on an input tangent."""
    dependent = set(range(input_count, 2 * input_count))
    for operation in derivative.operations:
        if dependent.intersection(operation.inputs):
            dependent.update(operation.outputs)
    tangents = derivative.outputs[len(derivative.outputs) // 2 :]
    return [i for i, tangent in enumerate(tangents) if tangent in dependent]


def _is_real_elementwise(program: Program) -> bool:
    def is_elementwise(operation: Operation) -> bool:
        if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in operation.dtypes):
            return False
        if operation.primitive is primitives.custom_jvp_call_p:
            return _is_real_elementwise(operation.get_bodies()[0])
        if operation.primitive is primitives.broadcast_in_dim_p:
            return not program.types[operation.inputs[0]].shape
        return operation.primitive.name in _ELEMENTWISE

    return all(map(is_elementwise, program.operations))
