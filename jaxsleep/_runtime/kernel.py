"""Defines kernels: functions of one row that declare which tables they read and change."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

Groups = dict[str, dict[str, Any]]  # arrays by group and name; a kernel takes one argument per group
Names = tuple[tuple[str, str], ...]


class Kernel(NamedTuple):
    """Maps groups of scalars and `Vec`s to new values, as `{group: {name: value}}`. The `kernel` decorator makes it."""

    function: Callable[..., Groups]
    reads: Names = ()
    writes: Names = ()
    adds: Names = ()
    elementwise: bool = False
    whole: bool = False
    loops: bool = False
    options: tuple[Any, ...] = ()
    alias: tuple[str, str] = ("", "")

    def given(self, *options: Any) -> "Kernel":
        """Binds the kernel's leading arguments, which are static."""
        return self._replace(options=options)

    def renamed(self, own: str, outer: str) -> "Kernel":
        """Adapts the kernel to a caller that knows its group `own` by the name `outer`."""
        lists = (tuple((outer if key == own else key, name) for key, name in names) for names in self[1:4])
        return Kernel(self.function, *lists, *self[4:-1], (own, outer))  # type: ignore[call-arg, arg-type]

    def __call__(self, groups: Groups, reverse: bool = False) -> Groups:
        own, outer = self.alias
        arguments = {own if name == outer else name: SimpleNamespace(**group) for name, group in groups.items()}
        results = self.function(*self.options, *[reverse] * self.loops, **arguments)
        return {outer if name == own else name: group for name, group in results.items()}


def kernel(
    *,
    reads: dict[str, str],
    writes: dict[str, str] | None = None,
    adds: dict[str, str] | None = None,
    elementwise: bool = False,
    whole: bool = False,
    loops: bool = False,
) -> Callable[[Callable[..., Groups]], Kernel]:
    """Declares which tables of each group a kernel reads, overwrites and adds to.

    An `elementwise` kernel treats all entries of its tables alike, so each entry is a lane and nothing is transposed. A
    `whole` kernel is ordinary array code, for lanes that hold matrices. It gets each chunk as it was gathered, with
    zeros in unused lanes. If it `loops`, its last static argument is the `reverse` flag that `repeat` needs.
    """

    def names(groups: dict[str, str] | None) -> Names:
        return tuple((group, name) for group, text in (groups or {}).items() for name in text.split())

    return lambda function: Kernel(function, names(reads), names(writes), names(adds), elementwise, whole, loops)


def is_float(x: Any) -> bool:
    """Returns whether an array, or the first leaf of a pytree, has a floating-point dtype."""
    return jnp.issubdtype(jax.tree.leaves(x)[0].dtype, jnp.floating)


def floats(groups: Groups) -> Groups:
    """Keeps the floating-point arrays, and drops the groups that have none."""
    kept = {key: {name: x for name, x in group.items() if is_float(x)} for key, group in groups.items()}
    return {key: group for key, group in kept.items() if group}


def merged(groups: Groups, changes: Groups) -> Groups:
    """Returns `groups` with the arrays in `changes` replaced or added."""
    return groups | {key: groups.get(key, {}) | group for key, group in changes.items()}
