"""Infer from a program's structure which values are positive, and so need no guard.

The inference only selects guards. A wrong sign would leave a NaN derivative, never a wrong one.
"""

import enum
from collections import defaultdict

from orbigrad.core.program import Operation, Program


class Sign(enum.IntEnum):
    UNKNOWN = 0
    NONNEGATIVE = 1
    POSITIVE = 2


SHAPE_PRIMITIVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "dynamic_slice"),
    *("convert_element_type", "copy", "unstack", "split", "rev"),
}
_SIGN_PRESERVING = SHAPE_PRIMITIVES | {"sqrt", "rsqrt", "reduce_sum", "pow", "stop_gradient"}


def infer_signs(program: Program) -> dict[int, Sign]:
    signs: dict[int, Sign] = defaultdict(lambda: Sign.UNKNOWN)
    constant_scalars = set()
    for index in program.constants:
        if (value := program.get_constant(index)) is not None:
            # NaN counts as positive, for the fill value in `jnp.var`.
            signs[index] = Sign(2 - int((value <= 0).any()) - int((value < 0).any()))
            if value.size == 1:
                constant_scalars.add(index)
    for operation in program.operations:
        sign = _infer_sign(program, operation, [signs[i] for i in operation.inputs])
        if constant_scalars.issuperset(operation.inputs) and operation.inputs:
            constant_scalars.update(operation.outputs)
            if operation.primitive.name == "sub":  # count − ddof
                sign = Sign.POSITIVE
        signs.update(dict.fromkeys(operation.outputs, sign))
    return signs


def _infer_sign(program: Program, operation: Operation, signs: list[Sign]) -> Sign:
    name = operation.primitive.name
    is_square = (
        name in ("square", "abs")
        or (name == "integer_pow" and operation.params["y"] % 2 == 0)
        or (name == "mul" and operation.inputs[0] == operation.inputs[1])
    )
    if is_square:
        return max(signs[0], Sign.NONNEGATIVE)
    if name in ("exp", "logistic"):  # may underflow to 0
        return Sign.NONNEGATIVE
    if name == "reduce_sum":
        producer = program.producers.get(operation.inputs[0])
        if producer is not None and producer.primitive.name == "exp":  # softmax
            return Sign.POSITIVE
    if name in _SIGN_PRESERVING:
        return signs[0]
    if name == "add":
        return max(signs) if min(signs) > Sign.UNKNOWN else Sign.UNKNOWN
    if name in ("mul", "div", "min"):
        return min(signs)
    if name == "max":
        return max(signs)
    if name == "select_n":
        return min(signs[1:])
    return Sign.POSITIVE if name == "cosh" else Sign.UNKNOWN
