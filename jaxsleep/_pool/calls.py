"""Lets XLA compile each loop over chunks into one CPU function.

From jax 0.12 on it does so, unless two operations of the body could run at once and each has 256 kB of operands. Two
gathers from large tables are such a pair, however few rows they read, and the loop then hands every operation to a
thread pool. An access that is a call of its own does not count.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array
from jax.experimental.xla_metadata import set_xla_metadata

T = TypeVar("T")

COMPILES_LOOPS = jax.__version_info__ >= (0, 12)
_LARGE = 2**16  # bytes; one fusion may read several smaller tables

# Unlike a context variable, this is part of the key of JAX's caches.
tracing_for_cpu: Any = jax.make_user_context(False)


def called_if_large(access: Callable[..., Array]) -> Callable[..., Array]:
    """For a function whose first argument is a table. Keyword arguments are static."""

    @functools.partial(jax.jit, static_argnums=0)
    def call(options: Any, *arguments: Any) -> Array:
        return access(*arguments, **dict(options))

    @functools.wraps(access)
    def choose(table: Array, *arguments: Any, **options: Any) -> Array:
        if COMPILES_LOOPS and tracing_for_cpu.value and table.size * table.dtype.itemsize >= _LARGE:
            return set_xla_metadata(call(tuple(options.items()), table, *arguments), inlineable="false")
        return access(table, *arguments, **options)

    return choose


def as_one_function(loop: Callable[[], T]) -> T:
    """Runs a loop as one function, even if it has more operations than XLA would take on by itself."""
    if not (COMPILES_LOOPS and tracing_for_cpu.value):
        return loop()
    return jax.tree.map(lambda x: set_xla_metadata(x, inlineable="false", xla_cpu_small_call="true"), jax.jit(loop)())
