"""Represents arrays as strided views of buffers, or as lazy elementwise expressions of such views.

Every leaf of an expression is affine in the index, so slicing, transposing and broadcasting change only offsets and
strides.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._runtime.codegen.builder import LANES, Definition
from jaxsleep._runtime.codegen.sizes import Dim, Shape, Size, is_static


class Pointer(NamedTuple):
    """Represents an address as a base plus bytes. The base is an SSA value, a global or an argument's index."""

    base: str | Definition | int
    offset: int = 0

    def __hash__(self) -> int:
        return hash((self.base.name if isinstance(self.base, Definition) else self.base, self.offset))


@dataclasses.dataclass(eq=False)
class Buffer:
    """Identifies one allocation, for alias analysis."""

    size: Dim  # bytes
    overwritten: int = 0  # how often it has been overwritten whole, to detect races in parallel loops


@dataclasses.dataclass(eq=False, slots=True)
class Affine:
    """Represents `offset + Σ stride × index`: a byte position if there is a buffer, and otherwise the value itself."""

    dtype: np.dtype
    offset: Dim
    strides: Shape
    buffer: Buffer | None = None
    pointer: Pointer | None = None

    def moved(self, offset: Dim, strides: Sequence[Dim]) -> "Affine":
        return Affine(self.dtype, self.offset + offset, tuple(strides), self.buffer, self.pointer)

    def same_place(self, other: Any) -> bool:
        if not isinstance(other, Affine):
            return False
        return (self.buffer, self.pointer, self.offset, self.strides) == (
            other.buffer,
            other.pointer,
            other.offset,
            other.strides,
        )


@dataclasses.dataclass(eq=False, slots=True)
class Constant:
    """Represents one value that is broadcast to every index."""

    dtype: np.dtype
    value: Any


@dataclasses.dataclass(eq=False, slots=True)
class Apply:
    """Applies an elementwise primitive to other nodes.

    The special name "fetch" is an indexed load: it reads from its first operand at the byte offset that its second
    gives.
    """

    name: str
    dtype: np.dtype
    operands: "Sequence[Node]"
    params: Any = None


Node = Affine | Constant | Apply


def leaves(node: Node) -> Iterator[Affine]:
    """Yields the affine leaves of an expression."""
    if isinstance(node, Apply):
        for operand in node.operands:
            yield from leaves(operand)
    elif isinstance(node, Affine):
        yield node


def operation_count(node: Node) -> int:
    """Counts the operations in an expression."""
    return 1 + sum(map(operation_count, node.operands)) if isinstance(node, Apply) else 0


def has_fetch(node: Node) -> bool:
    """Returns whether an expression contains an indexed load."""
    return isinstance(node, Apply) and (node.name == "fetch" or any(map(has_fetch, node.operands)))


def with_leaves(node: Node, change: Callable[[Affine], Affine]) -> Node:
    """Rebuilds an expression with `change` applied to each affine leaf."""
    if isinstance(node, Apply):
        return Apply(node.name, node.dtype, [with_leaves(x, change) for x in node.operands], node.params)
    return change(node) if isinstance(node, Affine) else node


def dense_strides(shape: Shape, itemsize: int, innermost: int | None = None) -> Shape:
    """Returns row-major strides, optionally with one axis moved innermost. An axis of size 1 has stride 0."""
    strides, step = [0] * len(shape), itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: (axis != innermost, -axis)):
        strides[axis], step = 0 if shape[axis] == 1 else step, step * shape[axis]
    return tuple(strides)


def lane_axis(shape: Shape) -> int | None:
    """Picks the axis that a new array should keep innermost, so that loops over it can use full vectors."""
    if LANES in shape:
        return shape.index(LANES)
    if is_static(shape) and shape and shape[-1] < LANES < max(shape):
        return shape.index(max(shape))
    return None


