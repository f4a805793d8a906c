"""Turns the keywords of `add_body`, `spawn` and `set_body` into checked arrays with one row per body."""

import difflib
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsleep._base.rules import POSITIVE, Rule
from jaxsleep._runtime.math import UPPER
from jaxsleep._state.bodies import KEYWORD_COLUMNS
from jaxsleep._state.devices import spans_hosts
from jaxsleep._state.flags import Kind

Values = dict[str, Any]


RULES = {name: x.keyword for name, x in KEYWORD_COLUMNS.items() if isinstance(x.keyword, Rule)} | {"density": POSITIVE}
KEYWORDS = (*KEYWORD_COLUMNS, "density", "shape")


def is_traced(tree: Any) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


def is_known(tree: Any) -> bool:
    """Returns whether this process can read all values of a pytree now."""
    return not is_traced(tree) and not spans_hosts(tree)


def check_concrete(user: str, tree: Any, advice: str = "") -> None:
    """Raises if a pytree holds tracers. `user` names the caller in the message."""
    if is_traced(tree):
        raise TypeError(f"{user} needs concrete values, so call it outside jit, vmap and grad. {advice}".rstrip())


def namespace(*values: Any) -> Any:
    """Returns `jax.numpy` if any value is traced, and otherwise NumPy, which needs no compiling."""
    return jnp if is_traced(values) else np


def suggestion(word: str, known: Any) -> str:
    """Returns a sentence that suggests the closest known word, or "" if none is close."""
    close = difflib.get_close_matches(word, list(known), 1)
    return f" Did you mean {close[0]!r}?" if close else ""


