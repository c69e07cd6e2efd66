"""A snapshot of the Python state that a function can read: code, closures, globals and attributes.

Tracing a function costs more than a small step. While its fingerprint is unchanged, the last trace
is still valid. The state of JAX, NumPy and the other `_LIBRARIES` is assumed to be constant.
"""

import enum
import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.core import Tracer

_LIBRARIES = sys.stdlib_module_names - {"__main__"} | {
    *("jax", "jaxlib", "numpy", "scipy", "equinox", "flax", "optax", "netket"),
    *("diffrax", "lineax", "optimistix", "jaxtyping", "orbigrad"),
}
_IMMUTABLE_TYPES = {type(None), bool, int, str, bytes, range, type(...)}
# Beyond these, a new trace costs less than the snapshot, or the snapshot retains much memory.
MAX_OBJECT_COUNT, MAX_ARRAY_BYTES = 5000, 2**20


@dataclass(frozen=True)
class Fingerprint:
    """Attributes:
    tokens: Equal for equal states.
    is_complete: False if some object could only be identified, so that its mutation is missed.
    """

    tokens: tuple[Hashable, ...]
    is_complete: bool
    _referents: list[object] = field(compare=False, repr=False)  # keeps the `id` tokens unique


def compute_fingerprint(*roots: object) -> Fingerprint:
    visitor = _Visitor()
    try:
        visitor.visit_all(roots)
    except _LimitExceededError, RecursionError:
        visitor.is_complete = False
    return Fingerprint(tuple(visitor.tokens), visitor.is_complete, visitor.referents)


class _LimitExceededError(Exception):
    pass


@functools.lru_cache(maxsize=1024)
def _is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def _is_library_class(cls: type) -> bool:
    return _is_library(cls.__module__)


