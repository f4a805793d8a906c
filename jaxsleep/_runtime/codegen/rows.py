"""Generates the routines that gather and scatter 16 rows at a time, between a table and one vector per column.

Each row is read or written four entries at a time, and the 4 × 4 tiles are transposed in registers. That is several
times faster than hardware gather and scatter instructions, and does not require them.
"""

import functools
from collections.abc import Callable

import numpy as np

from jaxsleep._runtime.codegen.arithmetic import elementwise
from jaxsleep._runtime.codegen.builder import I32, I64, LANES, Definition, Function, in_memory, literal, type_of

_TILE = 4
# The parameters are the table, its row stride and its last row; the row numbers and how many vectors they fill; and
# the block and its column stride.
_PARAMETERS = "ptr %table", "i64 %stride", "i64 %last", "ptr %index", "i64 %vectors", "ptr %block", "i64 %column"


def _transposed(f: Function, kind: str, vectors: list[str]) -> list[str]:
    """Transposes the 4 × 4 tile that four vectors form in each group of four lanes."""

    def interleave(two: list[str], order: tuple[int, ...]) -> str:
        return f.shuffle(kind, two[0], two[1], [group + i for group in range(0, LANES, _TILE) for i in order])

    low, high = (0, LANES, 1, LANES + 1), (2, LANES + 2, 3, LANES + 3)
    pairs = [interleave(vectors[i : i + 2], order) for order in (low, high) for i in (0, 2)]
    low, high = (0, 1, LANES, LANES + 1), (2, 3, LANES + 2, LANES + 3)
    return [interleave(pairs[i : i + 2], order) for i in (0, 2) for order in (low, high)]


def _each_tile(f: Function, length: int, body: Callable[[str, int], None]) -> None:
    """Calls `body(first_column, column_count)` for each tile of a row."""
    whole = length - length % _TILE
    f.loop("0", str(whole), _TILE, lambda first: body(first, _TILE))
    if whole < length:
        body(str(whole), length - whole)


def _each_vector(dtype: np.dtype, body: Callable[[Function, str, str], None]) -> Definition:
    f = Function(_PARAMETERS)

    def one(i: str) -> None:
        rows = f.load(I32, f.offset("%index", f.integer("mul", i, str(4 * LANES))), LANES)
        body(f, rows, f.offset("%block", f.integer("mul", i, str(dtype.itemsize * LANES))))

    f.loop("0", "%vectors", 1, one)
    return f.finish()


def _last(f: Function) -> str:
    return f.splat(I32, f.emit("trunc i64 %last to i32"), LANES)


def _offsets(f: Function, rows: str) -> str:
    wide = f.emit(f"zext {type_of(I32, LANES)} {rows} to {type_of(I64, LANES)}")
    stride = f.splat(I64, f.integer("and", "%stride", str(2**32 - 1)), LANES)
    return f.emit(f"mul {type_of(I64, LANES)} {wide}, {stride}")


def _by_lane(f: Function, offsets: str) -> Callable[[str, int], str]:
    """Returns a function that adds a lane's offset to a pointer. Reloading an offset beats extracting it."""
    f.store(I64, place := f.local(8 * LANES), offsets, LANES)
    return lambda base, lane: f.offset(base, f.emit(f"load volatile i64, ptr {f.offset(place, 8 * lane)}"))


@functools.cache
def gather_rows(itemsize: int, length: int) -> Definition:
    """Generates the gather for rows of `length` entries. Row numbers are clamped."""
    dtype = np.dtype(f"f{itemsize}" if itemsize >= 4 else f"u{itemsize}")
    kind, tile = type_of(dtype, LANES), type_of(dtype, _TILE)

    def body(f: Function, rows: str, block: str) -> None:
        rows = elementwise(f, "clamp", {}, [I32] * 3, I32, LANES, literal(0, I32, LANES), rows, _last(f))
        place = _by_lane(f, _offsets(f, rows))

        def joined(pieces: list[str]) -> str:
            halves = [f.shuffle(tile, pieces[i], pieces[i + 1], range(2 * _TILE)) for i in (0, 2)]
            return f.shuffle(type_of(dtype, 2 * _TILE), halves[0], halves[1], range(LANES))

        def read(first: str, count: int) -> None:
            # The last tile of a longer row overlaps the one before, so that it is full.
            first, count = (str(length - _TILE), _TILE) if count < _TILE < length else (first, count)
            start = f.offset("%table", f.integer("mul", first, str(itemsize)))
            if count == 1:
                columns = ["poison"]
                for lane in range(LANES):
                    entry = f"{type_of(dtype)} {f.load(dtype, place(start, lane))}"
                    columns[0] = f.emit(f"insertelement {kind} {columns[0]}, {entry}, i32 {lane}")
            else:
                pieces = [f.load(dtype, place(start, lane), count) for lane in range(LANES)]
                if count < _TILE:
                    pieces = [f.shuffle(type_of(dtype, count), x, "zeroinitializer", range(_TILE)) for x in pieces]
                columns = _transposed(f, kind, [joined(pieces[i::_TILE]) for i in range(_TILE)])[:count]
            for j, column in enumerate(columns):
                f.store(
                    dtype, f.offset(block, f.integer("mul", f.integer("add", first, str(j)), "%column")), column, LANES
                )

        _each_tile(f, length, read)

    return _each_vector(dtype, body)


@functools.cache
def scatter_rows(name: str, dtype: np.dtype, length: int) -> Definition:
    """Generates the scatter that overwrites rows for "set", or else combines them by the primitive `name`.

    Lanes are written in order. A row that is out of range is dropped, by redirecting it to the stack.
    """
    dtype = in_memory(dtype)
    kind, offsets_type = type_of(dtype, LANES), type_of(I64, LANES)

    def body(f: Function, rows: str, block: str) -> None:
        size = length * dtype.itemsize
        nowhere, table = (f.emit(f"ptrtoint ptr {x} to i64") for x in (f.local(LANES * size), "%table"))
        spares = f"<{', '.join(f'i64 {lane * size}' for lane in range(LANES))}>"
        dropped = f.emit(f"add {offsets_type} {f.splat(I64, nowhere, LANES)}, {spares}")
        kept = f.emit(f"add {offsets_type} {f.splat(I64, table, LANES)}, {_offsets(f, rows)}")
        valid = f.emit(f"icmp ule {type_of(I32, LANES)} {rows}, {_last(f)}")
        f.store(
            I64,
            places := f.local(8 * LANES),
            f.emit(f"select <{LANES} x i1> {valid}, {offsets_type} {kept}, {offsets_type} {dropped}"),
            LANES,
        )

        def write(first: str, count: int) -> None:
            starts = (
                f.integer("mul", f.integer("add", first, str(min(j, count - 1))), "%column") for j in range(_TILE)
            )
            tiles = _transposed(f, kind, [f.load(dtype, f.offset(block, start), LANES) for start in starts])
            for lane in range(LANES):
                row = f.emit(f"load volatile ptr, ptr {f.offset(places, 8 * lane)}")
                place, group = f.offset(row, f.integer("mul", first, str(dtype.itemsize))), lane - lane % _TILE
                new = f.shuffle(kind, tiles[lane % _TILE], "poison", range(group, group + count))
                if name != "set":
                    new = elementwise(f, name, {}, [dtype] * 2, dtype, count, f.load(dtype, place, count), new)
                f.store(dtype, place, new, count)

        _each_tile(f, length, write)

    return _each_vector(dtype, body)
