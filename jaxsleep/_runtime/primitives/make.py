"""Makes the library's primitives, and chooses between native code and XLA's program when one is lowered."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxsleep._runtime.codegen.ir import Unsupported

_Run = Callable[..., Sequence[Array]]


def _backend() -> str:
    chosen = os.environ.get("JAXSLEEP_BACKEND") or "native"
    if chosen not in ("native", "xla"):
        raise ValueError(f"JAXSLEEP_BACKEND must be native or xla, got {chosen!r}. Unset it for the default.")
    return chosen


@functools.cache
def _warn_once(lack: str) -> None:
    remedy = "Set JAXSLEEP_BACKEND=xla to choose that without this warning."
    warnings.warn(
        f"jaxsleep has no native code for {lack}, so it runs XLA's far slower program. {remedy}", stacklevel=2
    )


def make_primitive(name: str, outputs: Callable[..., Any], with_xla: _Run, natively: _Run | None = None) -> Primitive:
    """A primitive with several results. All three functions take its operands, or their types, and its parameters.

    `natively` serves a CPU, unless it raises `Unsupported`. Within a native program the primitive needs a rule there.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: Any, *operands: Array) -> Any:
        return primitive.bind(*operands, **dict(params))

    def on_a_cpu(*operands: Array, **params: Any) -> Sequence[Array]:
        if natively is not None and _backend() == "native":
            try:
                return natively(*operands, **params)
            except Unsupported as lack:
                _warn_once(str(lack))
        return with_xla(*operands, **params)

    primitive.def_impl(lambda *operands, **params: compiled(tuple(params.items()), *operands))
    primitive.def_abstract_eval(lambda *avals, **params: [x.update(weak_type=False) for x in outputs(*avals, **params)])
    mlir.register_lowering(primitive, mlir.lower_fun(with_xla, multiple_results=True))
    mlir.register_lowering(primitive, mlir.lower_fun(on_a_cpu, multiple_results=True), platform="cpu")
    return primitive


def worlds_first(arguments: Sequence[Array], axes: Sequence[int | None], worlds: int) -> list[Array]:
    pairs = zip(arguments, axes, strict=True)
    return [lax.broadcast(x, (worlds,)) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]


def mapped_size(arguments: Sequence[Array], axes: Sequence[int | None]) -> int:
    return next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)


def fold_into_worlds(primitive: Primitive, arguments: Any, axes: Any, operation: Any) -> tuple[Any, list[int]]:
    """The batching rule of a primitive whose function treats all leading axes as worlds."""
    results = primitive.bind(*worlds_first(arguments, axes, mapped_size(arguments, axes)), operation=operation)
    return results, [0] * len(results)


def merged_axes(x: Array, axes: int) -> Array:
    """The array with its first so many axes as one. That may be none."""
    return lax.collapse(x, 0, axes) if axes else x[None]
