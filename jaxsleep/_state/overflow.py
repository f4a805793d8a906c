"""Raises an error when a default capacity has lost a contact, wherever the status can be read."""

from typing import TypeVar

import jax
import numpy as np

from jaxsleep._base.constants import TRIANGLES
from jaxsleep._base.status import SimulationError, Status
from jaxsleep._geometry.kinds import has_meshes
from jaxsleep._state.state import State, pair_capacity

T = TypeVar("T")


def _is_readable(x: jax.Array) -> bool:
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)


def _can_overflow(state: State) -> bool:
    """Returns whether the pair table can overflow at all. If not, nobody need wait for the status."""
    count = state.colliders.kind.shape[-1]
    rows = count * (count - 1) // 2 * (TRIANGLES if has_meshes(state.static.geometries) else 1)
    return state.steps.size > 0 and pair_capacity(state) < rows


def refuse_lost_contacts(result: T) -> T:
    """Raises if a state in the result lost contacts, and otherwise returns the result.

    A capacity that the user chose only sets the status bit, as any capacity does inside `jit`.
    """
    for state in jax.tree.leaves(result, is_leaf=lambda x: isinstance(x, State)):
        if not (isinstance(state, State) and _is_readable(state.status) and _can_overflow(state)):
            continue
        lost = (np.asarray(state.status) & int(Status.CONTACT_OVERFLOW) != 0) & ~np.asarray(state.ledger.chosen)
        for world in map(tuple, np.argwhere(lost).tolist()):
            needed = pair_capacity(state) + int(np.asarray(state.ledger.pairs_lost).max())
            subject = f"world {world[0] if len(world) == 1 else world}" if world else "the world"
            raise SimulationError(
                f"{subject} lost contacts at step {np.asarray(state.faults.step)[world][0]}: it needs {needed} contact "
                f"slots, and has the default of {pair_capacity(state)}.\nBuild with Capacity(contacts={needed}) or "
                "more, or call resize() with that on the state that you passed in."
            )
    return result
