"""Replays a step for its derivative, with the discrete choices that it recorded and the sleepers that are reached."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxsleep._collision.collide import CollisionChoices, collide_again
from jaxsleep._forces.stage import apply_forces
from jaxsleep._pipeline.features import features_of
from jaxsleep._runtime.access import integer
from jaxsleep._runtime.pool import Pool
from jaxsleep._sleep.reached import at_rest
from jaxsleep._solver.schedule import colour_sleepers
from jaxsleep._solver.solve import solve
from jaxsleep._state.active import list_rows
from jaxsleep._state.bodies import TIMERS
from jaxsleep._state.state import State, pair_capacity, with_bodies, with_ledger, with_pairs


class Decisions(NamedTuple):
    """Holds the discrete choices of a step, so that its derivative needs no search or labelling."""

    pairs: CollisionChoices
    colour: Array
    pair_reach: Array
    health: Array
    island: Array
    visited: Array
    moving: Array
    features: tuple[Any, ...]  # the `finish_choices` of each feature

    @classmethod
    def of(cls, worlds: State, pairs: CollisionChoices, health: Array, visited: Array, moving: Array) -> "Decisions":
        choices = tuple(feature.finish_choices(worlds) for feature in features_of(worlds))
        reach = worlds.ledger.pair_reach
        return cls(pairs, worlds.pairs.colour, reach, health, worlds.bodies.island, visited, moving, choices)

    @classmethod
    def idle(cls, worlds: State) -> "Decisions":
        """Returns those of a step in which nothing is awake."""
        found = CollisionChoices.of(worlds, features_of(worlds), worlds.pairs.flags, worlds.pairs.impact_time)
        nobody = jnp.zeros_like(worlds.bodies.awake)
        return cls.of(worlds, found, worlds.bodies.health, nobody, nobody)

    def narrowed(self, cut: Callable[[Array], Array]) -> "Decisions":
        """Applies a function to the columns of the pair table."""
        pairs, colour = jax.tree.map(cut, (self.pairs._replace(features=()), self.colour))
        return self._replace(pairs=pairs._replace(features=self.pairs.features), colour=colour)


def replay(worlds: State, pool: Pool, decided: Decisions, reached: Array) -> State:
    """Repeats the stages of `simulate` that have derivatives. The `reached` islands slept before it."""
    features, sleepers = features_of(worlds), reached & ~decided.moving
    worlds = with_pairs(decided.pairs.written_into(worlds, features), colour=decided.colour)
    pair_reach = jnp.minimum(decided.pair_reach, integer(pair_capacity(worlds)))
    worlds = with_ledger(with_bodies(worlds, island=decided.island), pair_reach=pair_reach)
    active = list_rows(lax.stop_gradient(worlds), pool, features, jnp.logical_or(decided.visited, sleepers))
    worlds = with_bodies(collide_again(worlds, pool, active, sleepers), health=decided.health)
    sleepers = at_rest(worlds, pool, active, sleepers & worlds.bodies.mobile)
    worlds, moving = colour_sleepers(worlds, pool, active, sleepers), decided.moving | sleepers
    worlds = solve(apply_forces(worlds, pool, active, moving), pool, active, moving, coloured=True)
    for feature, choices in zip(features, decided.features, strict=True):
        worlds = feature.finish(worlds, pool, moving, choices)
    timers = worlds.bodies.pick(*TIMERS, "last_drift", "residual")
    return with_bodies(worlds.replace(bvh=lax.stop_gradient(worlds.bvh)), **lax.stop_gradient(timers))
