"""Emits a loop nest over the indices of an array, as a separate function. At most one axis is vectorised."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._runtime.codegen.arithmetic import elementwise
from jaxsleep._runtime.codegen.arrays import Affine, Apply, Constant, Node, Pointer, magnitude
from jaxsleep._runtime.codegen.builder import BOOL, I64, LANES, Function, in_memory, literal, type_of
from jaxsleep._runtime.codegen.sizes import Dim, Shape, Size

_LONG_BODY = 48  # operations; a longer body overlaps its last vector instead of being duplicated in a remainder loop
_GATHER_COST = 40  # operations; the cost of one SIMD gather or scatter


@dataclasses.dataclass
class LoopAxis:
    """Describes one loop of a nest: its trip count, and the stride of each affine leaf along it."""

    size: Dim
    strides: dict[Affine, Dim]
    inner: bool  # whether the sink carries an accumulator along it


class LaneValue(NamedTuple):
    """Holds an SSA value that is either uniform or varying across the lanes."""

    text: str
    varies: bool  # whether it differs between lanes; otherwise it is a scalar


class Sink:
    """Consumes the values that a loop nest computes."""

    targets: Sequence[Affine] = ()
    roots: Sequence[Node] = ()
    inner: Sequence[int] = ()  # the axes along which it carries accumulators
    ordered = False  # the indices must come in row-major order
    repeatable = False  # visiting an index twice is harmless

    def allows(self, axis: LoopAxis) -> bool:
        """Returns whether this axis may be vectorised."""
        return True

    def start(self, nest: "LoopNest") -> list[tuple[str, str]]:
        """Returns the types and initial values of the accumulators, before the inner loops."""
        return []

    def visit(self, nest: "LoopNest", *carried: str) -> Sequence[str] | None:
        """Emits the loop body, and returns the new accumulators."""
        raise NotImplementedError

    def finish(self, nest: "LoopNest", *carried: str) -> None:
        """Consumes the accumulators after the inner loops."""


def walk(roots: Iterable[Node]) -> list[Node]:
    """Lists every node of an expression DAG once."""
    seen, waiting = dict[Node, None](), list(roots)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen[node] = None
            waiting += node.operands if isinstance(node, Apply) else ()
    return list(seen)


def _axes(shape: Shape, sink: Sink, affine: list[Affine]) -> list[LoopAxis]:
    """Orders the loops from the outermost, and coalesces axes that are contiguous in all arrays."""
    axes = [LoopAxis(n, {x: x.strides[a] for x in affine}, a in sink.inner) for a, n in enumerate(shape) if n != 1]
    if not sink.ordered:
        axes.sort(key=lambda axis: (axis.inner, 0 if axis.inner else -magnitude(axis.strides[sink.targets[0]])))
    merged: list[LoopAxis] = []
    for axis in axes:
        last = merged[-1] if merged else None
        if last and last.inner == axis.inner and all(last.strides[x] == s * axis.size for x, s in axis.strides.items()):
            merged[-1] = LoopAxis(last.size * axis.size, axis.strides, axis.inner)
        else:
            merged.append(axis)
    return merged


class LoopNest(Function):
    """Builds the function for one loop nest.

    Its parameters are the pointers and sizes that it turns out to need, and `arguments` lists what to pass for them.
    """

    def __init__(self, shape: Shape, sink: Sink, lanes: int = LANES) -> None:
        super().__init__()
        self.sink, self.lanes = sink, lanes
        self.arguments: list[tuple[Pointer, Dim] | Size] = []
        self.bases: dict[Any, tuple[str, Dim]] = {}
        self.nodes = walk([*sink.targets, *sink.roots])
        self.axes = _axes(shape, sink, [x for x in self.nodes if isinstance(x, Affine)])
        self.vector_axis = self._cheapest_axis()
        self.index: list[str] = []
        self.width = 0
        self.values: dict[Node, LaneValue] = {}
        self._outer(0)

    def _cheapest_axis(self) -> LoopAxis | None:
        """Picks the axis to vectorise by a cost model, or `None` for scalar code."""
        fetches = [x for x in self.nodes if isinstance(x, Apply) and x.name == "fetch"]
        offsets = [[x for x in walk(fetch.operands[1:]) if isinstance(x, Affine)] for fetch in fetches]

        def cost(axis: LoopAxis | None) -> float:
            if axis is None:
                return len(self.nodes)
            strided = [x for x, s in axis.strides.items() if x.buffer and s not in (0, x.dtype.itemsize)]
            strided += [x for x, own in zip(fetches, offsets, strict=True) if any(axis.strides[y] != 0 for y in own)]  # type: ignore[misc]
            lanes = min(magnitude(axis.size), self.lanes)
            return (
                len(self.nodes) / lanes
                + sum(_GATHER_COST * (2 if x.dtype.itemsize < 4 else 1) for x in strided) / LANES
            )

        return min([None, *filter(self.sink.allows, reversed(self.axes))], key=cost)

    # The loops.

    def _outer(self, level: int) -> None:
        if level < len(self.axes) and not self.axes[level].inner:
            self._along(level, lambda: self._outer(level + 1), [])
        else:
            self.sink.finish(self, *self._inner(level, self.sink.start(self)))

    def _inner(self, level: int, carried: list[tuple[str, str]]) -> Sequence[str]:
        if level == len(self.axes):
            self.values = {}
            return self.sink.visit(self, *(value for _, value in carried)) or ()
        kinds = [kind for kind, _ in carried]
        return self._along(level, lambda *xs: self._inner(level + 1, list(zip(kinds, xs, strict=True))), carried)

    def _along(self, level: int, body: Callable[..., Any], carried: list[tuple[str, str]]) -> Sequence[str]:
        axis, size, outer_width = self.axes[level], self.size(self.axes[level].size), self.width

        def run(start: str, stop: str, step: int, width: int, last: str | None = None) -> None:
            def trip(i: str, *values: str) -> Any:
                self.index[level:], self.width = [i if last is None else self.integer("smin", i, last)], width
                return body(*values)

            carried[:] = zip(
                (kind for kind, _ in carried), self.loop(start, stop, step, trip, list(carried)), strict=True
            )

        if axis is not self.vector_axis:
            run("0", size, 1, outer_width)
        elif isinstance(axis.size, Size) or (axis.inner and axis.size > self.lanes):
            whole = str(axis.size & -self.lanes) if size.isdigit() else self.integer("and", size, str(-self.lanes))
            run("0", whole, self.lanes, self.lanes)
            run(whole, size, 1, 0)
        elif (
            axis.size > self.lanes and axis.size % self.lanes and self.sink.repeatable and len(self.nodes) > _LONG_BODY
        ):
            run("0", size, self.lanes, self.lanes, str(axis.size - self.lanes))
        else:
            whole, rest = str(axis.size & -self.lanes), axis.size % self.lanes
            run("0", whole, self.lanes, self.lanes)
            run(whole, size, self.lanes, rest if rest > 1 else 0)
        self.index[level:], self.width = [], outer_width
        return [value for _, value in carried]

    # Parameters and addresses.

    def _parameter(self, kind: str, argument: Any) -> str:
        self.arguments.append(argument)
        self.parameters.append(f"{kind} {(name := f'%p{len(self.arguments)}')}")
        return name

    def size(self, size: Dim) -> str:
        if not isinstance(size, Size):
            return str(size)
        if size not in self.bases:
            self.bases[size] = self._parameter("i64", size), 0
        return self.bases[size][0]

    def _index_offset(self, leaf: Affine) -> str:
        total = "0"
        for axis, i in zip(self.axes, self.index, strict=False):
            total = self.integer("add", total, self.integer("mul", i, self.size(axis.strides[leaf])))
        return total

    def address(self, leaf: Affine) -> str:
        """Emits the address of the first lane at the present index."""
        assert leaf.pointer is not None
        if leaf.pointer not in self.bases:
            self.bases[leaf.pointer] = self._parameter("ptr", (leaf.pointer, leaf.offset)), leaf.offset
        base, offset = self.bases[leaf.pointer]
        return self.offset(self.offset(base, self._index_offset(leaf)), self.size(leaf.offset - offset))

    def lane_stride(self, leaf: Affine) -> Dim:
        return self.vector_axis.strides[leaf] if self.vector_axis and self.width else 0

    def _steps(self, stride: Dim, dtype: np.dtype = I64) -> str:
        """Returns the vector of `stride` times each lane's number."""
        if isinstance(stride, Size):
            step = self.splat(dtype, self._narrowed(self.size(stride), dtype), self.width)
            return self.emit(f"mul {type_of(dtype, self.width)} {step}, {self._steps(1, dtype)}")
        numbers = (np.arange(self.width) * stride).astype(dtype)
        return f"<{', '.join(f'{type_of(dtype)} {x}' for x in numbers)}>"

    def _narrowed(self, x: str, dtype: np.dtype) -> str:
        return elementwise(self, "convert_element_type", {}, [I64], dtype, 0, x)

    def _scattered(self, name: str, dtype: np.dtype, pointer: str, offsets: str, *value: str) -> str:
        kind, width = type_of(in_memory(dtype), self.width), self.width
        places = f"<{width} x ptr>", self.emit(f"getelementptr i8, ptr {pointer}, <{width} x i64> {offsets}")
        name = f"@llvm.masked.{name}.v{width}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}.v{width}p0"
        every = type_of(BOOL, width), literal(1, BOOL, width)
        if value:
            return self.call(name, "void", (kind, self.to_memory(dtype, value[0], width)), places, every)
        return self.from_memory(dtype, self.call(name, kind, places, every, (kind, "poison")), width)

    def read(self, leaf: Affine, pointer: str) -> LaneValue:
        stride = self.lane_stride(leaf)
        if stride in (0, leaf.dtype.itemsize):
            return LaneValue(self.load(leaf.dtype, pointer, self.width if stride else 0), bool(stride))
        return LaneValue(self._scattered("gather", leaf.dtype, pointer, self._steps(stride)), True)

    def write(self, leaf: Affine, value: str) -> None:
        stride = self.lane_stride(leaf)
        if stride in (0, leaf.dtype.itemsize):
            self.store(leaf.dtype, self.address(leaf), value, self.width if stride else 0)
        else:
            self._scattered("scatter", leaf.dtype, self.address(leaf), self._steps(stride), value)

    # Values at the present index.

    def vector(self, node: Node) -> str:
        """Returns a node's value in all lanes, and splats it if it is uniform."""
        text, varies = self.value(node)
        return text if varies or not self.width else self.splat(node.dtype, text, self.width)

    def value(self, node: Node) -> LaneValue:
        if node not in self.values:
            self.values[node] = self._compute(node)
        return self.values[node]

    def _compute(self, node: Node) -> LaneValue:
        if isinstance(node, Constant):
            return LaneValue(literal(node.value, node.dtype), False)
        if isinstance(node, Affine):
            return self.read(node, self.address(node)) if node.buffer else self._ramp(node)
        if node.name == "fetch":
            return self._fetch(*node.operands)  # type: ignore[arg-type]
        varies = any([self.value(x).varies for x in node.operands])  # noqa: C419
        operands = [self.vector(x) if varies else self.values[x].text for x in node.operands]
        dtypes = [x.dtype for x in node.operands]
        return LaneValue(
            elementwise(self, node.name, node.params, dtypes, node.dtype, self.width * varies, *operands), varies
        )

    def _ramp(self, leaf: Affine) -> LaneValue:
        first = self._narrowed(self.integer("add", self._index_offset(leaf), self.size(leaf.offset)), leaf.dtype)
        if (stride := self.lane_stride(leaf)) == 0:
            return LaneValue(first, False)
        kind, first = type_of(leaf.dtype, self.width), self.splat(leaf.dtype, first, self.width)
        return LaneValue(self.emit(f"add {kind} {first}, {self._steps(stride, leaf.dtype)}"), True)

    def _fetch(self, leaf: Affine, offset: Node) -> LaneValue:
        offsets, varies = self.value(offset)
        if not varies:
            return self.read(leaf, self.offset(self.address(leaf), offsets))
        if (stride := self.lane_stride(leaf)) != 0:
            offsets = self.emit(f"add {type_of(I64, self.width)} {offsets}, {self._steps(stride)}")
        return LaneValue(self._scattered("gather", leaf.dtype, self.address(leaf), offsets), True)
