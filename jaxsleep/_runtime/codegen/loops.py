"""Writes a nest of loops over the indices of an array, as a function of its own. One axis runs in vectors."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._runtime.codegen.arithmetic import elementwise
from jaxsleep._runtime.codegen.arrays import Affine, Apply, Constant, Node, Pointer, magnitude
from jaxsleep._runtime.codegen.builder import BOOL, I64, LANES, Function, in_memory, literal, type_of
from jaxsleep._runtime.codegen.sizes import Dim, Shape, Size

_LONG = 48  # operations; a longer body is not repeated for the rows that do not fill a vector
_GATHER = 40  # what a vector from scattered places costs, in operations


@dataclasses.dataclass
class Axis:
    size: Dim
    strides: dict[Affine, Dim]
    inner: bool  # a sink carries a value along it


class Value(NamedTuple):
    text: str
    varies: bool  # from lane to lane; otherwise it is a scalar


class Sink:
    """What a loop does with its values."""

    targets: Sequence[Affine] = ()
    roots: Sequence[Node] = ()
    inner: Sequence[int] = ()  # the axes along which it carries something
    ordered = False  # the indices must come in row-major order
    repeatable = False  # an index may come twice

    def allows(self, axis: Axis) -> bool:
        """Whether this axis may run in vectors."""
        return True

    def start(self, nest: "Nest") -> list[tuple[str, str]]:
        """The types and values of what it carries, before the inner axes."""
        return []

    def visit(self, nest: "Nest", *carried: str) -> Sequence[str] | None:
        raise NotImplementedError

    def finish(self, nest: "Nest", *carried: str) -> None:
        """After the inner axes."""


def walk(roots: Iterable[Node]) -> list[Node]:
    """Every node once."""
    seen, waiting = dict[Node, None](), list(roots)
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen[node] = None
            waiting += node.operands if isinstance(node, Apply) else ()
    return list(seen)


def _axes(shape: Shape, sink: Sink, affine: list[Affine]) -> list[Axis]:
    """The loops, from the outermost. Axes that are adjacent in all arrays become one."""
    axes = [Axis(n, {x: x.strides[a] for x in affine}, a in sink.inner) for a, n in enumerate(shape) if n != 1]
    if not sink.ordered:
        axes.sort(key=lambda axis: (axis.inner, 0 if axis.inner else -magnitude(axis.strides[sink.targets[0]])))
    merged: list[Axis] = []
    for axis in axes:
        last = merged[-1] if merged else None
        if last and last.inner == axis.inner and all(last.strides[x] == s * axis.size for x, s in axis.strides.items()):
            merged[-1] = Axis(last.size * axis.size, axis.strides, axis.inner)
        else:
            merged.append(axis)
    return merged


class Nest(Function):
    """Its parameters are the pointers and sizes that it turns out to need. `arguments` has what to pass for them."""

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
        self.values: dict[Node, Value] = {}
        self._outer(0)

    def _cheapest_axis(self) -> Axis | None:
        fetches = [x for x in self.nodes if isinstance(x, Apply) and x.name == "fetch"]
        offsets = [[x for x in walk(fetch.operands[1:]) if isinstance(x, Affine)] for fetch in fetches]

        def cost(axis: Axis | None) -> float:
            if axis is None:
                return len(self.nodes)
            strided = [x for x, s in axis.strides.items() if x.buffer and s not in (0, x.dtype.itemsize)]
            strided += [x for x, own in zip(fetches, offsets, strict=True) if any(axis.strides[y] != 0 for y in own)]  # type: ignore[misc]
            lanes = min(magnitude(axis.size), self.lanes)
            return len(self.nodes) / lanes + sum(_GATHER * (2 if x.dtype.itemsize < 4 else 1) for x in strided) / LANES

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
        elif axis.size > self.lanes and axis.size % self.lanes and self.sink.repeatable and len(self.nodes) > _LONG:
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

    def _travel(self, leaf: Affine) -> str:
        total = "0"
        for axis, i in zip(self.axes, self.index, strict=False):
            total = self.integer("add", total, self.integer("mul", i, self.size(axis.strides[leaf])))
        return total

    def address(self, leaf: Affine) -> str:
        """Of the first lane."""
        assert leaf.pointer is not None
        if leaf.pointer not in self.bases:
            self.bases[leaf.pointer] = self._parameter("ptr", (leaf.pointer, leaf.offset)), leaf.offset
        base, offset = self.bases[leaf.pointer]
        return self.offset(self.offset(base, self._travel(leaf)), self.size(leaf.offset - offset))

    def lane_stride(self, leaf: Affine) -> Dim:
        return self.vector_axis.strides[leaf] if self.vector_axis and self.width else 0

    def _steps(self, stride: Dim, dtype: np.dtype = I64) -> str:
        """The stride times the number of each lane."""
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

    def read(self, leaf: Affine, pointer: str) -> Value:
        stride = self.lane_stride(leaf)
        if stride in (0, leaf.dtype.itemsize):
            return Value(self.load(leaf.dtype, pointer, self.width if stride else 0), bool(stride))
        return Value(self._scattered("gather", leaf.dtype, pointer, self._steps(stride)), True)

    def write(self, leaf: Affine, value: str) -> None:
        stride = self.lane_stride(leaf)
        if stride in (0, leaf.dtype.itemsize):
            self.store(leaf.dtype, self.address(leaf), value, self.width if stride else 0)
        else:
            self._scattered("scatter", leaf.dtype, self.address(leaf), self._steps(stride), value)

    # Values at the present index.

    def vector(self, node: Node) -> str:
        """In all lanes."""
        text, varies = self.value(node)
        return text if varies or not self.width else self.splat(node.dtype, text, self.width)

    def value(self, node: Node) -> Value:
        if node not in self.values:
            self.values[node] = self._compute(node)
        return self.values[node]

    def _compute(self, node: Node) -> Value:
        if isinstance(node, Constant):
            return Value(literal(node.value, node.dtype), False)
        if isinstance(node, Affine):
            return self.read(node, self.address(node)) if node.buffer else self._ramp(node)
        if node.name == "fetch":
            return self._fetch(*node.operands)  # type: ignore[arg-type]
        varies = any([self.value(x).varies for x in node.operands])  # noqa: C419
        operands = [self.vector(x) if varies else self.values[x].text for x in node.operands]
        dtypes = [x.dtype for x in node.operands]
        return Value(
            elementwise(self, node.name, node.params, dtypes, node.dtype, self.width * varies, *operands), varies
        )

    def _ramp(self, leaf: Affine) -> Value:
        first = self._narrowed(self.integer("add", self._travel(leaf), self.size(leaf.offset)), leaf.dtype)
        if (stride := self.lane_stride(leaf)) == 0:
            return Value(first, False)
        kind, first = type_of(leaf.dtype, self.width), self.splat(leaf.dtype, first, self.width)
        return Value(self.emit(f"add {kind} {first}, {self._steps(stride, leaf.dtype)}"), True)

    def _fetch(self, leaf: Affine, offset: Node) -> Value:
        offsets, varies = self.value(offset)
        if not varies:
            return self.read(leaf, self.offset(self.address(leaf), offsets))
        if (stride := self.lane_stride(leaf)) != 0:
            offsets = self.emit(f"add {type_of(I64, self.width)} {offsets}, {self._steps(stride)}")
        return Value(self._scattered("gather", leaf.dtype, self.address(leaf), offsets), True)
