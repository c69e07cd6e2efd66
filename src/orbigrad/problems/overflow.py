"""Evaluate a traced function without integer overflow in the values that it uses as numbers.

Each such integer gets a floating-point shadow value, which replaces it after an overflow. Indices
and bit operations read the integer, so one value can be both an index and a number.
"""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from orbigrad.core.backend import AnyArray
from orbigrad.core.program import Operation, Program
from orbigrad.core.trees import PyTree

# Primitives whose integer result can overflow.
ARITHMETIC = frozenset(
    {"add", "sub", "mul", "neg", "abs", "integer_pow", "square", "dot_general"}
    | {"reduce_sum", "reduce_prod", "cumsum", "cumprod", "conv_general_dilated"}
    | {"polynomial", "reduce_window_sum"}
)
# Primitives that read the bits of an integer, for which wraparound is intended.
BITWISE = frozenset(
    {"and", "or", "xor", "not", "shift_left", "shift_right_logical", "shift_right_arithmetic"}
    | {"bitcast_convert_type", "population_count", "clz", "mulhi", "threefry2x32"}
    | {"random_wrap", "random_seed", "random_fold_in"}
)
CONTROL_FLOW = frozenset({"scan", "while", "cond", "custom_jvp_call", "custom_vjp_call"})
_COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne"})
# Primitives that have the same meaning for integers and floats.
_SHADOWED = ARITHMETIC.union(
    {"max", "min", "clamp", "sign", "rem", "reduce_max", "reduce_min", "cummax", "cummin"},
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "pad", "copy", "tile"},
    {"concatenate", "split", "stack", "unstack", "sort", "stop_gradient", "stage"},
    {"select_n", "gather", "dynamic_slice", "dynamic_update_slice"},
)


class _Shadow(NamedTuple):
    value: Array
    has_overflowed: Array | bool


class _Value(NamedTuple):
    value: AnyArray
    shadow: _Shadow | None


def has_dtype(program: Program, value: int, category: DTypeLike) -> bool:
    dtype = getattr(program.types[value], "dtype", None)
    return dtype is not None and jnp.issubdtype(dtype, category)


def get_operands(operation: Operation) -> Sequence[int]:
    """Return the inputs that are not indices."""
    name, inputs = operation.primitive.name, operation.inputs
    if name in ("gather", "dynamic_slice"):
        return inputs[:1]
    if name == "dynamic_update_slice":
        return inputs[:2]
    return inputs[::2] if name.startswith("scatter") else inputs


def find_numeric_operations(program: Program) -> set[Operation]:
    """Return the operations whose result reaches the outputs other than as an index or as bits."""
    numeric_values, operations = set(program.outputs), set()
    for operation in reversed(program.operations):
        if numeric_values.intersection(operation.outputs) and not is_bitwise(program, operation):
            numeric_values.update(get_operands(operation))
            operations.add(operation)
    return operations


def is_bitwise(program: Program, operation: Operation) -> bool:
    """Logical operations on bools use the same primitives, and do not count."""
    is_integer = (has_dtype(program, value, jnp.integer) for value in operation.inputs)
    return operation.primitive.name in BITWISE and any(is_integer)


def is_integer_arithmetic(program: Program, operation: Operation) -> bool:
    is_arithmetic = operation.primitive.name in ARITHMETIC
    return is_arithmetic and has_dtype(program, operation.outputs[0], jnp.integer)


def get_bodies(operation: Operation) -> list[tuple[Program, Sequence[int]]]:
    """Return each body of a control flow operation, with the inputs that are its arguments."""
    name, inputs = operation.primitive.name, operation.inputs
    if name == "scan":
        return [(operation.get_body("jaxpr"), inputs)]
    if name == "while":
        start = operation.params["cond_nconsts"]
        end = start + operation.params["body_nconsts"]
        return [
            (operation.get_body("cond_jaxpr"), inputs[:start] + inputs[end:]),
            (operation.get_body("body_jaxpr"), inputs[start:]),
        ]
    return [(body, inputs[1:] if name == "cond" else inputs) for body in operation.get_bodies()]


def run_without_overflow(program: Program, arguments: Sequence[AnyArray]) -> PyTree:
    """Return the outputs of `program`. They are unchanged if no integer overflows."""
    outputs = _run_with_shadows(program, [_Value(argument, None) for argument in arguments])
    return program.structure.unflatten([output.value for output in outputs])


def _run_with_shadows(program: Program, arguments: Sequence[_Value]) -> list[_Value]:
    numeric_operations = find_numeric_operations(program)
    shadows = {i: x.shadow for i, x in enumerate(arguments) if x.shadow is not None}

    def apply(operation: Operation, *values: AnyArray) -> Sequence[AnyArray]:
        if operation not in numeric_operations:
            return operation.apply(*values)
        inputs = [_Value(x, shadows.get(i)) for i, x in zip(operation.inputs, values, strict=True)]
        if _can_run_bodies(program, operation):
            outputs = _run_bodies(program, operation, list(map(_attach_shadow, inputs)))
        else:
            outputs = _apply_with_shadows(program, operation, inputs)
        for index, output in zip(operation.outputs, outputs, strict=True):
            if output.shadow is not None:
                shadows[index] = output.shadow
        return [output.value for output in outputs]

    _, values = program.run([argument.value for argument in arguments], apply)
    return [_attach_shadow(_Value(values[i], shadows.get(i))) for i in program.outputs]


