"""Describes a column of the body table or the collider table, so that defaults, checks and edits follow from it."""

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np
from flax import struct

from jaxsleep._base.rules import Rule


class Wakes(enum.Enum):
    """Says what wakes when `set_body` changes a value."""

    NOTHING = enum.auto()
    ISLAND = enum.auto()  # the body's island
    SUPPORTED = enum.auto()  # that island, or what touches the body if it is static or kinematic
    NEIGHBOURS = enum.auto()  # that island, and what touched the body or touches it now; its manifolds are made anew


class Column(NamedTuple):
    """Describes one column: its default, its type, its check, and what a change of it wakes."""

    default: Any  # in a free slot, and in a new body that is given none; it must be safe to compute with
    dtype: Any  # `float` stands for the precision of the state
    keyword: Rule | bool  # whether `add_body`, `spawn` and `set_body` take it; for floats, the rule to check
    wakes: Wakes
    only_with_parts: bool
    since: int  # the first version of the file format that has it; older files get the default


def column(
    default: Any,
    dtype: Any = float,
    *,
    keyword: Rule | bool = False,
    wakes: Wakes = Wakes.ISLAND,
    only_with_parts: bool = False,
    since: int = 1,
) -> Any:
    """Declares a field of a table. See `Column`."""
    metadata = {"column": Column(default, dtype, keyword, wakes, only_with_parts, since)}
    return struct.field(metadata=metadata, default=None if only_with_parts else dataclasses.MISSING)


def derived() -> Any:
    """Declares a field of a table that has no default, because it follows from others or outlives its row."""
    return struct.field()


def columns_of(table: type) -> dict[str, Column]:
    """Returns the `Column` of each field that a table declares with `column`."""
    return {field.name: field.metadata["column"] for field in dataclasses.fields(table) if "column" in field.metadata}


def default_rows(columns: dict[str, Column], count: int, dtype: Any, parts: bool) -> dict[str, Any]:
    """Makes `count` rows of defaults, as NumPy arrays."""
    return {
        name: np.repeat(np.asarray(x.default, dtype if x.dtype is float else x.dtype)[None], count, 0)
        for name, x in columns.items()
        if parts or not x.only_with_parts
    }
