"""Builds the JVP and VJP of a `ScalarProgram` by splicing together JAX's rule for each of its operations.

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
    reverse: bool, primitive: Any, parameters: Any, dtypes: tuple[Any, ...], active: tuple[bool, ...]
) -> ScalarProgram:
    """Traces the JVP of one primitive in its `active` operands, or with `reverse` its VJP.

    The inputs are all operands, and then the tangents of the active ones or the cotangent of the result.
    """

    def derivative(inputs: list[Any]) -> list[Any]:
        operands, vector = inputs[: len(active)], inputs[len(active) :]

        def operation(*moved: Any) -> Any:
            new = iter(moved)
            return primitive.bind(
                *(next(new) if m else x for x, m in zip(operands, active, strict=True)), **dict(parameters)
            )

        moved = tuple(x for x, m in zip(operands, active, strict=True) if m)
        return (
            list(jax.vjp(operation, *moved)[1](*vector)) if reverse else [jax.jvp(operation, moved, tuple(vector))[1]]
        )

    return ScalarProgram.trace(derivative, dtypes)


def _apply_rule(
    reverse: bool, program: ScalarProgram, operation: Operation, moved: Any, vector: Sequence[int]
) -> list[int]:
    inputs, active = [*operation.operands, *vector], tuple(x in moved for x in operation.operands)
    dtypes = tuple(program.dtypes[x] for x in inputs)
    return program.splice(
        _rule(reverse, operation.primitive, tuple(operation.parameters.items()), dtypes, active), inputs
    )


def _extended(program: ScalarProgram, vector: Sequence[int]) -> tuple[ScalarProgram, list[int], range]:
    """Copies a program with one more input for each value in `vector`. Also returns its outputs and those inputs."""
    copy = ScalarProgram([program.dtypes[x] for x in (*range(program.inputs), *vector)])
    return copy, copy.splice(program, range(program.inputs)), range(program.inputs, copy.inputs)


def active_values(program: ScalarProgram, inputs: Sequence[int]) -> dict[int, Operation | None]:
    """Finds the values that depend differentiably on these inputs, by activity analysis.

    Returns them in program order, each with its operation.
    """
    found: dict[int, Operation | None] = dict.fromkeys(inputs)
    for number, operation in program.operations.items():
        passes = program.dtypes[number].kind == "f" and operation.primitive.name != "stop_gradient"
        if passes and not found.keys().isdisjoint(operation.operands):
            found[number] = operation
    return found


def _or_zeros(program: ScalarProgram, derivatives: dict[int, int], values: Sequence[int]) -> list[int]:
    return [derivatives[x] if x in derivatives else program.constant(0, program.dtypes[x]) for x in values]


@functools.cache
def jvp_program(program: ScalarProgram, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> ScalarProgram:
    """Builds the JVP, from all primal inputs and the tangents of `inputs` to the tangents of `outputs`.

    `outputs` holds positions in the program's list of outputs.
    """
    result, own, vector = _extended(program, inputs)
    tangents = dict(zip(inputs, vector, strict=True))
    for number, operation in active_values(result, inputs).items():
        if operation is not None:
            given = [tangents[x] for x in operation.operands if x in tangents]
            (tangents[number],) = _apply_rule(False, result, operation, tangents, given)
    return result.returning(_or_zeros(result, tangents, [own[i] for i in outputs]))


@functools.cache
def vjp_program(program: ScalarProgram, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> ScalarProgram:
    """Builds the VJP, from all primal inputs and the cotangents of `outputs` to the cotangents of `inputs`.

    `outputs` holds positions in the program's list of outputs.
    """
    result, own, vector = _extended(program, [program.outputs[i] for i in outputs])
    operations, cotangents = active_values(result, inputs), dict[int, int]()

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
