"""Calls a native program through XLA's FFI. Its worlds are split into groups, which the threads share."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsleep._runtime.codegen.programs import WORLDS, NativeProgram, Signature, program_of
from jaxsleep._runtime.codegen.sizes import evaluate, largest, round_up
from jaxsleep._runtime.codegen.toolchain import cores


class WorldGroups(NamedTuple):
    """Says how a call splits its worlds into groups.

    A group ends when it has `most` worlds, or when `enough` flags of one argument are set in them. It must not depend
    on the number of threads, so that the results do not.
    """

    most: int
    enough: int = 1
    flags: int | None = None  # index of the argument that holds the flags


class Job(NamedTuple):
    """Describes a function of arrays that is to be compiled and called natively.

    A dimension in `shapes` is a number, a name, or a multiple of a name such as "7*joints". Named sizes may change
    without recompilation. An argument whose shape starts with `WORLDS` is split into groups, as all results are. The
    first dimension stands for any number of leading axes, since XLA would copy an array to reshape it in a loop.
    """

    function: Callable[..., Sequence[Array]]
    identity: Any  # see `program_of`
    title: str
    shapes: Sequence[tuple[int | str, ...]]
    groups: WorldGroups
    results: int | Sequence[Any]  # number of leading arguments that are overwritten, or arrays of the results' types

    @property
    def in_place(self) -> bool:
        return isinstance(self.results, int)


def threads() -> int:
    chosen = os.environ.get("JAXSLEEP_THREADS")
    if not chosen:
        return max(cores() // jax.local_device_count("cpu"), 1)
    if not chosen.isdecimal() or int(chosen) < 1:
        raise ValueError(
            f"JAXSLEEP_THREADS must be a whole number, 1 or more, got {chosen!r}. Unset it to use all cores."
        )
    return int(chosen)


def _collapsed_shape(x: Any, shape: tuple[int | str, ...]) -> tuple[int, ...]:
    """Returns the shape of an argument as the program sees it, with its leading axes collapsed into one."""
    merged = x.ndim - len(shape) + 1
    return (math.prod(x.shape[:merged]), *x.shape[merged:]) if shape else x.shape


def _sizes(job: Job, arguments: Sequence[Any]) -> dict[str, int]:
    """Infers the named sizes and checks every argument against them, because the machine code checks no shapes."""
    shapes = zip(job.shapes, map(_collapsed_shape, arguments, job.shapes), strict=True)
    pairs, sizes = dict.fromkeys(pair for both in shapes for pair in zip(*both, strict=True)), {WORLDS: 1}
    for text, size in pairs:
        factor, _, name = str(text).rpartition("*")
        sizes |= {name: size // int(factor or 1)} if name.isidentifier() else {}
    for text, size in pairs:
        if evaluate(str(text), sizes) != size or (isinstance(text, str) and not size):
            raise ValueError(
                f"the arrays of this state do not fit together: one has {size} rows where the others have "
                f"{evaluate(str(text), sizes)} ({text}). Change the sizes of a state only with resize()."
            )
    return sizes


class NativeCall(NamedTuple):
    """Holds a compiled job with the operands, result types and plan of its FFI call."""

    program: NativeProgram
    operands: list[int]  # argument indices: first those that are only read, and then those that are overwritten
    results: list[Any]  # types of the results that are written, and then of the scratch buffer
    plan: np.ndarray


def prepare(job: Job, arguments: Sequence[Any]) -> NativeCall:
    """Compiles or loads a job's program and lays out its call. Raises `Unsupported` if it cannot be compiled.

    The plan is the array that `runtime.ll` reads. In order, it holds the numbers of threads and of worlds, the three
    fields of `WorldGroups`, the flags per world, the bytes of a thread's stack and of the header on it, and the numbers
    of sizes and of buffers. The sizes and the buffers follow. A buffer is an operand's index, or the bitwise complement
    of a result's index, and then its bytes per world.
    """
    sizes = _sizes(job, arguments)
    signature = Signature(tuple(job.shapes), tuple(x.dtype for x in arguments), tuple(sizes), job.in_place)
    program = program_of(job.function, signature, job.identity, job.title)
    code, worlds, count = program.code, sizes[WORLDS], threads()
    like = arguments if isinstance(job.results, int) else job.results
    operands, results = code.read + code.written * job.in_place, [like[i] for i in code.written]

    def per_world(x: Any) -> int:
        return math.prod(x.shape) // worlds * x.dtype.itemsize

    buffers = [(~i, per_world(x)) for i, x in enumerate(results)]
    buffers += [(i, per_world(arguments[n]) * (job.shapes[n][:1] == (WORLDS,))) for i, n in enumerate(code.read)]
    most, enough, flags = job.groups
    flags_at = (operands.index(flags), per_world(arguments[flags])) if flags in operands else (~0, 0)
    header = round_up(8 * (1 + len(sizes) + len(buffers)), 64)
    stack = header + largest(code.stack, sizes | {WORLDS: min(most, worlds)})
    plan = [count, worlds, most, enough, *flags_at, stack, header, len(sizes), len(buffers), *sizes.values()]
    types = [*((x.shape, x.dtype) for x in results), ((8 * worlds + 72 + count * stack,), np.uint8)]
    return NativeCall(
        program,
        operands,
        list(itertools.starmap(jax.ShapeDtypeStruct, types)),
        np.array([*plan, *itertools.chain(*buffers)], "int64"),
    )


def run(job: Job, arguments: Sequence[Array]) -> list[Array]:
    """Runs a job as one FFI call, and returns its results."""
    program, operands, types, plan = prepare(job, arguments)
    results = list(arguments[: job.results] if isinstance(job.results, int) else job.results)
    if written := program.code.written:
        aliases = {operands.index(n): i for i, n in enumerate(written) if job.in_place}
        call = jax.ffi.ffi_call(program.target, types, input_output_aliases=aliases)
        for i, x in zip(written, call(*(arguments[n] for n in operands), plan=plan), strict=False):
            results[i] = x
    return results