class Reader(NamedTuple):
    """Converts and checks arguments for several bodies at once."""

    dtype: Any
    bodies: tuple[int, ...] | None  # the shape that values broadcast to, or None for any
    describe: Callable[[int], str]  # names the body of a row, for messages
    skipped: Any = False  # the rows that stand for no body, and so may hold anything

    def array(self, name: str, value: Any, kinds: str = "fiu", wants: str = "numbers") -> Any:
        try:
            array = namespace(value).asarray(value)
        except (TypeError, ValueError):
            array = None
        if array is None or not (
            array.dtype.kind in kinds or ("f" in kinds and jnp.issubdtype(array.dtype, jnp.floating))
        ):
            raise TypeError(f"{name} of {self.describe(0)} must be {wants}, got {value!r}")
        return array

    def floats(self, name: str, value: Any) -> Any:
        array = self.array(name, value)
        return array.astype(jax.dtypes.canonicalize_dtype(self.dtype) if is_traced(array) else self.dtype)

    def rows(self, name: str, array: Any, shape: tuple[int, ...] = ()) -> Any:
        """Broadcasts an array to one row of this shape for each body."""
        lead = array.shape[: array.ndim - len(shape)]
        bodies = lead if self.bodies is None else self.bodies
        fits = len(lead) <= len(bodies) and all(a in (1, b) for a, b in zip(lead[::-1], bodies[::-1], strict=False))
        if array.shape[len(lead) :] != shape or not fits:
            allowed = f"{shape} or {bodies + shape}" if self.bodies else f"{shape}"
            raise ValueError(f"{name} of {self.describe(0)} must have shape {allowed}, got shape {array.shape}")
        return namespace(array).broadcast_to(array, bodies + shape).reshape(int(np.prod(bodies)), *shape)

    def require(self, name: str, rows: Any, good: Any, wants: str) -> None:
        """Raises for the first row that is neither `good` nor skipped. Traced values are not checked."""
        if not is_traced(good) and not np.all(good := np.asarray(good) | self.skipped):
            row = int(np.argmin(good))
            raise ValueError(f"{name} of {self.describe(row)} must be {wants}, got {np.asarray(rows)[row].tolist()}")

    def numbers(self, name: str, value: Any, rule: Rule) -> Any:
        with np.errstate(over="ignore", invalid="ignore"):
            rows = self.rows(name, self.floats(name, value), rule.shape)
            if not is_traced(rows):
                good = np.isfinite(rows).all(tuple(range(1, rows.ndim)))
                self.require(name, rows, good & (rule.holds(rows) if rule.holds else True), rule.wants)
        return rows

    def flags(self, name: str, value: Any) -> Any:
        return self.rows(name, self.array(name, value, "b", "True or False"))

    def inertia(self, value: Any) -> Any:
        """Converts a diagonal or a symmetric 3 × 3 tensor to its six stored entries."""
        array = self.floats("inertia", value)
        xp = namespace(array)
        if array.shape[-2:] == (3, 3):
            if xp is np:
                rows = self.rows("inertia", array, (3, 3))
                skew = abs(rows - rows.swapaxes(1, 2)).max((1, 2), initial=0)
                self.require("inertia", rows, ~(skew > 1e-4 * abs(rows).max((1, 2), initial=0)), "symmetric")
            return xp.stack([(array[..., i, j] + array[..., j, i]) / 2 for i, j in UPPER], -1)
        if array.shape[-1:] != (3,):
            raise ValueError(f"inertia of {self.describe(0)} must have shape (3,) or (3, 3), got shape {array.shape}")
        return xp.concatenate([array, xp.zeros_like(array)], -1)

    def kind(self, value: Any) -> Any:
        wants = '"dynamic", "static" or "kinematic"'
        if is_traced(value) or np.asarray(value).dtype.kind in "iu":  # the numbers that `get_body` returns
            rows = self.rows("kind", self.array("kind", value, "iu", wants))
            self.require("kind", rows, (rows >= 0) & (rows < len(Kind.NAMES)), wants)
            return rows.astype("int8")
        rows = self.rows("kind", self.array("kind", value, "U", wants))
        self.require("kind", rows, np.isin(rows, Kind.NAMES), wants)
        return np.array([Kind.NAMES.index(name) for name in rows], "int8")

    def user_data(self, value: Any) -> Any:
        wants = "an integer from 0 to 2**128 - 1, or its four uint32 words"
        if isinstance(value, np.ndarray | jax.Array) and value.dtype == "uint32" and value.shape[-1:] == (4,):
            return self.rows("user_data", value, (4,))
        if is_traced(value):
            low = self.rows("user_data", self.array("user_data", value, "iu", wants))
            high = (low >> 32).astype("uint32") if low.dtype.itemsize > 4 else jnp.zeros(low.shape, "uint32")
            return jnp.stack([low.astype("uint32"), high, 0 * high, 0 * high], -1)
        rows = self.rows("user_data", np.array(value, object))
        if not all(isinstance(x, numbers.Integral) for x in rows):
            raise TypeError(f"user_data of {self.describe(0)} must be {wants}, got {value!r}")
        self.require("user_data", rows[:, None], [0 <= int(x) < 2**128 for x in rows], wants)
        return np.array([[int(x) >> 32 * i & 0xFFFFFFFF for i in range(4)] for x in rows], "uint32").reshape(-1, 4)

    def bits(self, name: str, value: Any) -> Any:
        rows = self.rows(name, self.array(name, value, "iu", "an integer of 32 bits"))
        if not is_traced(rows):
            self.require(name, rows, (rows >= -(2**31)) & (rows < 2**32), "an integer of 32 bits")
        return rows.astype("uint32")

    def keywords(self, keywords: Values, also: tuple[str, ...] = ()) -> Values:
        """Reads all keywords but the shape. `also` names the caller's own keywords, for suggestions."""
        values: Values = {}
        for name, value in keywords.items():
            if name not in KEYWORDS:
                raise TypeError(f"unknown keyword {name!r} for {self.describe(0)}.{suggestion(name, KEYWORDS + also)}")
            if value is None or name == "shape":
                continue
            if name in RULES:
                values[name] = self.numbers(name, self.inertia(value) if name == "inertia" else value, RULES[name])
            elif name in ("kind", "user_data"):
                values[name] = getattr(self, name)(value)
            else:
                values[name] = (self.flags if KEYWORD_COLUMNS[name].dtype is bool else self.bits)(name, value)
        if "mass" in values and "density" in values:
            raise ValueError(f"give {self.describe(0)} a mass or a density, not both")
        return values


def out_of_range(values: Values, count: int) -> Any:
    """Marks the rows with a finite value that a `Reader` would have refused, had it not been traced."""
    bad = jnp.zeros(count, bool)
    for name, rows in values.items():
        if name in RULES and (holds := RULES[name].holds):
            bad |= ~holds(rows) & jnp.isfinite(rows).all(tuple(range(1, rows.ndim)))
    if "kind" in values:
        bad |= (values["kind"] < 0) | (values["kind"] >= len(Kind.NAMES))
    return bad
