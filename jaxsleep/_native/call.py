"""Calls a native program from JAX. Its worlds are cut into groups, which the threads share."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxsleep._native.programs import WORLDS, Code, Signature, program_of
from jaxsleep._native.sizes import evaluate
from jaxsleep._native.toolchain import cores


class Groups(NamedTuple):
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
    """

    function: Callable[..., Sequence[Array]]
    identity: Any  # see `program_of`
    title: str
    shapes: Sequence[tuple[int | str, ...]]
    groups: Groups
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


def _sizes(job: Job, arguments: Sequence[Array]) -> dict[str, int]:
    """The code checks no sizes, so this makes sure that the arguments have those that it assumes."""
    sizes: dict[str, int] = {WORLDS: 0}
    pairs = [pair for x, shape in zip(arguments, job.shapes, strict=True) for pair in zip(shape, x.shape, strict=True)]
    for text, size in pairs:
        factor, _, name = str(text).rpartition("*")
        sizes |= {name: size // int(factor or 1)} if name.isidentifier() else {}
    for text, size in dict.fromkeys(pairs):
        if evaluate(str(text), sizes) != size or (isinstance(text, str) and not size):
            raise ValueError(
                f"the arrays of this state do not fit together: one has {size} rows where the others have "
                f"{evaluate(str(text), sizes)} ({text}). Change the sizes of a state only with resize()."
            )
    return sizes


def plan_of(
    job: Job, code: Code, sizes: dict[str, int], operands: Sequence[Any], results: Sequence[Any]
) -> tuple[np.ndarray, int]:
    """The numbers that `runtime.ll` reads, and the bytes of scratch that it needs. The operands start with those read."""
    worlds, count = sizes[WORLDS], threads()
    most = min(job.groups.most, worlds)
    header = -(-(1 + len(sizes) + len(code.read) + len(results)) // 8) * 64  # a group's sizes and pointers
    stack = header + max(evaluate(text, sizes | {WORLDS: most}) for text in code.stack)

    def stride(x: Any) -> int:
        return math.prod(x.shape[1:]) * x.dtype.itemsize

    buffers = [(~i, stride(x)) for i, x in enumerate(results)]
    buffers += [(i, stride(operands[i]) * (job.shapes[n][:1] == (WORLDS,))) for i, n in enumerate(code.read)]
    numbers = code.read + code.written * job.in_place
    flags = (
        (numbers.index(job.groups.flags), stride(operands[numbers.index(job.groups.flags)]))
        if job.groups.flags in numbers
        else (-1, 0)
    )
    plan = [count, worlds, most, job.groups.enough, *flags, stack, header, len(sizes), len(buffers), *sizes.values()]
    return np.array([*plan, *(x for pair in buffers for x in pair)], "int64"), 8 * worlds + 72 + count * stack


def run(job: Job, arguments: Sequence[Array]) -> list[Array]:
    """Raises `Unsupported` if there can be no such program."""
    sizes = _sizes(job, arguments)
    dtypes = tuple(x.dtype.name for x in arguments)
    signature = Signature(tuple(job.shapes), dtypes, tuple(sizes), job.in_place)
    target, code, *_ = program_of(job.function, signature, job.identity, job.title)
    results = list(arguments[: job.results] if isinstance(job.results, int) else job.results)
    if not code.written:
        return results
    types = [jax.ShapeDtypeStruct(results[i].shape, results[i].dtype) for i in code.written]
    overwritten = code.written * job.in_place
    operands = [arguments[i] for i in code.read + overwritten]
    plan, scratch = plan_of(job, code, sizes, operands, types)
    aliases = {len(code.read) + i: i for i in range(len(overwritten))}
    call = jax.ffi.ffi_call(target, [*types, jax.ShapeDtypeStruct((scratch,), jnp.uint8)], input_output_aliases=aliases)
    for i, x in zip(code.written, call(*operands, plan=plan), strict=False):
        results[i] = x
    return results
