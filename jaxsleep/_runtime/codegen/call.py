"""Calls a native program from JAX. Its worlds are cut into groups, which the threads share."""

import itertools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxsleep._runtime.codegen.programs import WORLDS, NativeProgram, Signature, program_of
from jaxsleep._runtime.codegen.sizes import evaluate, round_up
from jaxsleep._runtime.codegen.toolchain import cores


class WorldGroups(NamedTuple):
    """A group ends when it has `most` worlds, or when `enough` of the flags of one argument are set in them.

    It must not depend on the number of threads, so that the results do not.
    """

    most: int
    enough: int = 1
    flags: int | None = None  # the number of that argument


class Job(NamedTuple):
    """A function of arrays.

    The shape of each argument is given with a name for each size that may change without a new compilation, or a
    multiple such as "7*joints". An argument that starts with `WORLDS` is cut into groups, as all results are.
    The first size stands for any number of leading axes, since XLA would copy an array to reshape it in a loop.
    """

    function: Callable[..., Sequence[Array]]
    identity: Any  # see `program_of`
    title: str
    shapes: Sequence[tuple[int | str, ...]]
    groups: WorldGroups
    results: int | Sequence[Any]  # how many of the first arguments they overwrite, or arrays that they are like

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


def _seen(x: Any, shape: tuple[int | str, ...]) -> tuple[int, ...]:
    """The shape of an argument as the program sees it: with its leading axes as one."""
    merged = x.ndim - len(shape) + 1
    return (math.prod(x.shape[:merged]), *x.shape[merged:]) if shape else x.shape


def _sizes(job: Job, arguments: Sequence[Any]) -> dict[str, int]:
    """The code checks no sizes, so this makes sure that the arguments have those that it assumes."""
    shapes = zip(job.shapes, map(_seen, arguments, job.shapes), strict=True)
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
    """A job with its program, as XLA is to call it."""

    program: NativeProgram
    operands: list[int]  # the arguments that it gets: first those that it reads, and then those that it overwrites
    results: list[Any]  # the types of those that it writes, and last of its scratch
    plan: np.ndarray


def prepare(job: Job, arguments: Sequence[Any]) -> NativeCall:
    """Raises `Unsupported` if there can be no such program.

    The plan is what `runtime.ll` reads: the threads, the worlds, the three numbers of the `WorldGroups` and the flags in a
    world, the bytes of a thread's stack and of the header on it, and how many sizes and buffers follow. A buffer is the
    number of an operand, or the complement of that of a result, and its bytes per world.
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
    stack = header + max(evaluate(text, sizes | {WORLDS: min(most, worlds)}) for text in code.stack)
    plan = [count, worlds, most, enough, *flags_at, stack, header, len(sizes), len(buffers), *sizes.values()]
    types = [*((x.shape, x.dtype) for x in results), ((8 * worlds + 72 + count * stack,), np.uint8)]
    return NativeCall(
        program,
        operands,
        list(itertools.starmap(jax.ShapeDtypeStruct, types)),
        np.array([*plan, *itertools.chain(*buffers)], "int64"),
    )


def run(job: Job, arguments: Sequence[Array]) -> list[Array]:
    program, operands, types, plan = prepare(job, arguments)
    results = list(arguments[: job.results] if isinstance(job.results, int) else job.results)
    if written := program.code.written:
        aliases = {operands.index(n): i for i, n in enumerate(written) if job.in_place}
        call = jax.ffi.ffi_call(program.target, types, input_output_aliases=aliases)
        for i, x in zip(written, call(*(arguments[n] for n in operands), plan=plan), strict=False):
            results[i] = x
    return results