def _reshaped_strides(leaf: Affine, old: Shape, new: Shape) -> list[Dim] | None:
    """Returns the strides of a reshape that needs no copy, or `None` if there are none."""
    runs: list[tuple[Dim, Dim]] = []  # (length, stride), from the last axis
    for size, stride in zip(old[::-1], leaf.strides[::-1], strict=True):
        if runs and size != 1 and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif size != 1:
            runs.append((size, stride))
    strides, covered = [], 1
    for size in new[::-1]:
        if size != 1 and not runs:
            return None
        strides.append(0 if size == 1 else runs[0][1] * covered)
        covered *= size
        if runs and covered == runs[0][0]:
            runs, covered = runs[1:], 1
    return None if runs else strides[::-1]


class Table(NamedTuple):
    """Represents an array by its shape and the expression for its entries."""

    shape: Shape
    node: Node

    @property
    def dtype(self) -> np.dtype:
        return self.node.dtype

    @property
    def is_stored(self) -> bool:
        return isinstance(self.node, Affine) and self.node.buffer is not None

    @property
    def view(self) -> Affine:
        assert isinstance(self.node, Affine) and self.node.buffer is not None
        return self.node

    @property
    def buffers(self) -> list[Buffer]:
        return [leaf.buffer for leaf in leaves(self.node) if leaf.buffer]

    @property
    def fills_its_buffer(self) -> bool:
        if not self.is_stored or any(s == 0 and n != 1 for s, n in zip(self.view.strides, self.shape, strict=True)):
            return False
        return math.prod(self.shape) * self.dtype.itemsize == self.buffers[0].size

    def is_row_major(self, first: int = 0) -> bool:
        """Returns whether the array is stored contiguously in row-major order from the axis `first` on."""
        return self.is_stored and self.view.strides[first:] == dense_strides(self.shape[first:], self.dtype.itemsize)

    def rearranged(self, shape: Shape, axes: Sequence[int | None]) -> "Table":
        """Transposes and broadcasts. `axes` gives the old axis of each new one, or `None` to broadcast."""
        return Table(
            shape, with_leaves(self.node, lambda x: x.moved(0, [0 if a is None else x.strides[a] for a in axes]))
        )

    def broadcast(self, shape: Shape) -> "Table":
        """Broadcasts a scalar, or an array of the same rank, to `shape`."""
        if self.shape == shape:
            return self
        return self.rearranged(shape, range(len(shape)) if self.shape else [None] * len(shape))

    def sliced(self, starts: Sequence[Dim], shape: Shape, steps: Sequence[int] | None = None) -> "Table":
        def cut(leaf: Affine) -> Affine:
            strides = zip(leaf.strides, steps or [1] * len(shape), shape, strict=True)
            offset = sum(start * stride for start, stride in zip(starts, leaf.strides, strict=True))
            return leaf.moved(offset, [0 if size == 1 else stride * step for stride, step, size in strides])

        return Table(shape, with_leaves(self.node, cut))

    def part(self, axis: int, start: Dim, size: Dim) -> "Table":
        starts = [start if a == axis else 0 for a in range(len(self.shape))]
        return self.sliced(starts, (*self.shape[:axis], size, *self.shape[axis + 1 :]))

    def at(self, axis: int, index: Dim) -> "Table":
        others = [a for a in range(len(self.shape)) if a != axis]
        return self.part(axis, index, 1).rearranged(tuple(self.shape[a] for a in others), others)

    def reshaped(self, shape: Shape) -> "Table | None":
        """Reshapes without a copy, or returns `None` if the entries would have to move."""
        strides = {id(leaf): _reshaped_strides(leaf, self.shape, shape) for leaf in leaves(self.node)}
        if None in strides.values():
            return None
        return Table(shape, with_leaves(self.node, lambda leaf: leaf.moved(0, strides[id(leaf)] or ())))


def magnitude(size: Dim) -> int:
    """Estimates the absolute value of a size, for heuristics that affect only speed."""
    if isinstance(size, Size):
        return abs(sum(k * 1000 ** len(factors) for factors, k in size.terms.items()))
    return abs(size)
