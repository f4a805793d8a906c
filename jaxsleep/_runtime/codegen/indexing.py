"""Lowers gathers, scatters and the other primitives with dynamic indices. Every index is clamped or checked."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxsleep._runtime.codegen.arithmetic import elementwise
from jaxsleep._runtime.codegen.arrays import Affine, Apply, Constant, Node, Pointer, Table, dense_strides
from jaxsleep._runtime.codegen.builder import BOOL, I32, I64, LANES, Definition
from jaxsleep._runtime.codegen.ir import Op, Unsupported, Var
from jaxsleep._runtime.codegen.operations import converted, copy_source, deferred, rule
from jaxsleep._runtime.codegen.registers import RegisterArray
from jaxsleep._runtime.codegen.rows import gather_rows, scatter_rows
from jaxsleep._runtime.codegen.scope import Scope, Value
from jaxsleep._runtime.codegen.sinks import Compact, Scatter
from jaxsleep._runtime.codegen.sizes import Dim, Shape, is_static, round_up

_SCATTERS = {"scatter": "set"} | {f"scatter-{name}": name for name in ("add", "sub", "mul", "min", "max")}
_LONGEST_ROW = 64  # entries in the longest row that `rows.py` gathers or scatters
_MOST_CALLS = 8  # calls into `rows.py` for one scatter, one for each run of row numbers


def _window(scope: Scope, table: Table, starts: Sequence[RegisterArray], shape: Shape) -> Table:
    """Returns a view of a stored table at dynamic start indices, which are clamped so that the view fits."""
    f, view = scope.f, table.view
    offset = "0"
    for start, size, length, stride in zip(starts, table.shape, shape, view.strides, strict=True):
        if size != length:
            at = elementwise(f, "convert_element_type", {}, [start.dtype], I64, 0, scope.registers.scalar(start))
            at = f.integer("smax", f.integer("smin", at, f.size(size - length)), "0")
            offset = f.integer("add", offset, f.integer("mul", at, f.size(stride)))
    if offset != "0":
        view = Affine(view.dtype, 0, view.strides, view.buffer, Pointer(f.offset(f.address(view), offset)))
    return Table(table.shape, view).sliced([0] * len(shape), shape)


@rule("dynamic_slice")
def _dynamic_slice(scope: Scope, op: Op) -> list[Value]:
    return [_window(scope, scope.stored(op.inputs[0]), list(map(scope.small, op.inputs[1:])), op.outputs[0].shape)]


@rule("dynamic_update_slice")
def _dynamic_update_slice(scope: Scope, op: Op) -> list[Value]:
    table, update, *starts = op.inputs
    target = scope.claim(table)
    scope.write(_window(scope, target, list(map(scope.small, starts)), update.shape), copy_source(scope, update))
    return [target]


def _number(size: Dim, rank: int) -> Node:
    return Constant(I64, size) if isinstance(size, int) else Affine(I64, size, (0,) * rank)


class _Addressing:
    """Computes the table address of each entry of a gather's result, or of a scatter's updates."""

    def __init__(self, table: Table, indices: Table, shape: Shape, window: Shape, numbers: Sequence[Any]) -> None:
        window_axes, collapsed, indexed, table_batch, index_batch = numbers
        batch = [axis for axis in range(len(shape)) if axis not in window_axes]
        kept = [axis for axis in range(len(table.shape)) if axis not in (*collapsed, *table_batch)]
        sources = dict(zip(window_axes, kept, strict=True)) | {
            batch[i]: a for a, i in zip(table_batch, index_batch, strict=True)
        }
        self.corner = table.rearranged(shape, [None if n == 1 else sources.get(a) for a, n in enumerate(shape)]).view
        spread = [batch.index(axis) if axis in batch else None for axis in range(len(shape))]
        self.starts = [
            (
                converted(indices.at(len(batch), k).rearranged(shape, spread).node, I64),
                _number(table.shape[axis] - window[axis], len(shape)),
                _number(table.view.strides[axis], len(shape)),
            )
            for k, axis in enumerate(indexed)
        ]

    def offset(self, clamped: bool) -> Node:
        zero: Node = Constant(I64, 0)
        terms = (
            Apply("mul", I64, [Apply("clamp", I64, [zero, at, last]) if clamped else at, stride])
            for at, last, stride in self.starts
        )
        return functools.reduce(lambda a, b: Apply("add", I64, [a, b]), terms, zero)

    def valid(self) -> Node:
        tests = (Apply("le", BOOL, [converted(x, np.dtype("uint64")) for x in start[:2]]) for start in self.starts)
        always: Node = Constant(BOOL, 1)
        return functools.reduce(lambda a, b: Apply("and", BOOL, [a, b]), tests, always)


def _moves_whole_rows(table: Table, indices: Var, shape: Shape, window: Shape, numbers: Sequence[Any]) -> bool:
    """Returns whether the routines of `rows.py` can perform this gather or scatter."""
    batch, row = indices.shape[:-1], table.shape[1:]
    return (
        tuple(map(tuple, numbers[:4])) == (tuple(range(len(batch), len(shape))), (0,), (0,), ())
        and indices.dtype == I32
        and window[1:] == row
        and is_static((*shape, table.view.strides[0]))
        and table.view.strides[0] >= 0
        and 0 < math.prod(row) <= _LONGEST_ROW
        and table.is_row_major(1)
        and math.prod(batch) >= LANES
    )


def _move_rows(
    scope: Scope, function: Definition, table: Table, index: Affine, count: int, block: Affine, column: Dim
) -> None:
    f = scope.f
    last = f.integer("smin", f.size(table.shape[0] - 1), str(2**31 - 2))
    values = (
        f.address(table.view),
        table.view.strides[0],
        last,
        f.address(index),
        count // LANES,
        f.address(block),
        column,
    )
    f.run(function, *zip(("ptr", "i64", "i64", "ptr", "i64", "ptr", "i64"), map(str, values), strict=True), shared=True)


def _gather_rows(scope: Scope, table: Table, indices: Var) -> Table:
    """Gathers whole rows. The result is stored column by column, each laid out like the row numbers."""
    index, size = scope.table(indices), table.dtype.itemsize
    count, length = round_up(indices.size, LANES), math.prod(table.shape[1:])
    if not (index.fills_its_buffer and count == indices.size and min(index.view.strides) >= 0):
        strides = scope.allocate(indices.shape, I32).view.strides
        padded = Table(indices.shape, Affine(I32, 0, strides, *scope.reserve(4 * count)))
        if count != indices.size:
            scope.write(Table((LANES,), padded.view.moved(4 * (count - LANES), [4])), Table((LANES,), Constant(I32, 0)))
        index = scope.write(padded, scope.value(indices))
    strides = (
        *(stride // 4 * size for stride in index.view.strides[:-1]),
        *dense_strides(table.shape[1:], count * size),
    )
    block = Affine(table.dtype, 0, strides, *scope.reserve(length * count * size))
    _move_rows(scope, gather_rows(size, length), table, index.view, count, block, count * size)
    return Table(indices.shape[:-1] + table.shape[1:], block)


@rule("gather")
def _gather(scope: Scope, op: Op) -> list[Value]:
    (v, indices), (out,), p = op.inputs, op.outputs, op.params
    if 0 in out.shape:
        return [Table(out.shape, Constant(out.dtype, 0))]
    numbers, fills = p["dimension_numbers"], p["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    table, lengths = scope.stored(v, row_major=True), iter(out.shape[axis] for axis in numbers.offset_dims)
    window = tuple(1 if a in (*numbers[1], *numbers[3]) else next(lengths) for a in range(len(v.shape)))
    if not fills and _moves_whole_rows(table, indices, out.shape, window, numbers):
        return [_gather_rows(scope, table, indices)]
    addressing = _Addressing(table, scope.table(indices), out.shape, window, numbers)
    node = Apply("fetch", out.dtype, [addressing.corner, addressing.offset(clamped=True)])
    if fills:
        node = Apply("select_n", out.dtype, [addressing.valid(), Constant(out.dtype, p["fill_value"]), node])
    return [deferred(scope, out, Table(out.shape, node))]


def _scatter_rows(scope: Scope, name: str, table: Table, indices: Var, updates: Var) -> int:
    """Scatters whole rows, with one call for each run of row numbers along their last axis.

    Returns the length of a run, or 0 if it emits nothing, as when the updates are not stored as columns.
    """
    *outer, count, _ = indices.shape
    length, rank = math.prod(table.shape[1:]), len(outer)
    if length == 1 or count % LANES or math.prod(outer) > _MOST_CALLS or name not in ("set", "add"):
        return 0
    columns = scope.table(updates).reshaped((*outer, count, length))
    if not (columns and columns.is_stored and columns.view.strides[rank] == table.dtype.itemsize):
        return 0
    index = scope.stored(indices)
    index = index if index.view.strides[rank] == 4 else scope.copy(index, row_major=True)
    for place in itertools.product(*map(range, outer)):
        index_view, block = (x.sliced([*place, 0, 0], x.shape).view for x in (index, columns))
        _move_rows(scope, scatter_rows(name, table.dtype, length), table, index_view, count, block, block.strides[-1])
    return count


@rule(*_SCATTERS)
def _scatter(scope: Scope, op: Op) -> list[Value]:
    (v, indices, updates), name, numbers = op.inputs, _SCATTERS[op.name], op.params["dimension_numbers"]
    if name == "set" and op.params["update_jaxpr"] is not None:
        raise Unsupported("a scatter that applies a function")
    table, lengths = scope.claim(v, row_major=True), iter(updates.shape[axis] for axis in numbers[0])
    window = tuple(1 if a in (*numbers[1], *numbers[3]) else next(lengths) for a in range(len(v.shape)))
    clamps = op.params["mode"] == lax.GatherScatterMode.CLIP
    if 0 in v.shape:
        return [table]
    if clamps or not (
        _moves_whole_rows(table, indices, updates.shape, window, numbers)
        and _scatter_rows(scope, name, table, indices, updates)
    ):
        addressing = _Addressing(table, scope.table(indices), updates.shape, window, numbers)
        valid = Constant(BOOL, 1) if clamps else addressing.valid()
        sink = Scatter(name, addressing.corner, addressing.offset(clamps), valid, scope.table(updates).node)
        scope.f.run_loop(updates.shape, sink)
    return [table]


@rule("fetch_and_add")
def _fetch_and_add(scope: Scope, op: Op) -> list[Value]:
    counters, keys = op.inputs
    table, previous = scope.claim(counters), scope.allocate(keys.shape, I32)
    indices = scope.table(keys).rearranged((*keys.shape, 1), [0, None])
    addressing = _Addressing(table, indices, keys.shape, (1,), ((), (0,), (0,), (), ()))
    sink = Scatter(
        "add", addressing.corner, addressing.offset(False), addressing.valid(), Constant(I32, 1), previous.view
    )
    scope.f.run_loop(keys.shape, sink)
    return [table, previous]


@rule("compact")
def _compact(scope: Scope, op: Op) -> list[Value]:
    table, length = scope.claim(op.inputs[0]), scope.allocate((), I32)
    shape = op.inputs[2].shape
    entries, new = (x.rearranged(shape, [None]).view for x in (table, length))
    given = (scope.table(v).broadcast(shape).node for v in op.inputs[1:])
    scope.f.run_loop(shape, Compact(entries, table.shape[0], new, *given))
    return [table, length]


@rule("scratch")
def _scratch(scope: Scope, op: Op) -> list[Value]:
    """Allocates a table, and initialises only its first `count` rows and its last row."""
    (count,), (out,), f = op.inputs, op.outputs, scope.f
    table = scope.allocate(out.shape, out.dtype, row_major=is_static(out.shape))
    if 0 in out.shape:
        return [table]
    assert op.params["fill"] == 0 or table.dtype == I32
    row = math.prod(out.shape[1:]) * out.dtype.itemsize
    rows = f.integer(
        "smax", f.integer("smin", f.emit(f"sext i32 {scope.scalar(count)} to i64"), f.size(out.shape[0])), "0"
    )
    for start, length in ((0, rows), ((out.shape[0] - 1) * row, "1")):
        place, size = f.address(table.view, start), f.integer("mul", length, f.size(row))
        if op.params["fill"] == 0:
            f.call("@llvm.memset.p0.i64", "void", ("ptr", place), ("i8", "0"), ("i64", size), ("i1", "false"))
        else:
            f.call("@jaxsleep_fill", "void", ("ptr", place), ("i32", str(op.params["fill"])), ("i64", size))
    return [table]
