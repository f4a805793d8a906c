"""Defines the interface through which joints, soft bodies and any later feature plug into the step.

The stages know only rigid bodies and their contacts. At fixed points they call the hooks of each `Feature` that the
scene uses, so a scene without one has nothing of it in its trace. All arrays and rows are those of pooled worlds.
"""

import abc
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from jaxsleep._runtime.kernel import Groups, Kernel, merged
from jaxsleep._runtime.lists import Rows
from jaxsleep._runtime.loop import Pass, Rounds
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.state import State


class SolverContext(NamedTuple):
    """Holds what a feature needs from the rigid solver, so that its constraints can act on the solver's bodies."""

    moving: Array  # (body,), whether it is simulated in this step
    solver_rows: Array  # (body,), its row in the solver's tables, or nowhere if constraints do not move it
    pairs: Rows  # the contact pairs of the moving bodies; those with a colour are solved
    impact_rows: Callable[[Array], Array]  # from island labels to their solver rows, or nowhere without an impact
    each_body: Callable[[Kernel], Pass]  # runs a kernel over the solver's bodies
    body_table: Callable[[int], Array]  # makes a zeroed table with so many columns for the solver's bodies
    rolls: Array  # whether any collider has rolling or torsional friction
    articulated: bool  # whether some feature is `articulated`
    held: tuple[Array, ...] = ()  # masks of the bodies on which the features that sweep earlier act


class SolverPasses(NamedTuple):
    """Holds the tables that a feature adds to the solver, and its passes for each of the solver's phases."""

    tables: Groups
    load: tuple[Pass | Rounds, ...] = ()  # once, before the contacts are prepared
    impact: tuple[Pass | Rounds, ...] = ()  # after each sweep of an impact wave
    rewind: tuple[Pass | Rounds, ...] = ()  # after each impact wave
    accelerate: tuple[Pass | Rounds, ...] = ()  # at the start of each substep
    biased: tuple[Pass | Rounds, ...] = ()  # after the biased sweep of each substep
    move: tuple[Pass | Rounds, ...] = ()  # when positions are integrated
    relax: tuple[Pass | Rounds, ...] = ()  # after the relaxation sweep of each substep
    store: tuple[Pass | Rounds, ...] = ()  # once, after the bodies are stored
    held: tuple[Array, ...] = ()  # masks of the bodies that these passes act on
    jointed: tuple[Array, ...] = ()  # masks of the bodies that joints hold
    extents: tuple[tuple[str, Array], ...] = ()  # its groups of scratch tables, with the rows in use

    def then(self, later: "SolverPasses") -> "SolverPasses":
        """Appends passes that sweep after these. They load first, because these may read the masses that they set."""
        both = SolverPasses(merged(self.tables, later.tables), *map(operator.add, self[1:], later[1:]))
        return both._replace(load=later.load + self.load)


class Feature(abc.ABC):
    """Adds a kind of constraint or body to the step. The hooks that are not abstract do nothing by default."""

    # If true, contacts give each body a full 6 × 6 inverse mass, and add up the impulses that they apply to it.
    articulated = False

    # Islands

    @abc.abstractmethod
    def list_edges(self, worlds: State, pool: Pool, mask: Array) -> Rows:
        """Lists its edges of the island graph that have an end in a mask of bodies."""

    @abc.abstractmethod
    def edge_ends(self, worlds: State, pool: Pool, rows: Array) -> Array:
        """Returns the (2, lane) bodies of these edges. An end at the world is nowhere."""

    @abc.abstractmethod
    def is_restless(self, worlds: State, pool: Pool, rows: Array) -> Array:
        """Returns whether each of these edges keeps its island awake."""

    @abc.abstractmethod
    def supported_ends(self, worlds: State, pool: Pool, rows: Array) -> Array:
        """Returns the bodies that these edges hang from something immobile, and nowhere for the others."""

    @abc.abstractmethod
    def stop(self, state: State, stopped: Array, worlds: int, needed: Any) -> State:
        """Zeroes its own velocities for a mask of bodies that were stopped. It may skip that unless it is `needed`."""

    # Bodies. Each hook returns a mask, or `None` if the feature has no such bodies.

    def proxies(self, worlds: State) -> Array | None:
        """Marks the bodies that only stand for something else. Their pairs get no manifold."""
        return None

    def links(self, worlds: State) -> Array | None:
        """Marks the rigid bodies whose poses follow from its coordinates."""
        return None

    def pinned(self, worlds: State) -> Array | None:
        """Marks the bodies that are held in place without an edge."""
        return None

    # Stages

    def begin(self, worlds: State, running: Array) -> State:
        """Forgets its events of the last step, in the worlds that are running."""
        return worlds

    def collide(self, worlds: State, pool: Pool, mask: Array, pairs: Rows) -> State:
        """Finds the contacts of its proxies among the listed pairs, after the broad phase."""
        return worlds

    @abc.abstractmethod
    def solver_passes(self, worlds: State, pool: Pool, solver: SolverContext) -> SolverPasses:
        """Schedules its constraints among the solver's passes."""

    @abc.abstractmethod
    def with_solution(self, worlds: State, tables: Groups) -> State:
        """Writes the tables that its passes changed back into the state."""

    def finish(self, worlds: State, pool: Pool, moving: Array, choices: Any = None) -> State:
        """Runs after the solver. A derivative passes the `finish_choices` of the step that it replays."""
        return worlds

    # Discrete choices, which the derivative of a step reads instead of searching again

    def contact_choices(self, worlds: State) -> Any:
        """Returns what `collide` chose."""
        return None

    def with_contact_choices(self, worlds: State, choices: Any) -> State:
        """Writes `contact_choices` back."""
        return worlds

    def finish_choices(self, worlds: State) -> Any:
        """Returns what `finish` chose, as tables of the state."""
        return None


class Features(tuple[Feature, ...]):
    """Holds the features of a scene. The solver sweeps them from the last to the first."""

    def proxies(self, worlds: State) -> list[Array]:
        return [mask for feature in self if (mask := feature.proxies(worlds)) is not None]

    def links(self, worlds: State) -> list[Array]:
        return [mask for feature in self if (mask := feature.links(worlds)) is not None]

    def pinned(self, worlds: State) -> list[Array]:
        return [mask for feature in self if (mask := feature.pinned(worlds)) is not None]

    def stop(self, state: State, stopped: Array, worlds: int = 1, needed: Any = True) -> State:
        for feature in self:
            state = feature.stop(state, stopped, worlds, needed)
        return state
