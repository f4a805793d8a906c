"""Lowers the primitives that compute or rearrange whole arrays. Each rule takes a scope and an operation."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxsleep._runtime.codegen.arithmetic import ELEMENTWISE, elementwise, identity_of
from jaxsleep._runtime.codegen.arrays import Affine, Apply, Constant, Node, Table, operation_count
from jaxsleep._runtime.codegen.builder import I64
from jaxsleep._runtime.codegen.ir import Op, Unsupported, Var
from jaxsleep._runtime.codegen.registers import RegisterArray, is_small
from jaxsleep._runtime.codegen.scope import Scope, Value
from jaxsleep._runtime.codegen.sinks import Accumulate, Reduce
from jaxsleep._runtime.codegen.sizes import Dim, size_of

LoweringRule = Callable[[Scope, Op], Sequence[Value | None]]
RULES: dict[str, LoweringRule] = {}

_MOST_LAZY_OPERATIONS = 24  # operations in a lazy expression, at most
_REDUCTIONS = {"sum": "add", "prod": "mul", "max": "max", "min": "min", "and": "and", "or": "or", "xor": "xor"}


def rule(*names: str) -> Callable[[LoweringRule], LoweringRule]:
    """Registers the decorated function as the lowering rule of these primitives."""

    def register(function: LoweringRule) -> LoweringRule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def converted(node: Node, dtype: np.dtype) -> Node:
    """Casts an expression to `dtype`, unless it has that type already."""
    return node if node.dtype == dtype else Apply("convert_element_type", dtype, [node])


def deferred(scope: Scope, v: Var, table: Table) -> Table:
    """Leaves an expression lazy, to be fused into its only consumer. A long or reused one is materialised."""
    cost = operation_count(table.node)
    return scope.copy(table) if cost > _MOST_LAZY_OPERATIONS or (cost and scope.uses[v] > 1) else table


def broadcast_operand(scope: Scope, v: Var, shape: Any, axes: Sequence[int | None] | None = None) -> Table:
    """Broadcasts an operand. A lazy one is materialised first if broadcasting would recompute it."""
    table = scope.table(v)
    if operation_count(table.node) and [n for n in shape if n != 1] != [n for n in v.shape if n != 1]:
        table = scope.stored(v)
    return table.broadcast(shape) if axes is None else table.rearranged(shape, axes)


@rule(*ELEMENTWISE)
def _elementwise(scope: Scope, op: Op) -> list[Value]:
    (out,) = op.outputs
    if len(op.inputs) == 1 and op.inputs[0].shape != out.shape:
        raise Unsupported("a bitcast between types of different sizes")
    if is_small(out.shape):
        return [scope.registers.compute(op.name, op.params, list(map(scope.small, op.inputs)), out.dtype, out.shape)]
    operands = [broadcast_operand(scope, v, out.shape).node for v in op.inputs]
    return [deferred(scope, out, Table(out.shape, Apply(op.name, out.dtype, operands, op.params)))]


def _rearranging(name: str, on_refs: Callable[..., Any]) -> Callable[[Callable[..., Any]], None]:
    """Registers a primitive that only moves the entries of one operand, with rules for registers and tables."""

    def register(on_tables: Callable[..., Any]) -> None:
        def rearrange(scope: Scope, op: Op) -> list[Value]:
            v = op.inputs[0]
            if v in scope.smalls and all(is_small(out.shape) for out in op.outputs):
                return [RegisterArray(np.asarray(refs), v.dtype) for refs in on_refs(scope.smalls[v].refs, op)]
            return [deferred(scope, *each) for each in zip(op.outputs, on_tables(scope, v, op), strict=True)]

        RULES[name] = rearrange

    return register


def _broadcast_refs(refs: np.ndarray, op: Op) -> list[np.ndarray]:
    shape, sizes = op.outputs[0].shape, dict(zip(op.params["broadcast_dimensions"], refs.shape, strict=True))
    return [np.broadcast_to(refs.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)]


@_rearranging("broadcast_in_dim", _broadcast_refs)
def _broadcast(scope: Scope, v: Var, op: Op) -> list[Table]:
    shape, old = op.outputs[0].shape, {new: axis for axis, new in enumerate(op.params["broadcast_dimensions"])}
    return [broadcast_operand(scope, v, shape, [old.get(axis) for axis in range(len(shape))])]


@_rearranging("reshape", lambda refs, op: [refs.reshape(op.outputs[0].shape)])
def _reshape(scope: Scope, v: Var, op: Op) -> list[Table | None]:
    shape = op.outputs[0].shape
    if 0 in shape:
        return [Table(shape, Constant(v.dtype, 0))]
    if (table := scope.table(v).reshaped(shape)) is not None:
        return [table]
    return [scope.copy(scope.small(v) if is_small(v.shape) else scope.table(v), row_major=True).reshaped(shape)]


@_rearranging("transpose", lambda refs, op: [refs.transpose(op.params["permutation"])])
def _transpose(scope: Scope, v: Var, op: Op) -> list[Table]:
    return [scope.table(v).rearranged(op.outputs[0].shape, op.params["permutation"])]


def _slices(op: Op) -> tuple[slice, ...]:
    steps = op.params["strides"] or [1] * len(op.inputs[0].shape)
    return tuple(map(slice, op.params["start_indices"], op.params["limit_indices"], steps))


@_rearranging("slice", lambda refs, op: [refs[_slices(op)]])
def _slice(scope: Scope, v: Var, op: Op) -> list[Table]:
    starts = list(map(size_of, op.params["start_indices"]))
    return [scope.table(v).sliced(starts, op.outputs[0].shape, op.params["strides"])]


def reversed_along(table: Table, axes: Sequence[int]) -> Table:
    starts = [size - 1 if axis in axes else 0 for axis, size in enumerate(table.shape)]
    return table.sliced(starts, table.shape, [-1 if axis in axes else 1 for axis in range(len(starts))])


@_rearranging("rev", lambda refs, op: [np.flip(refs, op.params["dimensions"])])
def _reverse(scope: Scope, v: Var, op: Op) -> list[Table]:
    return [reversed_along(scope.table(v), op.params["dimensions"])]


@_rearranging("unstack", lambda refs, op: np.moveaxis(refs, op.params["axis"], 0))
def _unstack(scope: Scope, v: Var, op: Op) -> list[Table]:
    return [scope.table(v).at(op.params["axis"], i) for i in range(len(op.outputs))]


def _parts(table: Table, axis: int, pieces: Sequence[Var]) -> list[Table]:
    sizes: list[Dim] = [v.shape[axis] for v in pieces]
    return [table.part(axis, *each) for each in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)]


@_rearranging("split", lambda refs, op: np.split(refs, np.cumsum(op.params["sizes"])[:-1], op.params["axis"]))
def _split(scope: Scope, v: Var, op: Op) -> list[Table]:
    return _parts(scope.table(v), op.params["axis"], op.outputs)


def copy_source(scope: Scope, v: Var) -> Value:
    """Returns an operand that is about to be copied. A tiny one goes through registers, which needs no call."""
    return scope.small(v) if is_small(v.shape) and v.size <= 16 else scope.value(v)


@rule("concatenate", "stack")
def _join(scope: Scope, op: Op) -> list[Value]:
    (out,), stacks = op.outputs, op.name == "stack"
    axis = op.params["axis" if stacks else "dimension"]
    if is_small(out.shape):
        return [
            RegisterArray(
                (np.stack if stacks else np.concatenate)([scope.small(v).refs for v in op.inputs], axis), out.dtype
            )
        ]
    target = scope.allocate(out.shape, out.dtype)
    parts = [target.at(axis, i) for i in range(len(op.inputs))] if stacks else _parts(target, axis, op.inputs)
    for part, v in zip(parts, op.inputs, strict=True):
        scope.write(part, copy_source(scope, v))
    return [target]


@rule("pad")
def _pad(scope: Scope, op: Op) -> list[Value]:
    """Pads as if no padding were negative, and then slices off the negative part."""
    (v, fill), (out,) = op.inputs, op.outputs
    low, high, gaps = ([size_of(x[i]) for x in op.params["padding_config"]] for i in range(3))
    before, after = ([-x if isinstance(x, int) and x < 0 else 0 for x in side] for side in (low, high))
    shape = tuple(map(sum, zip(out.shape, before, after, strict=True)))
    starts, steps = list(map(sum, zip(low, before, strict=True))), [gap + 1 for gap in gaps]
    if is_small(shape):
        refs = np.full(shape, scope.small(fill).refs)
        refs[tuple(slice(at, at + n * k, k) for at, n, k in zip(starts, v.shape, steps, strict=True))] = scope.small(
            v
        ).refs
        kept = refs[tuple(slice(at, at + n) for at, n in zip(before, out.shape, strict=True))]
        return [RegisterArray(np.asarray(kept), out.dtype)]
    target = scope.copy(scope.table(fill).broadcast(shape))
    scope.write(target.sliced(starts, v.shape, steps), copy_source(scope, v))
    return [target.sliced(before, out.shape)]


@rule("iota")
def _iota(scope: Scope, op: Op) -> list[Value]:
    (out,) = op.outputs
    strides = tuple(int(axis == op.params["dimension"] and size != 1) for axis, size in enumerate(out.shape))
    return [Table(out.shape, converted(Affine(out.dtype if out.dtype.kind != "f" else I64, 0, strides), out.dtype))]


@rule("dim_as_value")
def _size_as_value(scope: Scope, op: Op) -> list[Value]:
    size, dtype = size_of(op.params["dim"]), op.outputs[0].dtype
    if isinstance(size, int):
        return [scope.registers.constant(np.array(size, dtype))]
    value = elementwise(scope.f, "convert_element_type", {}, [I64], dtype, 0, scope.f.size(size))
    return [scope.registers.of_scalar(value, dtype)]


@rule("shrink")
def _shrink(scope: Scope, op: Op) -> list[Value]:
    """Lowers a named size for the rest of this group of worlds. The stack was reserved for its first value."""
    f, name = scope.f, op.params["size"]
    value = f.integer("smax", f.emit(f"sext i32 {scope.scalar(op.inputs[0])} to i64"), "1")
    f.do(f"store i64 {f.integer('smin', value, f.named_size(name))}, ptr {f.size_address(name)}")
    return [scope.small(op.inputs[0])]


@rule("empty")
def _empty(scope: Scope, op: Op) -> list[Value]:
    return [scope.allocate(op.outputs[0].shape, op.outputs[0].dtype)]


def _reduced(scope: Scope, name: str, table: Table, axes: Sequence[int], out: Var) -> Table:
    if 0 in table.shape:
        return Table(out.shape, Constant(out.dtype, identity_of(name, out.dtype)))
    target, kept = scope.allocate(out.shape, out.dtype), itertools.count()
    view = target.rearranged(table.shape, [None if a in axes else next(kept) for a in range(len(table.shape))]).view
    scope.f.run_loop(table.shape, Reduce(name, view, table.node, axes))
    return target


@rule(*(f"reduce_{name}" for name in _REDUCTIONS))
def _reduce(scope: Scope, op: Op) -> list[Value]:
    (v,), (out,), name = op.inputs, op.outputs, _REDUCTIONS[op.name.removeprefix("reduce_")]
    if is_small(v.shape) and v.size:
        return [scope.registers.reduce(name, scope.small(v), op.params["axes"], out.shape)]
    return [_reduced(scope, name, scope.table(v), op.params["axes"], out)]


@rule("cumsum", "cumprod", "cummax", "cummin")
def _accumulate(scope: Scope, op: Op) -> list[Value]:
    (v,), axes = op.inputs, [op.params["axis"]]
    target = scope.allocate(v.shape, v.dtype)
    into, source = (reversed_along(x, axes * op.params["reverse"]) for x in (target, scope.table(v)))
    scope.f.run_loop(v.shape, Accumulate(_REDUCTIONS[op.name.removeprefix("cum")], into.view, source.node, axes))
    return [target]


@rule("dot_general")
def _contract(scope: Scope, op: Op) -> list[Value]:
    """Lowers `dot_general` to a broadcast product, summed over the contracted axes, which come last."""
    (out,), (summed, batch) = op.outputs, op.params["dimension_numbers"]
    free = [[a for a in range(len(v.shape)) if a not in (*summed[i], *batch[i])] for i, v in enumerate(op.inputs)]
    shape = (*out.shape, *(op.inputs[0].shape[a] for a in summed[0]))
    axes = (
        [*batch[0], *free[0], *[None] * len(free[1]), *summed[0]],
        [*batch[1], *[None] * len(free[0]), *free[1], *summed[1]],
    )
    factors = [
        converted(broadcast_operand(scope, v, shape, own).node, out.dtype)
        for v, own in zip(op.inputs, axes, strict=True)
    ]
    return [
        _reduced(scope, "add", Table(shape, Apply("mul", out.dtype, factors)), range(len(out.shape), len(shape)), out)
    ]
