"""Tracks whether each variable of a block is in registers, in a buffer or still lazy, and reuses buffers in place."""

import collections
import math
from collections.abc import Iterable, Sequence

import numpy as np

from jaxsleep._runtime.codegen.arrays import (
    Affine,
    Buffer,
    Constant,
    Pointer,
    Table,
    dense_strides,
    has_fetch,
    lane_axis,
    leaves,
)
from jaxsleep._runtime.codegen.builder import Definition
from jaxsleep._runtime.codegen.frames import StackFrame
from jaxsleep._runtime.codegen.ir import Op, OpBlock, Var
from jaxsleep._runtime.codegen.registers import RegisterArray, Registers, affine_offsets, is_small
from jaxsleep._runtime.codegen.sinks import Store
from jaxsleep._runtime.codegen.sizes import Dim, Shape, is_static

Value = RegisterArray | Table


class Scope:
    """Maps the variables of a block to their storage, and releases it after their last use.

    A variable may have a table and be in registers at once.
    """

    def __init__(self, f: StackFrame, block: OpBlock, given: dict[Var, Table], writable: Iterable[Buffer]) -> None:
        self.f, self.registers, self.writable = f, Registers(f), set(writable)
        self.tables: dict[Var, Table] = {}
        self.smalls: dict[Var, RegisterArray] = {}
        self.holders: dict[Buffer, dict[Var, None]] = collections.defaultdict(dict)
        self.maybe_dead: list[Buffer] = []  # buffers that may no longer hold a live variable
        self.uses = collections.Counter([*block.results, *(v for op in block.ops for v in self.operands(op))])
        for v, table in given.items():
            if self.uses[v]:
                self.bind(v, table)

    @staticmethod
    def operands(op: Op) -> list[Var]:
        return op.inputs + op.free if op.blocks else op.inputs

    # Lifetimes.

    def bind(self, v: Var, value: Value) -> None:
        if isinstance(value, RegisterArray):
            self.smalls[v] = value
            return
        self.unbind(v)
        self.tables[v] = value
        for buffer in value.buffers:
            self.holders[buffer][v] = None

    def unbind(self, v: Var) -> None:
        for buffer in self.tables.pop(v).buffers if v in self.tables else ():
            self.holders[buffer].pop(v, None)
            self.maybe_dead.append(buffer)

    def finish(self, op: Op, results: Sequence[Value | None]) -> None:
        """Binds the results of an operation, and releases what is no longer needed."""
        for v, value in zip(op.outputs, results, strict=True):
            if value is not None and self.uses[v]:
                self.bind(v, value)
        for v in self.operands(op):
            self.uses[v] -= 1
            if not self.uses[v]:
                self.unbind(v)
        while self.maybe_dead:
            if not self.holders[buffer := self.maybe_dead.pop()]:
                self.f.release(buffer)

    # Moving between registers and memory.

    def allocate(self, shape: Shape, dtype: np.dtype, row_major: bool = False) -> Table:
        buffer, pointer = self.reserve(math.prod(shape) * dtype.itemsize)
        strides = dense_strides(shape, dtype.itemsize, None if row_major else lane_axis(shape))
        return Table(shape, Affine(dtype, 0, strides, buffer, pointer))

    def reserve(self, size: Dim) -> tuple[Buffer, Pointer]:
        buffer, pointer = self.f.allocate(size)
        self.writable.add(buffer)
        self.maybe_dead.append(buffer)
        return buffer, pointer

    def _load(self, table: Table) -> RegisterArray:
        node = table.node
        if isinstance(node, Constant):
            return self.registers.constant(np.full(table.shape, node.value, node.dtype))
        if not (isinstance(node, Affine) and is_static(node.strides) and (node.buffer or is_static([node.offset]))):
            return self._load(self.copy(table))
        if node.buffer is None:
            return self.registers.constant(affine_offsets(table.shape, node.offset, node.strides).astype(node.dtype))
        return self.registers.load(
            lambda at: self.f.address(node, at), affine_offsets(table.shape, 0, node.strides), node.dtype
        )

    def small(self, v: Var) -> RegisterArray:
        """Returns a variable in registers, and loads it if necessary."""
        if v not in self.smalls:
            self.smalls[v] = self._load(self.tables[v]) if v.constant is None else self.registers.constant(v.constant)
        return self.smalls[v]

    def scalar(self, v: Var) -> str:
        return self.registers.scalar(self.small(v))

    def value(self, v: Var) -> Value:
        return self.smalls[v] if v in self.smalls else self.table(v)

    def _constant(self, array: np.ndarray) -> Table:
        if not array.size or array.tobytes() == array.flat[0].tobytes() * array.size:
            return Table(array.shape, Constant(array.dtype, array.flat[0] if array.size else 0))
        place = Buffer(array.nbytes), Pointer(Definition.of_array(array))
        return Table(array.shape, Affine(array.dtype, 0, dense_strides(array.shape, array.itemsize), *place))

    def table(self, v: Var) -> Table:
        """Returns a variable as a table, and spills it if it is only in registers."""
        if v in self.tables:
            return self.tables[v]
        if (known := self.registers.known(self.smalls[v]) if v.constant is None else v.constant) is not None:
            return self._constant(known)
        x = self.smalls[v]
        # An axis along which the entries repeat is stored once.
        refs = x.refs[
            tuple(slice(1 if (x.refs == x.refs.take([0], a)).all() else None) for a in range(x.refs.ndim)) + (...,)
        ]
        self.bind(v, self.copy(RegisterArray(refs, x.dtype)).broadcast(v.shape))
        return self.tables[v]

    def stored(self, v: Var, row_major: bool = False) -> Table:
        """Materialises a variable as a view of a buffer. `row_major` applies only if a new buffer is needed."""
        if not (table := self.table(v)).is_stored:
            table = self.copy(table, row_major)
            if v.constant is None:
                self.bind(v, table)
        return table

    def write(self, target: Table, value: Value) -> Table:
        view = target.view
        if isinstance(value, RegisterArray) and not is_static(view.strides):
            value = self.copy(value)
        if isinstance(value, RegisterArray):
            self.registers.store(
                lambda at: self.f.address(view, at), affine_offsets(target.shape, 0, view.strides), value
            )
        else:
            self.f.run_loop(target.shape, Store([view], [value.node]))
        return target

    def copy(self, value: Value, row_major: bool = False) -> Table:
        if isinstance(value, RegisterArray):
            return self.write(self.allocate(value.refs.shape, value.dtype, row_major), value)
        # A copy keeps the layout of its source, if that is row-major.
        rows = dense_strides(value.shape, 1)
        sources = [x for x in leaves(value.node) if x.buffer]
        row_major |= bool(sources) and all(x.strides == tuple(s * x.dtype.itemsize for s in rows) for x in sources)
        return self.write(self.allocate(value.shape, value.dtype, row_major), value)

    # Updates in place.

    def detach(self, v: Var) -> None:
        """Moves a variable out of the buffers that it aliases, into registers or into a copy."""
        if is_small(v.shape):
            self.small(v)
            self.unbind(v)
        else:
            self.bind(v, self.copy(self.tables[v]))

    def can_overwrite(self, v: Var) -> bool:
        table = self.tables.get(v)
        return table is not None and table.fills_its_buffer and table.view.buffer in self.writable

    def claim(self, v: Var, row_major: bool = False) -> Table:
        """Returns an operand in a buffer that the operation may overwrite. Other live aliases are copied out first.

        The tables of the other operands must be fetched after this call.
        """
        if not self.can_overwrite(v):
            return self.copy(self.value(v), row_major)
        table = self.tables[v]
        for other in list(self.holders[table.buffers[0]]):
            if other is not v or self.uses[v] > 1:
                self.detach(other)
            else:
                self.unbind(v)
        return table

    def write_results(self, results: Sequence[Var], targets: Sequence[Table]) -> None:
        """Writes the block's results as a parallel copy: all are read before any target is written."""
        pairs = zip(results, targets, strict=True)
        moves = [(v, t) for v, t in pairs if not (v in self.tables and t.view.same_place(self.tables[v].node))]
        written = {target.view.buffer for _, target in moves}

        def source(v: Var, target: Table) -> Value:
            if is_small(v.shape):
                return self.small(v)
            table = self.table(v)
            clashes = any(x.buffer in written and not target.view.same_place(x) for x in leaves(table.node))
            return self.copy(table) if clashes or has_fetch(table.node) else table

        for value, (_, target) in zip([source(*move) for move in moves], moves, strict=True):
            target.buffers[0].overwritten += 1
            self.write(target, value)
