"""Emits blocks. Each loop and each branch becomes a function, and values reach it through memory."""

from collections.abc import Sequence

from jaxsleep._runtime.codegen import indexing, kernels  # noqa: F401  They register their rules.
from jaxsleep._runtime.codegen.arrays import Buffer, Table, weight, with_leaves
from jaxsleep._runtime.codegen.builder import I32
from jaxsleep._runtime.codegen.frames import Frame
from jaxsleep._runtime.codegen.ir import Op, OpBlock, Unsupported, Var
from jaxsleep._runtime.codegen.operations import RULES, rule
from jaxsleep._runtime.codegen.reader import is_supported
from jaxsleep._runtime.codegen.registers import is_small
from jaxsleep._runtime.codegen.scope import Scope, Value


def emit(scope: Scope, block: OpBlock) -> Scope:
    for op in block.ops:
        if op.name not in RULES:
            raise Unsupported(f"the primitive {op.name}")
        for v in (*op.inputs, *op.outputs):
            if not is_supported(v.dtype):
                raise Unsupported(f"arrays of {v.dtype}")
        scope.finish(op, RULES[op.name](scope, op))
    return scope


def _captured(f: Frame, tables: Sequence[Table]) -> list[Table]:
    return [Table(table.shape, with_leaves(table.node, f.capture)) for table in tables]


def _inner(f: Frame, block: OpBlock, given: dict[Var, Table], writable: Sequence[Buffer]) -> Scope:
    """The blocks of a function take turns, so each starts with an empty frame."""
    f.peaks.add(f.used)
    f.reset()
    return Scope(f, block, dict(zip(block.free, _captured(f, [given[v] for v in block.free]), strict=True)), writable)


@rule("while")
def _while(scope: Scope, op: Op) -> list[Value]:
    (test, body), f = op.blocks, Frame(scope.f.module)
    for v in op.free:
        if weight(scope.table(v).node):
            scope.stored(v, row_major=True)
    carry = [scope.claim(v) for v in op.inputs]
    given = {v: scope.table(v) for v in op.free} | dict(zip(op.variables, carry, strict=True))
    marks = [x for x in body.ops if x.name == "independent"]
    if marks:
        _share(scope, op, marks[0], given)
        return list(carry)
    top, inside, end = f.name("top"), f.name("body"), f.name("end")
    f.jump(top)
    f.enter(top)
    going = emit(_inner(f, test, given, []), test).scalar(test.results[0])
    f.lines.append(f"br i1 {going}, label %{inside}, label %{end}")
    f.enter(inside)
    emit(_inner(f, body, given, [x.buffers[0] for x in carry]), body).deliver(body.results, _captured(f, carry))
    f.jump(top)
    f.enter(end)
    scope.f.run_frame(f)
    return list(carry)


@rule("independent")
def _independent(scope: Scope, op: Op) -> list[Value]:
    return [scope.small(op.inputs[0])]


def _share(scope: Scope, op: Op, mark: Op, given: dict[Var, Table]) -> None:
    """Runs a loop whose trips change different rows of its tables. Each task takes `grain` trips."""
    (counter, count), grain, body, f = mark.inputs, str(mark.params["grain"]), op.blocks[1], Frame(scope.f.module)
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
        emit(inner, body).deliver([result for _, result in carried], _captured(f, tables))

    f.loop(first, f.integer("smin", f.integer("add", first, grain), total), 1, trip)
    if overwritten != [buffer.overwritten for buffer in buffers]:
        raise AssertionError("a trip of an independent loop rewrites the whole of a table, so threads would clash")
    trips = scope.f.emit(f"sext i32 {scope.scalar(count)} to i64")
    scope.f.run_frame(f, scope.f.integer("sdiv", scope.f.integer("add", trips, str(int(grain) - 1)), grain))


def _passed_through(scope: Scope, op: Op, i: int, taken: list[Buffer]) -> Var | None:
    """A table that one branch leaves as it is. The others can then work in its buffer."""
    for v in (block.results[i] for block in op.blocks):
        if scope.can_overwrite(v) and not is_small(v.shape) and scope.tables[v].buffers[0] not in taken:
            return v
    return None


@rule("cond")
def _cond(scope: Scope, op: Op) -> list[Value]:
    f, index, free = Frame(scope.f.module), op.inputs[0], op.free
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
            emit(inner, block).deliver(block.results, _captured(f, targets))

        f.when(f.emit(f"icmp {'uge' if k == len(op.blocks) - 1 else 'eq'} i32 {chosen}, {k}"), branch)
    scope.f.run_frame(f)
    return list(targets)
