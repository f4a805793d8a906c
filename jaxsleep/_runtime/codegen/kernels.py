"""Lowers the `kernel` primitive: a scalar program becomes one SIMD loop over the lanes."""

import collections
import math
from typing import Any

import numpy as np

from jaxsleep._runtime.codegen.arrays import (
    Affine,
    Apply,
    Constant,
    Node,
    Table,
    dense_strides,
    lane_axis,
    operation_count,
)
from jaxsleep._runtime.codegen.builder import LANES
from jaxsleep._runtime.codegen.ir import Op, Var
from jaxsleep._runtime.codegen.loops import walk
from jaxsleep._runtime.codegen.operations import rule
from jaxsleep._runtime.codegen.scope import Scope
from jaxsleep._runtime.codegen.sinks import Store
from jaxsleep._runtime.codegen.sizes import Shape, is_static, round_up, size_of


def _columns(table: Table, axis: int | None) -> list[Any]:
    """Splits a table into one node per scalar of a lane. If `axis` is `None`, every entry is a lane."""
    if axis is None:
        return [table.node]
    others = [a for a in range(len(table.shape)) if a != axis]
    places = list(np.ndindex(*(table.shape[a] for a in others)))
    if not isinstance(node := table.node, Affine):
        return [node] * len(places)
    strides = [node.strides[a] for a in others]
    return [node.moved(sum(map(math.prod, zip(place, strides, strict=True))), [node.strides[axis]]) for place in places]


def _operand(scope: Scope, v: Var, axis: int | None, lanes: Shape) -> Table:
    """Returns an operand with contiguous lanes, for SIMD loads. Any other layout is copied in a separate loop."""
    table = scope.stored(v) if operation_count(scope.table(v).node) else scope.table(v)
    own = _vector_axis(lanes) if axis is None else axis
    if table.is_stored and v.shape and table.view.strides[own] not in (0, v.dtype.itemsize):
        buffer = scope.reserve(v.size * v.dtype.itemsize)
        target = Table(v.shape, Affine(v.dtype, 0, dense_strides(v.shape, v.dtype.itemsize, own), *buffer))
        table = scope.write(target, scope.value(v))
    return table


def _vector_axis(lanes: Shape) -> int:
    axis = lane_axis(lanes)
    return max((a for a, size in enumerate(lanes) if size != 1), default=0) if axis is None else axis


def _results(scope: Scope, op: Op, lanes: Shape) -> list[Table | None]:
    """Allocates the live results. Small ones share one buffer, and so one pointer."""
    sizes = [round_up(v.size * v.dtype.itemsize, 64) if scope.uses[v] else 0 for v in op.outputs]
    shared = scope.reserve(sum(sizes)) if is_static(lanes) and math.prod(lanes) <= 8 * LANES else None
    results: list[Table | None] = []
    for i, (v, axis) in enumerate(zip(op.outputs, (x.axis for x in op.params["call"].results), strict=True)):
        if not scope.uses[v]:
            results.append(None)
            continue
        strides = dense_strides(v.shape, v.dtype.itemsize, _vector_axis(lanes) if axis is None else axis)
        offset, place = (sum(sizes[:i]), shared) if shared else (0, scope.reserve(v.size * v.dtype.itemsize))
        results.append(Table(v.shape, Affine(v.dtype, offset, strides, *place)))
    return results


def _graph(program: Any, inputs: dict[int, Node]) -> dict[int, Node]:
    """Converts a program to an expression DAG.

    A product whose only use is a sum or a difference is contracted into a multiply-add, by the same rule on every
    processor.
    """
    nodes = inputs | {n: Constant(x.dtype, x) for n, x in program.constants.items()}
    uses = collections.Counter([*program.outputs, *(x for n in program.order for x in program.operations[n].operands)])
    for number in program.order:
        primitive, numbers, params = program.operations[number]
        name, dtype, operands = primitive.name, program.dtypes[number], [nodes[x] for x in numbers]
        if name in ("add", "add_any", "sub") and dtype.kind == "f":
            for side in (1, 0):
                product, other = operands[side], operands[1 - side]
                if isinstance(product, Apply) and product.name == "mul" and uses[numbers[side]] == 1:
                    operands = [*product.operands, other]
                    if name == "sub":
                        operands[0 if side else 2] = Apply("neg", dtype, [operands[0 if side else 2]])
                    name = "multiply_add"
                    break
        nodes[number] = Apply(name, dtype, operands, params)
    return nodes


@rule("kernel")
def _kernel(scope: Scope, op: Op) -> list[Table | None]:
    call, lanes, inputs = op.params["call"], tuple(map(size_of, op.params["lanes"])), dict[int, Node]()
    for v, binding in zip(op.inputs, call.operands, strict=True):
        inputs.update(
            zip(binding.numbers, _columns(_operand(scope, v, binding.axis, lanes), binding.axis), strict=True)
        )
    nodes, results, targets, roots = (
        _graph(call.program, inputs),
        _results(scope, op, lanes),
        list[Affine](),
        list[Node](),
    )
    for table, binding in zip(results, call.results, strict=True):
        if table is not None:
            targets += _columns(table, binding.axis)
            roots += (nodes[call.program.outputs[place]] for place in binding.numbers)
    needed = set(walk(roots))
    order = [node for node in nodes.values() if node in needed and isinstance(node, Apply)]
    widest = max(4, *(node.dtype.itemsize for node in needed))
    scope.f.run_loop(lanes, Store(targets, roots, order), scope.f.module.vector_bytes // widest, shared=True)
    return results
