"""Keeps small arrays in SIMD registers. Each entry refers to a lane of an SSA value, so permuting emits no code."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._runtime.codegen.arithmetic import elementwise
from jaxsleep._runtime.codegen.arrays import dense_strides, lane_axis
from jaxsleep._runtime.codegen.builder import LANES, Function, literal, type_of
from jaxsleep._runtime.codegen.sizes import Shape, is_static

_MOST = 6 * LANES  # entries
_CONSTANT, _SCALAR, _VECTOR = range(3)


def is_small(shape: Shape) -> bool:
    """Returns whether an array of this shape is kept in registers."""
    return is_static(shape) and math.prod(shape) <= _MOST


class RegisterArray(NamedTuple):
    """Represents an array in registers by the source and the lane of each entry."""

    refs: np.ndarray  # each is `source * LANES + lane`
    dtype: np.dtype


def affine_offsets(shape: Shape, offset: int, strides: Sequence[int]) -> np.ndarray:
    """Evaluates `offset + Σ stride × index` at every index of the shape."""
    result = np.array(offset)
    for size, stride in zip(shape, strides, strict=True):
        result = np.add.outer(result, np.arange(size) * stride)
    return result


class Registers:
    """Holds the SSA values of one stretch of straight-line code."""

    def __init__(self, f: Function) -> None:
        self.f = f
        self.sources: list[tuple[int, Any]] = []
        self.constants: dict[Any, int] = {}
        self.vectors: dict[bytes, str] = {}

    def _source(self, kind: int, value: Any) -> int:
        self.sources.append((kind, value))
        return (len(self.sources) - 1) * LANES

    def constant(self, array: np.ndarray) -> RegisterArray:
        def ref(x: Any) -> int:
            if (key := (array.dtype, x.tobytes())) not in self.constants:
                self.constants[key] = self._source(_CONSTANT, x)
            return self.constants[key]

        return RegisterArray(np.array([ref(x) for x in array.ravel()], int).reshape(array.shape), array.dtype)

    def of_scalar(self, value: str, dtype: np.dtype, shape: Shape = ()) -> RegisterArray:
        return RegisterArray(np.full(shape, self._source(_SCALAR, value)), dtype)

    def known(self, x: RegisterArray) -> np.ndarray | None:
        """Returns the value of an array if all its entries are constants, and otherwise `None`."""
        entries = []
        for ref in x.refs.flat:
            kind, value = self.sources[ref // LANES]
            if kind != _CONSTANT:
                return None
            entries.append(value)
        return np.array(entries, x.dtype).reshape(x.refs.shape)

    def scalar(self, x: RegisterArray) -> str:
        """Returns the first entry as a scalar SSA value."""
        source, lane = divmod(int(x.refs.flat[0]), LANES)
        kind, value = self.sources[source]
        if kind == _VECTOR:
            return self.f.pure(f"extractelement {type_of(x.dtype, LANES)} {value}, i32 {lane}")
        return literal(value, x.dtype) if kind == _CONSTANT else value

    def _vector(self, refs: np.ndarray, dtype: np.dtype) -> str:
        """Packs up to `LANES` entries into one vector. Any further lanes are unspecified."""
        if (key := refs.tobytes()) not in self.vectors:
            self.vectors[key] = self._assemble(refs.tolist(), dtype)
        return self.vectors[key]

    def _assemble(self, refs: list[int], dtype: np.dtype) -> str:
        f, kind, spare = self.f, type_of(dtype, LANES), LANES - len(refs)
        sources = {ref // LANES: self.sources[ref // LANES] for ref in refs}
        if len(sources) == 1:
            ((what, value),) = sources.values()
            if what != _VECTOR:
                return literal(value, dtype, LANES) if what == _CONSTANT else f.splat(dtype, value, LANES)
            if all(ref % LANES == i for i, ref in enumerate(refs)):
                return value
        entries = (self.sources[ref // LANES] for ref in refs)
        numbers = [literal(value if what == _CONSTANT else 0, dtype) for what, value in entries] + [
            literal(0, dtype)
        ] * spare
        result = f"<{', '.join(f'{type_of(dtype)} {x}' for x in numbers)}>"
        for source, (what, value) in sources.items():
            if what != _CONSTANT:
                order = [ref % LANES if ref // LANES == source else LANES + i for i, ref in enumerate(refs)]
                value = f.splat(dtype, value, LANES) if what == _SCALAR else value
                result = f.shuffle(kind, value, result, order + list(range(2 * LANES - spare, 2 * LANES)))
        return result

    def _order(self, operands: list[np.ndarray]) -> np.ndarray:
        """Orders the entries so that the first operand made of distinct vector lanes needs no shuffles."""
        for refs in operands:
            if self.sources[refs.flat[0] // LANES][0] == _VECTOR and len(set(refs.ravel().tolist())) == refs.size:
                return np.argsort(refs, axis=None)
        shape = operands[0].shape
        return np.argsort(affine_offsets(shape, 0, dense_strides(shape, 1, lane_axis(shape))), axis=None)

    def compute(
        self, name: str, params: Any, operands: Sequence[RegisterArray], dtype: np.dtype, shape: Shape
    ) -> RegisterArray:
        """Applies an elementwise primitive."""
        dtypes, size = [x.dtype for x in operands], math.prod(shape)
        if not size:
            return RegisterArray(np.zeros(shape, int), dtype)
        if all(x.refs.size == 1 or len(set(x.refs.ravel().tolist())) == 1 for x in operands):
            return self.of_scalar(
                elementwise(self.f, name, params, dtypes, dtype, 0, *map(self.scalar, operands)), dtype, shape
            )
        refs = [x.refs if x.refs.shape == shape else np.broadcast_to(x.refs, shape) for x in operands]
        order, result = np.arange(size) if len(shape) == 1 else self._order(refs), np.empty(size, int)
        for start in range(0, size, LANES):
            own = order[start : start + LANES]
            vectors = [self._vector(x.ravel()[own], kind) for x, kind in zip(refs, dtypes, strict=True)]
            value = elementwise(self.f, name, params, dtypes, dtype, LANES, *vectors)
            result[own] = self._source(_VECTOR, value) + np.arange(len(own))
        return RegisterArray(result.reshape(shape), dtype)

    def reduce(self, name: str, x: RegisterArray, axes: Sequence[int], shape: Shape) -> RegisterArray:
        """Reduces along `axes` by a pairwise tree."""
        refs = np.moveaxis(x.refs, axes, range(len(axes))).reshape(-1, *shape)
        while half := len(refs) // 2:
            halves = [RegisterArray(refs[i : i + half], x.dtype) for i in (0, half)]
            refs = np.concatenate([self.compute(name, {}, halves, x.dtype, (half, *shape)).refs, refs[2 * half :]])
        return RegisterArray(refs[0, ...], x.dtype)

    def load(self, address: Callable[[int], str], offsets: np.ndarray, dtype: np.dtype) -> RegisterArray:
        """Loads the entries at these byte offsets. It reads nothing before the first or after the last."""
        wanted, refs, size = sorted(set(offsets.ravel().tolist())), dict[int, int](), dtype.itemsize
        while wanted:
            window = [x for x in wanted[:LANES] if x < wanted[0] + LANES * size]
            width, pointer = (window[-1] - window[0]) // size + 1, address(window[0])
            if width == 1:
                first = self._source(_SCALAR, self.f.load(dtype, pointer))
            else:
                value = self.f.load(dtype, pointer, width)
                if width < LANES:
                    value = self.f.shuffle(
                        type_of(dtype, width), value, "zeroinitializer", [min(i, width) for i in range(LANES)]
                    )
                first = self._source(_VECTOR, value)
            refs |= {x: first + (x - window[0]) // size for x in window}
            wanted = wanted[len(window) :]
        return RegisterArray(
            np.array([refs[x] for x in offsets.ravel().tolist()], np.int64).reshape(offsets.shape), dtype
        )

    def store(self, address: Callable[[int], str], offsets: np.ndarray, x: RegisterArray) -> None:
        """Stores the entries at these byte offsets, with a vector store for each contiguous run."""
        order = np.argsort(offsets, axis=None)
        sorted_offsets, refs, start = offsets.ravel()[order].tolist(), x.refs.ravel()[order], 0
        while start < len(refs):
            run = sorted_offsets[start : start + LANES]
            width = next((i for i, at in enumerate(run) if at != run[0] + i * x.dtype.itemsize), len(run))
            if width == 1:
                self.f.store(x.dtype, address(run[0]), self.scalar(RegisterArray(refs[start:], x.dtype)))
            else:
                value = self._vector(refs[start : start + width], x.dtype)
                if width < LANES:
                    value = self.f.shuffle(type_of(x.dtype, LANES), value, "poison", range(width))
                self.f.store(x.dtype, address(run[0]), value, width)
            start += width
