"""Creates the library's JAX primitives, and chooses between native code and XLA at lowering time."""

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

XLA_PROGRAMS: dict[Primitive, _Run] = {}  # what each primitive stands for on an accelerator, for tools that inspect it


def _backend() -> str:
    chosen = os.environ.get("JAXSLEEP_BACKEND") or "native"
    if chosen not in ("native", "xla"):
        raise ValueError(f"JAXSLEEP_BACKEND must be native or xla, got {chosen!r}. Unset it for the default.")
    return chosen


@functools.cache
def _warn_once(missing: str) -> None:
    remedy = "Set JAXSLEEP_BACKEND=xla to choose that without this warning."
    warnings.warn(
        f"jaxsleep has no native code for {missing}, so it runs XLA's far slower program. {remedy}", stacklevel=2
    )


def make_primitive(
    name: str, outputs: Callable[..., Any], lower_xla: _Run, lower_native: _Run | None = None
) -> Primitive:
    """Creates a primitive with multiple results, from its abstract evaluation `outputs` and its two lowerings.

    All three functions take the operands, or their avals, and the parameters. `lower_native` is used on a CPU, unless
    it raises `Unsupported`. To appear inside a native program, the primitive also needs a rule in `codegen`.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    XLA_PROGRAMS[primitive] = lower_xla

    @functools.partial(jax.jit, static_argnums=0)
    def compiled(params: Any, *operands: Array) -> Any:
        return primitive.bind(*operands, **dict(params))

    def lower_cpu(*operands: Array, **params: Any) -> Sequence[Array]:
        if lower_native is not None and _backend() == "native":
            try:
                return lower_native(*operands, **params)
            except Unsupported as missing:
                _warn_once(str(missing))
        return lower_xla(*operands, **params)

    primitive.def_impl(lambda *operands, **params: compiled(tuple(params.items()), *operands))
    primitive.def_abstract_eval(lambda *avals, **params: [x.update(weak_type=False) for x in outputs(*avals, **params)])
    mlir.register_lowering(primitive, mlir.lower_fun(lower_xla, multiple_results=True))
    mlir.register_lowering(primitive, mlir.lower_fun(lower_cpu, multiple_results=True), platform="cpu")
    return primitive


def worlds_first(arguments: Sequence[Array], axes: Sequence[int | None], worlds: int) -> list[Array]:
    """Moves each mapped axis to the front, and broadcasts the unmapped arguments to the size `worlds`."""
    pairs = zip(arguments, axes, strict=True)
    return [lax.broadcast(x, (worlds,)) if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]


def mapped_size(arguments: Sequence[Array], axes: Sequence[int | None]) -> int:
    """Returns the size of the axis that `vmap` maps over."""
    return next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)


def fold_into_worlds(primitive: Primitive, arguments: Any, axes: Any, operation: Any) -> tuple[Any, list[int]]:
    """Implements the batching rule of a primitive that treats all leading axes as worlds."""
    results = primitive.bind(*worlds_first(arguments, axes, mapped_size(arguments, axes)), operation=operation)
    return results, [0] * len(results)


def merged_axes(x: Array, axes: int) -> Array:
    """Collapses the first `axes` axes into one. If `axes` is 0, it adds a leading axis of size 1."""
    return lax.collapse(x, 0, axes) if axes else x[None]
