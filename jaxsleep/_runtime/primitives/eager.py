"""Provides the `jax.jit` of the library's edits and readers, which compiles long eager calls on a CPU natively.

Such a function has many small operations, each of which XLA would compile into a loop of its own, in every process.
Under a transformation it stays ordinary JAX, so that XLA can fuse it and update the state in place.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from jaxsleep._runtime.codegen.call import Job, WorldGroups, run
from jaxsleep._runtime.codegen.ir import Unsupported
from jaxsleep._runtime.codegen.programs import outline
from jaxsleep._runtime.primitives.make import make_primitive

_SHORT = 150  # operations; XLA compiles a function this short faster than `codegen` does


def _lower_xla(*arrays: Array, jaxpr: ClosedJaxpr) -> Sequence[Array]:
    return jaxpr_as_fun(jaxpr)(*arrays)


def _lower_native(*arrays: Array, jaxpr: ClosedJaxpr) -> Sequence[Array]:
    with contextlib.suppress(Unsupported):
        if (own := outline(jaxpr)).operations > _SHORT and own.has_rules:
            job = Job(jaxpr_as_fun(jaxpr), own.digest, "", [x.shape for x in arrays], WorldGroups(1), jaxpr.out_avals)
            return run(job, arrays)
    return _lower_xla(*arrays, jaxpr=jaxpr)


_whole = make_primitive("whole", lambda *avals, jaxpr: jaxpr.out_avals, _lower_xla, _lower_native)


def _as_one_primitive(function: Callable[..., Any], *arguments: Any) -> Any:
    """Wraps a function's jaxpr in one primitive. A result that is one of the arguments bypasses it."""
    leaves, structure = jax.tree.flatten(arguments)
    found: list[Any] = []

    def changed(*given: Array) -> list[Array]:
        results, like = jax.tree.flatten(function(*jax.tree.unflatten(structure, given)))
        places = {id(x): i for i, x in enumerate(given)}
        found.extend([like, [places.get(id(x)) for x in results]])
        return [x for x in results if id(x) not in places]

    new = iter(_whole.bind(*leaves, jaxpr=jax.make_jaxpr(changed)(*leaves)))
    return found[0].unflatten(next(new) if place is None else leaves[place] for place in found[1])


def _is_concrete(x: Any) -> bool:
    return not isinstance(x, Array) or (not isinstance(x, jax.core.Tracer) and x.sharding.num_devices == 1)


def jit(function: Callable[..., Any], static: int = 0) -> Callable[..., Any]:
    """Compiles a function whose first `static` arguments are static."""

    @functools.wraps(function)
    def at_once(*arguments: Any) -> Any:
        return _as_one_primitive(functools.partial(function, *arguments[:static]), *arguments[static:])

    traced, eager = (jax.jit(f, static_argnums=range(static)) for f in (function, at_once))

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        return (eager if all(map(_is_concrete, jax.tree.leaves(arguments[static:]))) else traced)(*arguments)

    return call
