"""Describes the inputs that one native program accepts: a pytree whose tables have symbolic numbers of rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxsleep._runtime.codegen.call import Job, WorldGroups, run
from jaxsleep._runtime.codegen.programs import WORLDS, outline
from jaxsleep._runtime.kernel import is_float

Dimensions = tuple[int | str, ...]


class Template(NamedTuple):
    """Holds the symbolic shapes, the cache identity and the grouping of worlds for a native program."""

    identity: Any  # cache key; its `repr` covers all that the function depends on, other than shapes and dtypes
    shapes: Sequence[Dimensions]  # symbolic shape of each leaf, without the world axis; see `Job`
    groups: WorldGroups  # its `flags` is the index of a leaf
    title: str = ""
    shared: Sequence[tuple[Any, Dimensions]] = ()  # arrays that all worlds share, with their shapes
    restore: Callable[[Any, Sequence[Array]], Any] = lambda tree, shared: tree  # puts those into the tree

    def run(
        self,
        function: Callable[..., Sequence[Array]],
        identity: Any,
        arguments: Sequence[Array],
        shapes: Sequence[Dimensions],
        results: int | Sequence[Array],
    ) -> list[Array]:
        """Calls `function(arguments, shared)` as native code.

        `results` is the number of leading arguments that are overwritten in place, or else arrays with the results'
        types.
        """
        count, shared = len(arguments), [jnp.asarray(x) for x, _ in self.shared]
        job = Job(
            lambda *arrays: function(arrays[:count], arrays[count:]),
            (identity, self.identity),
            self.title,
            [*((WORLDS, *shape) for shape in shapes), *(shape for _, shape in self.shared)],
            self.groups,
            results,
        )
        return run(job, [*arguments, *shared])


def name_of(function: Any) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def paths_of(tree: Any) -> list[str]:
    """Returns the key path of each leaf, as a string."""
    return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tree)]


def digest_of(function: Callable[..., Any], modes: Sequence[str], *arguments: Any) -> str:
    """Hashes the jaxpr of a user's function, after differentiating it in these `modes`.

    The derivative is included because a custom JVP or VJP rule can change it without changing the function.
    """

    def derivative(inner: Callable[..., Any], mode: str, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        moved = {i: x for i, x in enumerate(leaves) if is_float(x)}

        def of_floats(moved: dict[int, Array]) -> list[Array]:
            results = inner(*jax.tree.unflatten(structure, (dict(enumerate(leaves)) | moved).values()))
            return list(filter(is_float, jax.tree.leaves(results)))

        if mode == "forward":
            return jax.jvp(of_floats, (moved,), (moved,))
        results, pull = jax.vjp(of_floats, moved)
        return results, pull(results)

    for mode in modes:
        function = functools.partial(derivative, function, mode)
    return outline(jax.make_jaxpr(function)(*arguments)).digest
