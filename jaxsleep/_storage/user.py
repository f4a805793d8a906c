"""Saves and restores `state.user`, which may be any pytree, without pickle."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def describe_user(value: Any, arrays: dict[str, np.ndarray], where: str = "state.user") -> Any:
    """Returns a JSON description of a pytree, and adds its arrays to `arrays`."""

    def children(items: Any) -> list[Any]:
        return [describe_user(item, arrays, f"{where}[{key!r}]") for key, item in items]

    if value is None or type(value) in (bool, int, float):
        return {"type": "value", "value": value}
    if isinstance(value, jax.Array | np.ndarray | np.generic | complex):
        data: Any = value
        is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        array, member = np.asarray(jax.random.key_data(data) if is_key else value), f"user/{len(arrays)}.npy"
        if array.dtype.kind == "m" or not (array.dtype == bool or jnp.issubdtype(array.dtype, jnp.number)):
            raise TypeError(f"{where} holds {array.dtype} values, but only arrays of numbers can be saved")
        if np.ma.isMaskedArray(value):
            raise TypeError(f"{where} is a masked array, and would lose its mask. Save its data and its mask apart.")
        # NumPy's format does not know bfloat16 and its kin.
        arrays[member] = array if array.dtype.isbuiltin < 2 else array.view(f"uint{8 * array.itemsize}")
        return {
            "type": "array",
            "member": member,
            "dtype": array.dtype.name,
            "key": str(jax.random.key_impl(data)) if is_key else None,
        }
    if type(value) is dict and all(type(key) in (str, int) for key in value):
        return {"type": "dict", "keys": list(value), "items": children(value.items())}
    if type(value) in (list, tuple):
        return {"type": type(value).__name__, "items": children(enumerate(value))}
    paths = jax.tree.leaves_with_path(value)
    if len(paths) == 1 and paths[0][1] is value:
        raise TypeError(f"{where} is a {type(value).__name__}, but only pytrees of numbers and arrays can be saved")
    leaves = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in paths}
    return {"type": "custom", "class": type(value).__name__, "keys": list(leaves), "items": children(leaves.items())}


def restore_user(node: Any, read: Callable[[str], np.ndarray], like: Any) -> Any:
    """Rebuilds a pytree from its description. `like` supplies the classes that a file cannot hold without pickle."""
    kind = node["type"]
    if kind == "value":
        return node["value"]
    if kind == "array":
        array: Any = read(node["member"]).view(jnp.dtype(node["dtype"]))
        fits = array.real.itemsize <= 8 and jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        array = jnp.asarray(array) if fits else array.copy()  # it stays with NumPy if JAX would round it
        return jax.random.wrap_key_data(array, impl=node["key"]) if node["key"] else array
    keys = node.get("keys", range(len(node["items"])))
    if kind == "custom":
        paths, structure = jax.tree.flatten_with_path(like)
        if like is None or [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths] != keys:
            raise NeedsExample(f"its state.user holds a {node['class']} with the leaves {keys}")
        return jax.tree.unflatten(structure, [restore_user(item, read, None) for item in node["items"]])

    def example(key: Any) -> Any:
        if isinstance(like, dict):
            return like.get(key)
        return like[key] if isinstance(like, list | tuple) and isinstance(key, int) and key < len(like) else None

    items = {key: restore_user(item, read, example(key)) for key, item in zip(keys, node["items"], strict=True)}
    return items if kind == "dict" else {"list": list, "tuple": tuple}[kind](items.values())


class NeedsExample(Exception):
    """Signals that the file holds a pytree class that only the user can supply."""
