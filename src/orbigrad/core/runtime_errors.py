"""Turn the runtime errors of a traced function into NaN outputs.

`equinox.error_if`, which Diffrax, Optimistix and Lineax use, and an exception in a `pure_callback`
abort the whole compiled program. With NaN outputs instead, only the affected trial is rejected.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import Tracer

from orbigrad.core.control_flow import CONTROL_FLOW_PRIMITIVES, get_bodies, interpret_control_flow
from orbigrad.core.derivatives import borrow_derivative
from orbigrad.core.program import Operation, Program, primitives, trace
from orbigrad.core.trees import PyTree

_CUSTOM_DERIVATIVES = {primitives.custom_jvp_call_p, primitives.custom_vjp_call_p}
_LINEAX_SOLVE = "linear_solve"  # a primitive whose implementation calls `error_if`


def can_raise(program: Program) -> bool:
    """Return whether `program` has an operation that may raise at run time."""
    return any(map(_can_raise, program.operations))


def call_with_nan_on_error(fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `fn(*args)`, with NaN in all inexact outputs if it would raise at run time.

    Under `vmap`, only the failing batch elements are affected. The derivative is that of `fn`,
    runtime errors included: to suppress those, pass a function that already differentiates.
    """
    program = trace(fn, *args)
    # Closed-over tracers must be explicit operands of a custom_jvp.
    captured = {i: x for i, x in program.constants.items() if isinstance(x, Tracer)}
    leaves = jax.tree.leaves(args)

    def bind_constants(operands: Sequence[Any]) -> Program:
        values = dict(zip(captured, operands[len(leaves) :], strict=True))
        return program.with_constants(values)

    def run_suppressed(*operands: Any) -> list[Any]:
        interpreter = _ErrorInterpreter(errors=None)
        outputs, failed = interpreter.run(bind_constants(operands), operands[: len(leaves)], False)
        return [_fill_nan(output, failed) for output in outputs]

    def run_original(*operands: Any) -> list[Any]:
        return jax.tree.leaves(bind_constants(operands).run(operands[: len(leaves)])[0])

    reverse_only = _has_custom_vjp(program)
    call = borrow_derivative(run_suppressed, run_original, reverse_only=reverse_only)
    return program.structure.unflatten(call(*leaves, *captured.values()))


def find_runtime_error(fn: Callable[..., PyTree], *args: PyTree) -> Exception | None:
    """Return the first exception that `fn(*args)` raises at run time. `args` must be concrete."""
    program = trace(fn, *args)
    if not can_raise(program):
        return None
    errors: list[Exception] = []
    run = jax.jit(lambda *leaves: _ErrorInterpreter(errors).run(program, leaves, False))
    jax.block_until_ready(run(*jax.tree.leaves(args)))
    return errors[0] if errors else None


