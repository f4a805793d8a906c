"""Defines the intermediate representation (IR): a jaxpr as nested blocks in SSA form, with all calls inlined."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxsleep._runtime.codegen.sizes import Shape


class Unsupported(Exception):
    """The program needs something that the native back end lacks. The message names it."""


@dataclasses.dataclass(eq=False, slots=True)
class Var:
    """Represents an SSA value."""

    shape: Shape
    dtype: np.dtype
    constant: np.ndarray | None = None
    source: "tuple[Op, int] | None" = None  # the defining operation, and the index of the result or loop variable
    same: "Var | None" = None  # its replacement, once it is found to equal another variable

    def resolved(self) -> "Var":
        return self if self.same is None else self.same.resolved()

    def like(self) -> "Var":
        """Makes a fresh variable of the same type."""
        return Var(self.shape, self.dtype)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)


@dataclasses.dataclass(eq=False, slots=True)
class OpBlock:
    """Holds a sequence of operations. The variables that it captures from enclosing blocks are `free` in it."""

    ops: "list[Op]"
    results: list[Var]
    free: list[Var] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    """Represents one application of a primitive.

    A `while` has a test block and a body block, which share its loop-carried `variables`. A `cond` has a block per
    branch, and the branch index as its only input.
    """

    name: str
    inputs: list[Var]
    outputs: list[Var]
    params: dict[str, Any]
    blocks: tuple[OpBlock, ...] = ()
    variables: list[Var] = dataclasses.field(default_factory=list)

    @property
    def free(self) -> list[Var]:
        own = set(self.variables)
        return list(dict.fromkeys(v for block in self.blocks for v in block.free if v not in own))


def _needed_by(op: Op, i: int) -> Iterator[Var]:
    if op.name == "while":
        yield from (op.inputs[i], op.variables[i], op.blocks[1].results[i], *op.blocks[0].results)
    else:
        yield from op.inputs
        yield from (block.results[i] for block in op.blocks)


def _sweep(block: OpBlock, live: set[Var]) -> None:
    def kept(values: list[Var], wanted: list[bool]) -> list[Var]:
        return [v for v, keep in zip(values, wanted, strict=True) if keep]

    block.ops = [op for op in block.ops if not live.isdisjoint(op.outputs)]
    block.results = [v.resolved() for v in block.results]
    defined: set[Var] = set()
    used: list[Var] = []
    for op in block.ops:
        if op.blocks:
            wanted = [v in live for v in op.variables or op.outputs]
            op.outputs = kept(op.outputs, wanted)
            for inner in op.blocks[1:] if op.name == "while" else op.blocks:
                inner.results = kept(inner.results, wanted)
            if op.name == "while":
                op.inputs, op.variables = kept(op.inputs, wanted), kept(op.variables, wanted)
            for inner in op.blocks:
                _sweep(inner, live)
        op.inputs = [v.resolved() for v in op.inputs]
        used += op.inputs + op.free if op.blocks else op.inputs
        defined.update(op.outputs)
    block.free = [v for v in dict.fromkeys(used + block.results) if v not in defined and v.constant is None]


def remove_dead_code(block: OpBlock) -> None:
    """Removes the operations, loop variables and branch results that the block's results do not depend on.

    It also computes the `free` variables of every block.
    """
    live: set[Var] = set()
    waiting = list(block.results)
    while waiting:
        if (v := waiting.pop().resolved()) not in live:
            live.add(v)
            if v.source is not None:
                waiting += _needed_by(*v.source)
    _sweep(block, live)
