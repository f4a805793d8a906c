"""Tells the native back end what in a state is a feature, which it compiles in, and what is only a size or data."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array

from jaxsleep._base.config import Hooks
from jaxsleep._collision.dynamic_bvh import FAN
from jaxsleep._collision.materials import hook_digests
from jaxsleep._geometry.assets import Assets, TracedAssets
from jaxsleep._runtime.codegen.call import WorldGroups
from jaxsleep._runtime.lists import WORD, ceil_divide
from jaxsleep._runtime.primitives.template import Dimensions, Template, paths_of
from jaxsleep._state.actuation import ACTUATION_TABLES
from jaxsleep._state.joints import AXES
from jaxsleep._state.state import State, has_articulations, has_parts, has_soft

_AWAKE = 512  # awake bodies in a group of worlds; the solver's tables for that many stay in the L2 cache
_LEAST, _MOST = 128, 8192  # bodies in a group, awake or not
_TAPED = 192, 1024  # `_AWAKE` and `_MOST` for a derivative, whose tapes must fit too
_SOLITARY = 2  # articulations in a call; idle lanes would push the tables of so few out of the L1 cache
_GROUPS = 6  # the fewest groups in a batch that is large enough, so that threads share even a quiet one


def _row_names(state: State) -> dict[int, str]:
    """Maps the `id` of each table to the name of its symbolic number of rows."""
    colliders = "colliders" if has_parts(state) else "slots"
    tables: dict[str, Any] = {"slots": [state.bodies], "pairs": [state.pairs], "entries": [state.backlog]}
    tables.setdefault(colliders, []).extend([state.colliders, state.bvh])
    tables[f"{FAN}*branches"] = state.bvh.nodes
    if (multibody := state.multibody) is not None:
        tables |= {
            "joints": multibody.joints,
            f"{AXES}*joints": multibody.axes,
            "articulations": multibody.articulations,
            "chains": multibody.chains,
        }
        tables["slots"].append(multibody.links)
    tables |= {name: getattr(state, name) for name in ("geoms", *ACTUATION_TABLES)}
    if has_soft(state):
        tables["slots"].append(state.soft.proxies)
    return {id(x): name for name, own in tables.items() for x in jax.tree.leaves(own)}


def _articulation_shapes(state: State) -> dict[int, Dimensions]:
    """Maps the `id` of each table of the articulations to its shape, so that one program serves robots of any size."""
    if not has_articulations(state):
        return {}
    table = state.multibody.articulations
    tendons = table.coupling.shape[-2]
    shapes: dict[str, Dimensions] = dict.fromkeys(("joints", "links", "above", "carriers"), ("nodes",))
    shapes |= dict.fromkeys(("coordinates", "axes"), (f"dofs+{tendons}",))
    shapes |= {"ancestry": ("nodes", "nodes"), "coupling": (tendons, "dofs"), "twists": ("nodes", 2, 6)}
    return {id(getattr(table, name)): ("articulations", *shape) for name, shape in shapes.items()}


def _groups(state: State, derivative: bool) -> WorldGroups:
    """Chooses how many worlds the native code steps together.

    A group has a fixed cost, so it grows as fewer bodies are awake. With articulations it fills the lanes of a chunk,
    and a link needs about twice the cache of a body.
    """
    worlds, slots = state.bodies.awake.shape
    load = slots + (state.soft.particles.soft.shape[1] if has_soft(state) else 0)
    awake, most = _TAPED if derivative else (_AWAKE, _MOST)
    most = min(max(ceil_divide(worlds, _GROUPS), ceil_divide(_LEAST, load)), ceil_divide(most, load))
    if has_articulations(state):
        return WorldGroups(ceil_divide(min(most, ceil_divide(_AWAKE // 2, load)), WORD) * WORD)
    return WorldGroups(most, awake, next(i for i, x in enumerate(jax.tree.leaves(state)) if x is state.bodies.awake))


def state_template(title: str, state: State, notes: Any, rows: Any, modes: Sequence[str]) -> Template:
    """Builds the template of a batch of `stepped_part`s.

    For each of the `notes`, `rows` holds the state's table with as many rows, if there is one.
    """
    names, whole = _row_names(state), _articulation_shapes(state)
    solitary = has_articulations(state) and state.multibody.articulations.alive.size <= _SOLITARY
    static = dataclasses.replace(state.static, solitary=solitary)

    def shape(x: Array, like: Array) -> Dimensions:
        if id(like) in whole:
            return whole[id(like)]
        return (names[id(like)], *x.shape[2:]) if id(like) in names and x.shape[1] else x.shape[1:]

    def restore(tree: tuple[State, Any], shared: Sequence[Array]) -> tuple[State, Any]:
        own = dataclasses.replace(static, assets=TracedAssets(tables=shared))
        return dataclasses.replace(tree[0], static=own), tree[1]

    features = dataclasses.replace(static, assets=Assets(), hooks=Hooks())
    return Template(
        identity=(paths_of((state, notes)), features, hook_digests(state, modes)),
        shapes=list(map(shape, jax.tree.leaves((state, notes)), jax.tree.leaves((state, rows)))),
        groups=_groups(state, bool(modes)),
        title=title,
        shared=static.assets.shared(state.dt.dtype),
        restore=restore,
    )
