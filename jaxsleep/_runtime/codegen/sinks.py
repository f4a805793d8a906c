"""Defines the sinks of a loop nest, which store, reduce, scan, scatter or compact its values."""

from collections.abc import Sequence

import numpy as np

from jaxsleep._runtime.codegen.arithmetic import elementwise, identity_of
from jaxsleep._runtime.codegen.arrays import Affine, Apply, Node, magnitude
from jaxsleep._runtime.codegen.builder import BOOL, I32, LANES, literal, type_of
from jaxsleep._runtime.codegen.loops import LoopAxis, LoopNest, Sink, walk
from jaxsleep._runtime.codegen.sizes import Dim, Size


def _combined(nest: LoopNest, name: str, dtype: np.dtype, width: int, *operands: str) -> str:
    return elementwise(nest, name, {}, [dtype] * len(operands), dtype, width, *operands)


class Store(Sink):
    """Stores each root in its target. The nodes of `order` are computed in that order, and roots are stored at once."""

    def __init__(self, targets: Sequence[Affine], roots: Sequence[Node], order: Sequence[Node] = ()) -> None:
        self.targets, self.roots, self.order, self.repeatable = targets, roots, order, bool(order)

    def visit(self, nest: LoopNest, *carried: str) -> None:
        waiting: dict[Node, list[Affine]] = {}
        for root, target in zip(self.roots, self.targets, strict=True):
            waiting.setdefault(root, []).append(target)
        for node in (*self.order, *waiting):
            nest.value(node)
            for target in waiting.pop(node, ()):
                nest.write(target, nest.vector(node))


class Reduce(Sink):
    """Reduces along `axes`, where the target has stride 0. On a vectorised one, each lane has its own accumulator."""

    def __init__(self, name: str, target: Affine, root: Node, axes: Sequence[int]) -> None:
        self.name, self.targets, self.roots, self.inner, self.dtype = name, [target], [root], axes, target.dtype

    def _lanes(self, nest: LoopNest) -> int:
        """Returns the width of the vector accumulator, or 0 if no reduced axis is vectorised.

        The entries that do not fill a vector go to a separate scalar accumulator.
        """
        axis = nest.vector_axis
        return (LANES if isinstance(axis.size, Size) else min(axis.size, LANES)) if axis and axis.inner else 0

    def start(self, nest: LoopNest) -> list[tuple[str, str]]:
        widths = (0, self._lanes(nest)) if self._lanes(nest) else (nest.width,)
        return [(type_of(self.dtype, w), literal(identity_of(self.name, self.dtype), self.dtype, w)) for w in widths]

    def visit(self, nest: LoopNest, *carried: str) -> list[str]:
        sums, which, root = list(carried), -1 if nest.width else 0, self.roots[0]
        if self.name == "add" and self.dtype.kind == "f" and isinstance(root, Apply) and root.name == "mul":
            sums[which] = _combined(
                nest, "multiply_add", self.dtype, nest.width, *map(nest.vector, root.operands), sums[which]
            )
        else:
            sums[which] = _combined(nest, self.name, self.dtype, nest.width, sums[which], nest.vector(root))
        return sums

    def finish(self, nest: LoopNest, *carried: str) -> None:
        total = carried[0]
        lanes, width = carried[-1], self._lanes(nest)
        while width:
            kind, half = type_of(self.dtype, width), width // 2
            if width % 2:
                last = nest.emit(f"extractelement {kind} {lanes}, i32 {width - 1}")
                total = _combined(nest, self.name, self.dtype, 0, total, last)
            if half:
                halves = [nest.shuffle(kind, lanes, "poison", range(i, i + half)) for i in (0, half)]
                lanes = _combined(nest, self.name, self.dtype, half, *halves)
            width = half
        nest.write(self.targets[0], total)


class Accumulate(Reduce):
    """Computes an inclusive scan along one axis, by storing every partial result of a reduction."""

    def allows(self, axis: LoopAxis) -> bool:
        return not axis.inner

    def visit(self, nest: LoopNest, *carried: str) -> list[str]:
        sums = super().visit(nest, *carried)
        nest.write(self.targets[0], sums[0])
        return sums

    def finish(self, nest: LoopNest, *carried: str) -> None:
        pass


class Scatter(Sink):
    """Combines a value with the entry at a byte offset from the target, where `valid` holds. "set" overwrites it.

    If `previous` is given, it receives what the entry held before.
    """

    ordered = True

    def __init__(
        self, name: str, target: Affine, offset: Node, valid: Node, value: Node, previous: Affine | None = None
    ) -> None:
        self.name, self.targets, self.roots = name, [target, *filter(None, [previous])], [offset, valid, value]
        self.indices = [x for x in walk([offset, valid]) if isinstance(x, Affine)]

    def allows(self, axis: LoopAxis) -> bool:
        target = self.targets[0]
        return axis.strides[target] == target.dtype.itemsize and all(axis.strides[x] == 0 for x in self.indices)

    def visit(self, nest: LoopNest, *carried: str) -> None:
        (target, *previous), (offset, valid, value) = self.targets, self.roots
        # A dropped update is redirected to a dummy location on the stack, which needs no branch.
        place, nowhere = nest.offset(nest.address(target), nest.value(offset).text), nest.local(8 * LANES)
        place = nest.emit(f"select i1 {nest.value(valid).text}, ptr {place}, ptr {nowhere}")
        new = nest.vector(value)
        if self.name != "set":
            old = nest.load(target.dtype, place, nest.width)
            new = _combined(nest, self.name, target.dtype, nest.width, old, new)
            for leaf in previous:
                nest.write(leaf, nest.emit(f"select i1 {nest.value(valid).text}, i32 {old}, i32 0"))
        nest.store(target.dtype, place, new, nest.width)


class Compact(Sink):
    """Appends the kept 32-bit values to a list of capacity `size` by stream compaction, and stores the new length.

    It overwrites up to a vector of entries beyond the end, so a list needs that much spare room.
    """

    ordered, inner = True, (0,)

    def __init__(self, entries: Affine, size: Dim, length: Affine, start: Node, value: Node, keep: Node) -> None:
        self.targets, self.roots, self.size = [entries, length], [start, value, keep], size

    def allows(self, axis: LoopAxis) -> bool:
        return magnitude(axis.size) >= LANES

    def start(self, nest: LoopNest) -> list[tuple[str, str]]:
        return [("i32", nest.value(self.roots[0]).text)]

    def visit(self, nest: LoopNest, *carried: str) -> list[str]:
        (length,), keep, width = carried, nest.vector(self.roots[2]), nest.width
        value, kind = nest.vector(self.roots[1]), type_of(I32, width)
        bits = nest.emit(f"bitcast {type_of(BOOL, width)} {keep} to i{width}") if width else keep
        bits = nest.emit(f"zext i{width or 1} {bits} to i32")

        def write() -> None:
            packed = value
            if width:
                arguments = (kind, value), (type_of(BOOL, width), keep), (kind, "zeroinitializer")
                packed = nest.call(f"@llvm.experimental.vector.compress.v{width}i32", kind, *arguments)
            end = nest.integer("smin", nest.emit(f"zext i32 {length} to i64"), nest.size(self.size - LANES))
            nest.store(I32, nest.offset(nest.address(self.targets[0]), nest.integer("mul", end, "4")), packed, width)

        nest.when(nest.emit(f"icmp ne i32 {bits}, 0"), write)
        return [nest.emit(f"add i32 {length}, {nest.call('@llvm.ctpop.i32', 'i32', ('i32', bits))}")]

    def finish(self, nest: LoopNest, *carried: str) -> None:
        nest.write(self.targets[1], carried[0])