class _ErrorInterpreter:
    """Evaluates a program, without its derivative rules, and accumulates a failure flag."""

    def __init__(self, errors: list[Exception] | None) -> None:
        self.errors = errors  # collects the exceptions unless it is None

    def run(
        self, program: Program, arguments: Sequence[Any], failed: Any
    ) -> tuple[list[Any], Array]:
        failed = jnp.asarray(failed)
        values = program.constants | dict(enumerate(arguments))
        for operation in program.operations:
            operands = [values[i] for i in operation.inputs]
            if _is_error_if(operation):
                operands = [_undo_unvmap(program, i, values) for i in operation.inputs]
            results, failed = self._apply(operation, operands, failed)
            values.update(zip(operation.outputs, results, strict=True))
        return [values[i] for i in program.outputs], failed

    def _apply(
        self, operation: Operation, operands: list[Any], failed: Array
    ) -> tuple[Sequence[Any], Array]:
        primitive = operation.primitive
        if primitive.name == "nontraceable":  # Lineax's marker, which would reject `vmap`
            return operands, failed
        if not _can_raise(operation):
            return operation.apply(*operands), failed
        if primitive is primitives.cond_p and _is_error_if(operation) and self.errors is None:
            index, *arguments = operands
            return self.run(operation.get_bodies()[0], arguments, failed | (index != 0))
        if primitive in CONTROL_FLOW_PRIMITIVES:
            return interpret_control_flow(operation, operands, failed, self.run)
        if primitive in _CUSTOM_DERIVATIVES:
            return self.run(operation.get_bodies()[0], operands, failed)
        if primitive.name == _LINEAX_SOLVE:
            implementation = trace(partial(primitive.impl, **operation.params), *operands)
            return self.run(implementation, operands, failed)
        if primitive.name == "pure_callback":
            return self._call_callback(operation, operands, failed)
        return operation.apply(*operands), failed

    def _call_callback(
        self, operation: Operation, operands: list[Any], failed: Array
    ) -> tuple[Sequence[Any], Array]:
        params, types = operation.params, operation.params["result_avals"]
        if _get_equinox_callback_name(operation) == "tpu_msg":  # it would prompt on stdin
            return operands[: len(types)], failed

        def call(*arguments: Any) -> tuple[list[Any], np.ndarray]:
            # With a vectorised vmap_method, the results have leading batch axes.
            batch_ranks = [np.ndim(x) - rank for x, rank in zip(arguments, ranks, strict=True)]
            pairs = zip(arguments, batch_ranks, strict=True)
            batch_shape = np.broadcast_shapes(*(np.shape(x)[:rank] for x, rank in pairs))
            try:
                return params["callback"](*arguments), np.zeros(batch_shape, bool)
            except Exception as error:
                if self.errors is not None:
                    self.errors.append(error)
                zeros = [np.zeros((*batch_shape, *x.shape), x.dtype) for x in types]
                return zeros, np.ones(batch_shape, bool)

        ranks = list(map(np.ndim, operands))
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in types]
        results, has_raised = jax.pure_callback(
            call,
            (shapes, jax.ShapeDtypeStruct((), bool)),
            *operands,
            sharding=params["sharding"],
            vmap_method=params["vmap_method"],
        )
        return results, failed | has_raised


def _can_raise(operation: Operation) -> bool:
    return any(x.primitive.name in ("pure_callback", _LINEAX_SOLVE) for x in operation.walk())


def _has_custom_vjp(program: Program) -> bool:
    """Return whether differentiation reaches a `custom_vjp`, which rules out forward mode."""
    return any(
        any(map(_has_custom_vjp, get_bodies(operation)))
        if operation.primitive in CONTROL_FLOW_PRIMITIVES
        else operation.primitive is primitives.custom_vjp_call_p
        for operation in program.operations
    )


def _get_equinox_callback_name(equation: Any) -> str | None:
    callback = getattr(equation.params.get("callback"), "callback_func", None)
    is_equinox = getattr(callback, "__module__", None) == "equinox._errors"
    return getattr(callback, "__name__", None) if is_equinox else None


def _is_error_if(operation: Operation) -> bool:
    """Return whether this is the `cond` of `error_if`, or the `custom_jvp` directly around it."""
    if operation.primitive is primitives.custom_jvp_call_p:
        inner = operation.get_bodies()[0].operations
        return len(inner) <= 2 and any(map(_is_error_if, inner))
    if operation.primitive is not primitives.cond_p:
        return False
    return any(map(_get_equinox_callback_name, operation.get_bodies()[-1].operations))


def _undo_unvmap(program: Program, index: int, values: dict[int, Any]) -> Any:
    """Return a value. If it is a predicate that Equinox reduces over all vmap axes, keep those."""
    producer = program.producers.get(index)
    if producer is not None and producer.primitive is lax.convert_element_type_p:
        producer = program.producers.get(producer.inputs[0])
    if producer is None or producer.primitive.name != "unvmap_any":
        return values[index]
    return jnp.any(values[producer.inputs[0]]).astype(program.types[index].dtype)


def _fill_nan(output: Any, failed: Array) -> Any:
    dtype = jax.typeof(output).dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        return output
    # Within `shard_map`, `jnp.where` rejects an output that has the type of the outer mesh.
    return output * jnp.where(failed, jnp.nan, 1).astype(dtype)