def _attach_shadow(item: _Value) -> _Value:
    """Give every integer a shadow of its own shape, so that loops and branches can carry it."""
    if not jnp.issubdtype(jax.typeof(item.value).dtype, jnp.integer):
        return item
    real, has_overflowed = item.shadow or (item.value, False)
    shape = jnp.shape(item.value)
    real = jnp.broadcast_to(jnp.asarray(real, float), shape)
    return _Value(item.value, _Shadow(real, jnp.broadcast_to(has_overflowed, shape)))


def _can_run_bodies(program: Program, operation: Operation) -> bool:
    name, inputs = operation.primitive.name, operation.inputs
    if name not in CONTROL_FLOW or operation.has_effects:
        return False
    if name.startswith("custom"):  # inlining loses the custom derivative, if there is one to lose
        return not any(has_dtype(program, value, jnp.inexact) for value in inputs)
    has_integers = any(has_dtype(program, value, jnp.integer) for value in inputs)
    return has_integers and not operation.params.get("branches_platforms")


def _run_bodies(program: Program, operation: Operation, inputs: list[_Value]) -> list[_Value]:
    name, params = operation.primitive.name, operation.params
    bodies = [body for body, _ in get_bodies(operation)]
    if name == "cond":
        return lax.switch(
            inputs[0].value, [partial(_run_with_shadows, body) for body in bodies], inputs[1:]
        )
    if name == "while":
        start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        return lax.while_loop(
            lambda carry: _run_with_shadows(bodies[0], inputs[:start] + carry)[0].value,
            lambda carry: _run_with_shadows(bodies[1], inputs[start:end] + carry),
            inputs[end:],
        )
    if name != "scan":
        return _run_with_shadows(bodies[0], inputs)

    def count_unstacked(outer: Sequence[int], inner: Sequence[int]) -> int:
        pairs = zip(outer, inner, strict=True)
        return sum(program.types[i].shape == bodies[0].types[j].shape for i, j in pairs)

    # The inputs are constants, the carry, and stacked values. The outputs are the last two.
    carry_count = count_unstacked(operation.outputs, bodies[0].outputs)
    end = count_unstacked(operation.inputs, range(len(inputs)))
    start = end - carry_count

    def body_fn(carry: list[_Value], items: list[_Value]) -> tuple[list[_Value], list[_Value]]:
        outputs = _run_with_shadows(bodies[0], inputs[:start] + carry + items)
        return outputs[:carry_count], outputs[carry_count:]

    options = {key: params[key] for key in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(body_fn, inputs[start:end], inputs[end:], **options)
    return carry + stacked


def _apply_with_shadows(
    program: Program, operation: Operation, inputs: Sequence[_Value]
) -> list[_Value]:
    results = operation.apply(*(item.value for item in inputs))
    name, can_overflow = operation.primitive.name, is_integer_arithmetic(program, operation)
    operands = operation.inputs[1:] if name == "select_n" else get_operands(operation)
    real_inputs, flags = [], []
    for index, (value, shadow) in zip(operation.inputs, inputs, strict=True):
        if index not in operands or not has_dtype(program, index, jnp.integer):
            real_inputs.append(value)
        elif shadow is None:
            real_inputs.append(jnp.asarray(value, float))
        else:
            real_inputs.append(shadow.value)
            flags.append(jnp.any(shadow.has_overflowed))
    if not (can_overflow or flags):
        return [_Value(result, None) for result in results]

    outputs, has_overflowed = [], reduce(operator.or_, flags, False)
    real_results = _apply_to_floats(operation, real_inputs)
    for index, result, real in zip(operation.outputs, results, real_results, strict=True):
        if has_dtype(program, index, jnp.integer):
            # Wraparound changes a value by a multiple of 2**bits, far beyond float round-off.
            tolerance = 2.0 ** (jnp.iinfo(result.dtype).bits - 1)
            wraps = can_overflow and jnp.any(~(jnp.abs(real - result) < tolerance))
            shadow = _Shadow(jnp.broadcast_to(real, result.shape), has_overflowed | wraps)
            outputs.append(_Value(result, shadow))
        elif name in _COMPARISONS or has_dtype(program, index, jnp.inexact):
            corrected = jnp.where(has_overflowed, real.astype(result.dtype), result)
            outputs.append(_Value(corrected, None))
        else:
            outputs.append(_Value(result, None))
    return outputs


def _apply_to_floats(operation: Operation, values: Sequence[AnyArray]) -> Sequence[Array]:
    """Return NaN for a primitive without a floating-point rule, so that overflow is reported."""
    name = operation.primitive.name
    if name == "convert_element_type":
        return values
    if name == "div":
        return [jnp.trunc(values[0] / values[1])]
    if name == "pow":
        return [values[0] ** values[1]]
    if name not in _SHADOWED | _COMPARISONS:
        return [jnp.array(jnp.nan)] * len(operation.outputs)
    params = {
        key: None if key in ("preferred_element_type", "out_dtype") else value
        for key, value in operation.params.items()
    }
    results = operation.primitive.bind(*values, **params)
    return results if operation.primitive.multiple_results else [results]
