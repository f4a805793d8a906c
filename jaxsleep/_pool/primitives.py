"""Makes the primitives that `vmap` leaves whole, because their functions treat all leading axes as worlds.

Only this file and those that import it use `jax.extend` and `jax.interpreters`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxsleep._pool.calls import tracing_for_cpu


def make_primitive(name: str, run: Callable[..., Any], outputs: Callable[..., Any]) -> Primitive:
    """A primitive computed by `run(cpu, operation, *arguments)`."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.partial(jax.jit, static_argnums=(0, 1))  # also traces once, however often it is lowered
    def compiled(cpu: bool, *arguments: Any) -> Any:
        with tracing_for_cpu(cpu):
            return run(cpu, *arguments)

    def on(cpu: bool) -> Callable[..., Any]:
        return lambda *arguments, operation: compiled(cpu, operation, *arguments)

    primitive.def_impl(
        lambda *arguments, operation: on(jax.default_backend() == "cpu")(*arguments, operation=operation)
    )
    primitive.def_abstract_eval(
        lambda *avals, operation: [a.update(weak_type=False) for a in outputs(operation, avals)]
    )
    mlir.register_lowering(primitive, mlir.lower_fun(on(False), multiple_results=True))
    mlir.register_lowering(primitive, mlir.lower_fun(on(True), multiple_results=True), platform="cpu")
    return primitive


def worlds_first(arguments: Sequence[Array], axes: Sequence[int | None], worlds: int) -> list[Array]:
    pairs = zip(arguments, axes, strict=True)
    return [lax.broadcast(x, (worlds,)) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]


def mapped_size(arguments: Sequence[Array], axes: Sequence[int | None]) -> int:
    return next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)


def fold_into_worlds(primitive: Primitive, arguments: Any, axes: Any, operation: Any) -> tuple[Any, list[int]]:
    results = primitive.bind(*worlds_first(arguments, axes, mapped_size(arguments, axes)), operation=operation)
    return results, [0] * len(results)


def first_argument(operation: Any, avals: Sequence[Any]) -> Sequence[Any]:
    return avals[: operation[1].children()[0].num_leaves]
