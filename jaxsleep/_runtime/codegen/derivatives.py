"""The derivatives of a `ScalarProgram`, pieced together from JAX's rule for each of its operations.

Each rule is traced once. Tracing `jax.vjp` of whole kernels gives the same operations, but takes ten times as long.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jaxsleep._runtime.codegen.program import Operation, ScalarProgram


@functools.cache
def _rule(
    reverse: bool, primitive: Any, parameters: Any, dtypes: tuple[Any, ...], moves: tuple[bool, ...]
) -> ScalarProgram:
    """From the operands and the tangents of those that move to that of the result; or back, from its cotangent."""

    def derivative(inputs: list[Any]) -> list[Any]:
        operands, vector = inputs[: len(moves)], inputs[len(moves) :]

        def operation(*moved: Any) -> Any:
            new = iter(moved)
            return primitive.bind(
                *(next(new) if m else x for x, m in zip(operands, moves, strict=True)), **dict(parameters)
            )

        moved = tuple(x for x, m in zip(operands, moves, strict=True) if m)
        return (
            list(jax.vjp(operation, *moved)[1](*vector)) if reverse else [jax.jvp(operation, moved, tuple(vector))[1]]
        )

    return ScalarProgram.trace(derivative, dtypes)


def _apply_rule(
    reverse: bool, program: ScalarProgram, operation: Operation, moved: Any, vector: Sequence[int]
) -> list[int]:
    inputs, moves = [*operation.operands, *vector], tuple(x in moved for x in operation.operands)
    dtypes = tuple(program.dtypes[x] for x in inputs)
    return program.splice(
        _rule(reverse, operation.primitive, tuple(operation.parameters.items()), dtypes, moves), inputs
    )


def _extended(program: ScalarProgram, vector: Sequence[int]) -> tuple[ScalarProgram, list[int], range]:
    """A copy with one more input for each of these values. Also its outputs, and those inputs."""
    copy = ScalarProgram([program.dtypes[x] for x in (*range(program.inputs), *vector)])
    return copy, copy.splice(program, range(program.inputs)), range(program.inputs, copy.inputs)


def moving(program: ScalarProgram, inputs: Sequence[int]) -> dict[int, Operation | None]:
    """The values that have a derivative in these inputs, in order, with their operations."""
    found: dict[int, Operation | None] = dict.fromkeys(inputs)
    for number, operation in program.operations.items():
        passes = program.dtypes[number].kind == "f" and operation.primitive.name != "stop_gradient"
        if passes and not found.keys().isdisjoint(operation.operands):
            found[number] = operation
    return found


def _or_zeros(program: ScalarProgram, derivatives: dict[int, int], values: Sequence[int]) -> list[int]:
    return [derivatives[x] if x in derivatives else program.constant(0, program.dtypes[x]) for x in values]


@functools.cache
def pushed_forward(program: ScalarProgram, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> ScalarProgram:
    """From all inputs, and the tangents of these, to the tangents of the outputs in these places."""
    result, own, vector = _extended(program, inputs)
    tangents = dict(zip(inputs, vector, strict=True))
    for number, operation in moving(result, inputs).items():
        if operation is not None:
            given = [tangents[x] for x in operation.operands if x in tangents]
            (tangents[number],) = _apply_rule(False, result, operation, tangents, given)
    return result.returning(_or_zeros(result, tangents, [own[i] for i in outputs]))


@functools.cache
def pulled_back(program: ScalarProgram, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> ScalarProgram:
    """From all inputs, and the cotangents of the outputs in these places, to the cotangents of these inputs."""
    result, own, vector = _extended(program, [program.outputs[i] for i in outputs])
    operations, cotangents = moving(result, inputs), dict[int, int]()

    def accumulate(values: Sequence[int], parts: Sequence[int]) -> None:
        for x, part in zip(values, parts, strict=True):
            total = Operation(lax.add_p, (cotangents[x], part), {}) if x in cotangents else None
            cotangents[x] = part if total is None else result.append(total, result.dtypes[x])

    accumulate([own[i] for i in outputs], vector)
    for number, operation in reversed(operations.items()):
        if number in cotangents and operation is not None:
            parts = _apply_rule(True, result, operation, operations, [cotangents[number]])
            accumulate([x for x in operation.operands if x in operations], parts)
    return result.returning(_or_zeros(result, cotangents, inputs))
