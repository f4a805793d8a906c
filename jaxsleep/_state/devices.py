"""Distributes the worlds of a batch among devices."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxsleep._base.constants import KEPT_PROGRAMS
from jaxsleep._state.overflow import refuse_lost_contacts
from jaxsleep._state.state import State, batch_shape

T = TypeVar("T")

_AXIS = "jaxsleep_worlds"


def spans_hosts(tree: Any) -> bool:
    """Returns whether other processes hold some of a pytree's values."""
    arrays = (x for x in jax.tree.leaves(tree) if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer))
    return any(not (x.is_fully_addressable or x.is_fully_replicated) for x in arrays)


def gathered(tree: T) -> T:
    """Gathers all values of a pytree into this process. If it spans hosts, every process must make this call."""

    def whole(x: Any) -> Any:
        if not spans_hosts(x):
            return x
        if jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jax.random.wrap_key_data(whole(jax.random.key_data(x)), impl=jax.random.key_impl(x))
        return multihost_utils.process_allgather(x, tiled=True)

    return jax.tree.map(whole, tree)


def _count_worlds(arguments: dict[str, Any]) -> int:
    def name(path: Any) -> str:
        return path[0].key + jax.tree_util.keystr(path[1:])

    remedy = "Every argument needs a world axis: replicate() a state, and close over what all worlds share."
    sizes: dict[int, str] = {}
    for path, node in jax.tree.leaves_with_path(arguments, is_leaf=lambda x: isinstance(x, State)):
        shape = batch_shape(node) if isinstance(node, State) else np.shape(node)
        if not shape:
            raise ValueError(f"{name(path)} is a single {'world' if isinstance(node, State) else 'value'}. {remedy}")
        sizes.setdefault(shape[0], name(path))
    if len(sizes) != 1 or 0 in sizes:
        found = " and ".join(f"{where} has {size}" for size, where in sizes.items()) or "there is no argument"
        raise ValueError(f"the arguments must agree on one or more worlds, but {found}. {remedy}")
    return next(iter(sizes))


@functools.partial(jax.jit, static_argnums=1)
def _resized(tree: T, worlds: int) -> T:
    """Keeps the first `worlds` worlds, and repeats the last one if there are too few."""
    return jax.tree.map(lambda x: x[:worlds] if worlds <= len(x) else x[np.arange(worlds).clip(max=len(x) - 1)], tree)


def _same(tree: T) -> T:
    return tree


def _placed(tree: T, sharding: NamedSharding) -> T:
    if sharding.is_fully_addressable:
        return jax.device_put(tree, sharding)
    # Across hosts `device_put` refuses random keys, and sends every array to every process to compare them.
    return jax.jit(_same, out_shardings=sharding)(tree)


@functools.lru_cache(KEPT_PROGRAMS)
def _sharded(function: Callable[..., Any], mesh: Mesh) -> Callable[[Any], Any]:
    each = jax.vmap(lambda arguments: function(*arguments["args"], **arguments["kwargs"]))
    spec = PartitionSpec(_AXIS)
    return jax.jit(jax.shard_map(each, mesh=mesh, in_specs=(spec,), out_specs=spec, check_vma=False))


def distribute(function: Callable[..., T], mesh: Mesh | None = None) -> Callable[..., T]:
    """Works like `jax.jit(jax.vmap(function))`, with the worlds spread over all devices and hosts, or those of `mesh`.

    Every argument has the worlds on its first axis, in any number. Each device pools its own awake bodies, and none
    waits for another within the call. The results stay on their devices.
    """
    if not callable(function):
        raise TypeError(f"function must be a function of one world, such as jaxsleep.step, got {function!r}")
    if not (mesh is None or isinstance(mesh, Mesh)):
        raise TypeError(f'mesh must be None or a Mesh, such as jax.sharding.Mesh(devices, "worlds"), got {mesh!r}')
    static = function if isinstance(function, Hashable) else functools.partial(function)

    @functools.wraps(function, updated=())
    def distributed(*args: Any, **kwargs: Any) -> T:
        devices = np.array(jax.devices()) if mesh is None else mesh.devices.ravel()
        line, arguments = Mesh(devices, (_AXIS,), axis_types=(AxisType.Auto,)), {"args": args, "kwargs": kwargs}
        worlds = _count_worlds(arguments)
        if spare := -worlds % len(devices):
            arguments = _resized(arguments, worlds + spare)
        # Placed first, so that a fresh batch and the result of an earlier call share a compilation.
        results = _sharded(static, line)(_placed(arguments, NamedSharding(line, PartitionSpec(_AXIS))))
        return refuse_lost_contacts(_resized(results, worlds) if spare else results)

    return distributed
