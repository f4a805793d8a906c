"""Defines the base class of the state and its tables."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxsleep._base.config import Sleep, check_sleep
from jaxsleep._runtime.access import Index, take


def _like(name: str, old: Any, new: Any) -> Any:
    """Converts `new` to the type and shape of `old`, so that a write never causes a new compilation."""
    if new is old or name == "user":
        return new
    if isinstance(old, Sleep) and isinstance(old.time, Array):
        check_sleep(new)
        return jax.tree.map(lambda a, b: _like(name, a, b), old, new)
    if not isinstance(old, Array) or new is None:
        return new  # also a tree of axes for vmap
    try:
        new = jnp.asarray(new, old.dtype)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be numbers, got {new!r}") from error
    if new.shape[max(new.ndim - old.ndim, 0) :] == old.shape:
        return new
    if new.ndim > old.ndim or any(a not in (1, b) for a, b in zip(new.shape[::-1], old.shape[::-1], strict=False)):
        raise ValueError(f"{name} must have shape {old.shape}, or broadcast to it, got shape {new.shape}")
    return jnp.broadcast_to(new, old.shape)


class Node(struct.PyTreeNode):
    """Gives a pytree dataclass a `replace` that keeps the type and shape of each field."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.replace = Node._converting_replace  # type: ignore[method-assign, assignment]

    def _converting_replace(self, **changes: Any) -> Self:
        known = {f.name for f in dataclasses.fields(self)}
        if unknown := sorted(changes.keys() - known):
            raise TypeError(f"{type(self).__name__} has no field {unknown[0]!r}")
        return dataclasses.replace(self, **{n: _like(n, getattr(self, n), x) for n, x in changes.items()})

    def tables(self) -> dict[str, Array]:
        """Returns the fields that this scene has, by name."""
        return {name: table for name, table in vars(self).items() if table is not None}

    def pick(self, *names: str) -> dict[str, Array]:
        """Returns the named fields."""
        return {name: getattr(self, name) for name in names}

    def rows(self, index: Index, *names: str) -> dict[str, Array]:
        """Gathers rows from those of the named tables that this scene has."""
        return {name: take(table, index) for name in names if (table := getattr(self, name)) is not None}
