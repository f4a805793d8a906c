"""Lowers blocks and control flow. Each `while` and `cond` becomes a function, which gets its values in memory."""

from collections.abc import Sequence

from jaxsleep._runtime.codegen import indexing, kernels  # noqa: F401  They register their rules.
from jaxsleep._runtime.codegen.arrays import Buffer, Table, operation_count, with_leaves
from jaxsleep._runtime.codegen.builder import I32
from jaxsleep._runtime.codegen.frames import StackFrame
from jaxsleep._runtime.codegen.ir import Op, OpBlock, Unsupported, Var
from jaxsleep._runtime.codegen.operations import RULES, rule
from jaxsleep._runtime.codegen.reader import is_supported
from jaxsleep._runtime.codegen.registers import is_small
from jaxsleep._runtime.codegen.scope import Scope, Value


def emit(scope: Scope, block: OpBlock) -> Scope:
    """Lowers each operation of a block by its rule, and returns the scope."""
    for op in block.ops:
        if op.name not in RULES:
            raise Unsupported(f"the primitive {op.name}")
        for v in (*op.inputs, *op.outputs):
            if not is_supported(v.dtype):
                raise Unsupported(f"arrays of {v.dtype}")
        scope.finish(op, RULES[op.name](scope, op))
    return scope


def _captured(f: StackFrame, tables: Sequence[Table]) -> list[Table]:
    return [Table(table.shape, with_leaves(table.node, f.capture)) for table in tables]


def _inner(f: StackFrame, block: OpBlock, given: dict[Var, Table], writable: Sequence[Buffer]) -> Scope:
    """Makes the scope of a nested block. The blocks of a function run one at a time, so each reuses its frame."""
    f.peaks.add(f.used)
    f.reset()
    return Scope(f, block, dict(zip(block.free, _captured(f, [given[v] for v in block.free]), strict=True)), writable)


@rule("while")
def _while(scope: Scope, op: Op) -> list[Value]:
    (test, body), f = op.blocks, StackFrame(scope.f.module)
    for v in op.free:
        if operation_count(scope.table(v).node):
            scope.stored(v, row_major=True)
    carry = [scope.claim(v) for v in op.inputs]
    given = {v: scope.table(v) for v in op.free} | dict(zip(op.variables, carry, strict=True))
    marks = [x for x in body.ops if x.name == "independent"]
    if marks:
        _parallel_while(scope, op, marks[0], given)
        return list(carry)
    top, inside, end = f.name("top"), f.name("body"), f.name("end")
    f.jump(top)
    f.enter(top)
    continues = emit(_inner(f, test, given, []), test).scalar(test.results[0])
    f.lines.append(f"br i1 {continues}, label %{inside}, label %{end}")
    f.enter(inside)
    emit(_inner(f, body, given, [x.buffers[0] for x in carry]), body).write_results(body.results, _captured(f, carry))
    f.jump(top)
    f.enter(end)
    scope.f.run_frame(f)
    return list(carry)


@rule("independent")
def _independent(scope: Scope, op: Op) -> list[Value]:
    return [scope.small(op.inputs[0])]


def _parallel_while(scope: Scope, op: Op, mark: Op, given: dict[Var, Table]) -> None:
    """Lowers a loop whose iterations write disjoint rows to parallel tasks of `grain` iterations each."""
    (counter, count), grain, body, f = mark.inputs, str(mark.params["grain"]), op.blocks[1], StackFrame(scope.f.module)
    carried = [(given[v], result) for v, result in zip(op.variables, body.results, strict=True) if v is not counter]
    tables, buffers = [table for table, _ in carried], [table.buffers[0] for table, _ in carried]
    overwritten = [buffer.overwritten for buffer in buffers]
    scope.write(given[counter], scope.small(count))
    total = f.emit(f"sext i32 {f.load(I32, f.address(f.capture(given[counter].view)))} to i64")
    first = f.integer("mul", "%task", grain)

    def trip(k: str) -> None:
        inner = _inner(f, body, given, buffers)
        inner.unbind(counter)
        inner.bind(counter, inner.registers.of_scalar(f.emit(f"trunc i64 {k} to i32"), I32))
        emit(inner, body).write_results([result for _, result in carried], _captured(f, tables))

    f.loop(first, f.integer("smin", f.integer("add", first, grain), total), 1, trip)
    if overwritten != [buffer.overwritten for buffer in buffers]:
        raise AssertionError("a trip of an independent loop rewrites the whole of a table, so threads would clash")
    trips = scope.f.emit(f"sext i32 {scope.scalar(count)} to i64")
    scope.f.run_frame(f, scope.f.integer("sdiv", scope.f.integer("add", trips, str(int(grain) - 1)), grain))


def _passed_through(scope: Scope, op: Op, i: int, taken: list[Buffer]) -> Var | None:
    """Finds a table that some branch returns unchanged as result `i`. The others can then update it in place."""
    for v in (block.results[i] for block in op.blocks):
        if scope.can_overwrite(v) and not is_small(v.shape) and scope.tables[v].buffers[0] not in taken:
            return v
    return None


@rule("cond")
def _cond(scope: Scope, op: Op) -> list[Value]:
    f, index, free = StackFrame(scope.f.module), op.inputs[0], op.free
    given = {v: scope.table(v) for v in (*free, index)}
    targets: list[Table] = []
    for i, out in enumerate(op.outputs):
        v = _passed_through(scope, op, i, [target.buffers[0] for target in targets])
        targets.append(scope.allocate(out.shape, out.dtype) if v is None else scope.tables[v])
    for target in targets:
        for v in list(scope.holders[target.buffers[0]]):
            if scope.uses[v] > (v in free) + (v is index):
                scope.detach(v)
    chooser = _inner(f, OpBlock([], [index], [index]), given, [])
    chosen = chooser.scalar(index)
    for k, block in enumerate(op.blocks):

        def branch(block: OpBlock = block) -> None:
            inner = _inner(f, block, given, [target.buffers[0] for target in targets])
            emit(inner, block).write_results(block.results, _captured(f, targets))

        f.when(f.emit(f"icmp {'uge' if k == len(op.blocks) - 1 else 'eq'} i32 {chosen}, {k}"), branch)
    scope.f.run_frame(f)
    return list(targets)
