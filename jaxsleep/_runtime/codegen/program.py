"""Represents a scalar function as a straight-line program of elementwise operations."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jaxsleep._runtime.codegen.reader import CALLS

_IDENTITIES = {"broadcast_in_dim", "reshape", "copy", "copy_p"}  # no-ops on scalars


class Operation(NamedTuple):
    """Applies a JAX primitive to numbered values."""

    primitive: Any
    operands: tuple[int, ...]
    parameters: dict[str, Any]


class ScalarProgram:
    """Holds a straight-line program in SSA form. Value numbering merges equal constants and operations.

    The inputs have the first numbers. Constants and the results of operations follow in order of creation.
    """

    def __init__(self, dtypes: Sequence[Any]) -> None:
        self.inputs = len(dtypes)
        self.dtypes = list(dtypes)  # one for every value
        self.constants: dict[int, np.ndarray] = {}
        self.operations: dict[int, Operation] = {}
        self.outputs: list[int] = []
        self.needed: list[int] = []  # the live values, which the outputs depend on
        self.order: list[int] = []  # the live operations, in program order
        self._known: dict[Any, int] = {}

    @classmethod
    def trace(cls, function: Callable[[list[Any]], list[Any]], dtypes: Sequence[Any]) -> Self:
        """Traces a function from a list of scalars with these dtypes to a list of scalars."""
        program, traced = cls(dtypes), jax.make_jaxpr(function)([jax.ShapeDtypeStruct((), dtype) for dtype in dtypes])
        return program.returning(program._inline(traced, range(program.inputs)))

    def returning(self, outputs: list[int]) -> Self:
        """Finishes the program with these outputs. It stays cached, so its dead operations and its index are freed."""
        self.outputs = outputs
        self.needed = self._needed()
        self.order = [number for number in self.needed if number in self.operations]
        self.operations, self._known = {number: self.operations[number] for number in self.order}, {}
        return self

    def _number(self, key: Any, table: dict[int, Any], entry: Any, dtype: Any) -> int:
        if key not in self._known:
            self._known[key] = len(self.dtypes)
            self.dtypes.append(dtype)
            table[self._known[key]] = entry
        return self._known[key]

    def constant(self, value: Any, dtype: Any) -> int:
        array = np.asarray(value, dtype)
        return self._number((array.dtype, array.tobytes()), self.constants, array, array.dtype)

    def append(self, operation: Operation, dtype: Any) -> int:
        key = operation.primitive, operation.operands, *operation.parameters.values()
        return self._number(key, self.operations, operation, dtype)

    def splice(self, other: "ScalarProgram", arguments: Iterable[int]) -> list[int]:
        """Inlines another program, and returns its outputs."""
        values = dict(enumerate(arguments)) | {n: self.constant(x, x.dtype) for n, x in other.constants.items()}
        for number in other.order:
            operation = other.operations[number]
            operands = tuple(values[operand] for operand in operation.operands)
            values[number] = self.append(operation._replace(operands=operands), other.dtypes[number])
        return [values[number] for number in other.outputs]

    def _inline(self, closed: Any, arguments: Iterable[int]) -> list[int]:
        jaxpr = closed.jaxpr
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        values |= {var: self.constant(x, var.aval.dtype) for var, x in zip(jaxpr.constvars, closed.consts, strict=True)}

        def read(atom: Any) -> int:
            return self.constant(atom.val, atom.aval.dtype) if hasattr(atom, "val") else values[atom]

        for equation in jaxpr.eqns:
            name, operands = equation.primitive.name, tuple(map(read, equation.invars))
            converts = name == "convert_element_type"
            if name in CALLS:
                results = self._inline(equation.params[CALLS[name]], operands)
            elif name in _IDENTITIES or (converts and equation.invars[0].aval.dtype == equation.outvars[0].aval.dtype):
                results = list(operands)
            else:
                operation = Operation(equation.primitive, operands, equation.params)
                results = [self.append(operation, equation.outvars[0].aval.dtype)]
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def _needed(self) -> list[int]:
        needed = set(self.outputs)
        for number in reversed(self.operations):
            if number in needed:
                needed.update(self.operations[number].operands)
        return sorted(needed)

    def execute(self, fetch: Callable[[int], Any]) -> list[Any]:
        """Runs the operations on arrays. `fetch` supplies the inputs and the constants."""
        values: dict[int, Any] = {}
        for number in self.needed:
            if number in self.operations:
                primitive, operands, parameters = self.operations[number]
                values[number] = primitive.bind(*(values[operand] for operand in operands), **parameters)
            else:
                values[number] = fetch(number)
        return [values[number] for number in self.outputs]

    @functools.cached_property
    def digest(self) -> str:
        """Returns a hash that is the same for equal programs, in any process."""
        operations = [(number, self.operations[number]) for number in self.order]
        constants = [(number, x.tobytes()) for number, x in self.constants.items()]
        return hashlib.sha256(repr((self.dtypes, constants, operations, self.outputs)).encode()).hexdigest()
