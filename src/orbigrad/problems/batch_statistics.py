"""Detect batch norm in a function that sees one sample at a time."""

import math

from orbigrad.core.control_flow import CONTROL_FLOW_PRIMITIVES, get_bodies
from orbigrad.core.program import Operation, Program, primitives

_VIEW_PRIMITIVES = {
    "broadcast_in_dim",
    "reshape",
    "squeeze",
    "convert_element_type",
    "copy",
    "stop_gradient",
}


def has_batch_statistics(program: Program, sample_start: int = 0) -> bool:
    """Return whether `program` centres a value by its mean over a batch of one sample.

    The arguments from index `sample_start` on are the sample. A mean over any other axis cannot
    be distinguished from layer norm.
    """
    if "BatchNorm.__call__" in program.find_callers(primitives.reduce_sum_p):  # Flax's
        return True
    dependent = set(range(sample_start, program.argument_count))
    for operation in program.operations:
        if dependent.isdisjoint(operation.inputs):
            continue
        dependent.update(operation.outputs)
        if operation.primitive in CONTROL_FLOW_PRIMITIVES:
            if any(map(has_batch_statistics, get_bodies(operation))):
                return True
        elif operation.primitive is primitives.sub_p and _subtracts_batch_mean(program, operation):
            return True
    return False


def _subtracts_batch_mean(program: Program, subtraction: Operation) -> bool:
    minuend, subtrahend = (_skip_views(program, i) for i in subtraction.inputs)
    division = program.producers.get(subtrahend)
    if division is None or division.primitive is not primitives.div_p:
        return False
    total, divisor = (_skip_views(program, i) for i in division.inputs)
    count = program.get_constant(divisor)
    if count is None:
        return False
    if total == minuend:  # the sum of a scalar has no operation of its own
        return "_mean" in division.callers
    reduction = program.producers.get(total)
    if reduction is None or reduction.primitive is not primitives.reduce_sum_p:
        return False
    if _skip_views(program, reduction.inputs[0]) != minuend:
        return False
    shape, axes = program.types[reduction.inputs[0]].shape, reduction.params["axes"]
    if (count * program.get_size(total) != math.prod(shape)).any():
        return False
    if any(
        name.endswith(("LayerNorm.__call__", "GroupNorm.__call__")) for name in reduction.callers
    ):
        return False
    # A convolutional batch norm also averages over space, and keeps the channel axis.
    is_convolutional = 0 in axes and shape[0] == 1 and program.get_size(total) > 1
    return is_convolutional or program.get_size(total) == math.prod(shape)


def _skip_views(program: Program, index: int) -> int:
    while (
        producer := program.producers.get(index)
    ) and producer.primitive.name in _VIEW_PRIMITIVES:
        index = producer.inputs[0]
    return index