@functools.lru_cache(maxsize=1024)
def _describe_code(code: types.CodeType) -> tuple[str, tuple[str, ...]]:
    """Return the code without its source location, and the global or attribute names it reads."""
    constants, names = [], dict.fromkeys(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            constant, inner_names = _describe_code(constant)
            names |= dict.fromkeys(inner_names)
        constants.append(constant)
    signature = code.co_argcount, code.co_kwonlyargcount, code.co_flags, code.co_varnames
    return repr((code.co_code, constants, code.co_names, signature)), tuple(names)


@functools.lru_cache(maxsize=256)
def _get_node_state(structure: Any) -> tuple[object, ...]:
    """Return the classes and the static data of the nodes that are not built-in containers."""
    node_type, static_data = structure.node_data() or (tuple, None)
    own = () if node_type in (tuple, list, dict, type(None)) else (node_type, static_data)
    return own + tuple(item for child in structure.children() for item in _get_node_state(child))


class _Visitor:
    def __init__(self) -> None:
        self.tokens: list[Hashable] = []
        self.referents: list[object] = []
        self.positions: dict[int, int] = {}
        self.is_complete = True

    def visit_all(self, values: Iterable[object]) -> None:
        for value in values:
            if type(value) in _IMMUTABLE_TYPES:
                self.tokens += type(value), value
            elif isinstance(value, float | complex | np.generic):
                self.tokens += type(value), repr(value)  # distinguishes -0.0, and equates NaN
            elif id(value) in self.positions:
                self.tokens.append(self.positions[id(value)])
            elif len(self.referents) > MAX_OBJECT_COUNT:
                raise _LimitExceededError
            else:
                self.positions[id(value)] = len(self.positions)
                self.referents.append(value)
                self._visit(value)
        self.tokens.append(None)

    def _visit(self, value: object) -> None:
        self.tokens.append(type(value))
        match value:
            case types.FunctionType():
                self._visit_function(value)
            case types.ModuleType():  # `_visit_namespace` reads the attributes that are used
                self.tokens.append(id(value))
            case tuple() | list() | set() | frozenset():
                self.visit_all((type(value), *value))
            case dict() | types.MappingProxyType():
                self.visit_all((type(value), *value, *value.values()))
            case type():
                self._visit_class(value)
            case jax.tree_util.PyTreeDef():
                self.tokens.append(value)
                self.visit_all(_get_node_state(value))
            case np.ndarray() if type(value) is np.ndarray and not value.dtype.hasobject:
                if value.nbytes > MAX_ARRAY_BYTES:
                    self._identify(value, is_constant=False)
                else:
                    self.tokens += value.dtype, value.shape, value.tobytes()
            case Tracer():  # a trace that reads it has it as a constant, and is not cached
                self._identify(value, is_constant=True)
            case jax.Array():
                self._identify(value, is_constant=value.nbytes <= MAX_ARRAY_BYTES)
            case types.MethodType():
                self.visit_all((value.__func__, value.__self__))
            case functools.partial():
                self.visit_all((value.func, value.args, value.keywords))
            case property():
                self.visit_all((value.fget,))
            case staticmethod() | classmethod():
                self.visit_all((value.__func__,))
            case _:
                self._visit_instance(value)

    def _identify(self, value: object, is_constant: bool) -> None:
        self.tokens.append(id(value))
        self.is_complete &= is_constant

    def _visit_function(self, fn: types.FunctionType) -> None:
        description, names = _describe_code(fn.__code__)
        self.tokens += description, fn.__module__
        self.visit_all(map(_get_cell_value, fn.__closure__ or ()))
        # `functools.wraps` copies `__module__`, but not the globals.
        if _is_library(fn.__globals__.get("__name__")):
            self.visit_all((fn.__defaults__,) if fn.__closure__ else ())
            return
        self.visit_all((fn.__defaults__, fn.__kwdefaults__, fn.__dict__ or None))
        self._visit_namespace(fn.__globals__, names, set())

    def _visit_namespace(
        self, namespace: dict[str, object], names: tuple[str, ...], module_ids: set[int]
    ) -> None:
        values = [namespace[name] for name in names if name in namespace]
        self.visit_all(values)
        for value in values:
            if isinstance(value, types.ModuleType) and id(value) not in module_ids:
                module_ids.add(id(value))
                if not _is_library(value.__name__):
                    self._visit_namespace(vars(value), names, module_ids)

    def _visit_class(self, cls: type) -> None:
        self.tokens.append(cls)
        if not _is_library_class(cls):
            members = vars(cls).items()
            self.visit_all(cls.__bases__)
            self.visit_all(x for name, x in members if name[:1] != "_" or _is_user_member(name, x))

    def _visit_instance(self, value: object) -> None:
        cls = type(value)
        if isinstance(value, enum.Enum | np.dtype | types.MemberDescriptorType):
            self._identify(value, is_constant=True)
        elif isinstance(value, Callable) and _is_library_class(cls) and _is_stateless(value):
            self._identify(value, is_constant=True)
            self.visit_all((getattr(value, "__wrapped__", None),))
        elif _has_python_state(cls):
            slots = [getattr(value, name, None) for name in _get_slot_names(cls)]
            self.visit_all((cls, getattr(value, "__dict__", None), *slots))
        else:
            self._identify(value, is_constant=False)


def _get_cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # the variable is not assigned yet
        return None


def _is_user_member(name: str, value: object) -> bool:
    """Whether a class member with a leading underscore is the user's, and not machinery."""
    is_machinery = name.startswith(("__", "_abc", "_pytree", "_field"))
    return not is_machinery or (name == "__call__" and isinstance(value, types.FunctionType))


def _is_stateless(value: object) -> bool:
    """Whether a library callable is a function or a ufunc, and not an object or its method."""
    owner = getattr(value, "__self__", None)
    return hasattr(value, "__name__") and isinstance(owner, types.ModuleType | None)


@functools.lru_cache(maxsize=1024)
def _has_python_state(cls: type) -> bool:
    """Whether an instance is only its attributes, with no state in C."""
    return (
        cls is types.SimpleNamespace
        or cls.__new__ is object.__new__
        or hasattr(cls, "__dataclass_fields__")
    )


@functools.lru_cache(maxsize=1024)
def _get_slot_names(cls: type) -> list[str]:
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return [name for name, value in members if isinstance(value, types.MemberDescriptorType)]
