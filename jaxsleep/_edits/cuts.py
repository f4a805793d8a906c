"""Removes joints from one world."""

import jax.numpy as jnp
from jax import Array

from jaxsleep._active import holds
from jaxsleep._edits.trees import rows_at
from jaxsleep._edits.wake import islands_of, slots_mask, with_woken
from jaxsleep._flags import Pending
from jaxsleep._pool.access import only, put, take
from jaxsleep._rig import AXES, JointKind
from jaxsleep._state import State, has_joints, has_trees, with_bodies, with_rig


def _trees_of(state: State, joints: Array) -> Array:
    return put(jnp.zeros_like(state.rig.trees.alive), only(joints, rows_at(state.rig.joints.tree)), True)


def in_model_trees(state: State) -> Array:
    """A mask of the joints that cannot be removed by themselves."""
    rig = state.rig
    return holds(~rig.trees.breakable, rows_at(rig.joints.tree)) if has_trees(state) else rig.joints.tree >= 0


def cut(state: State, gone: Array, wake: Array) -> State:
    """The masks are over the joints. What is left of a tree goes on with impulses."""
    joints, links = state.rig.joints, state.rig.links
    ends = rows_at(joints.bodies)
    if has_trees(state):
        broken = _trees_of(state, gone)
        demoted = holds(broken, rows_at(joints.tree))
        gone |= demoted & (joints.kind >= JointKind.FREE)
        state = with_rig(
            state,
            axes={"warm": jnp.where(jnp.repeat(demoted, AXES)[:, None], 0, state.rig.axes.warm)},
            trees={"alive": state.rig.trees.alive & ~broken},
            joints={"tree": jnp.where(demoted, -1, joints.tree)},
            links={"tree": jnp.where(holds(broken, rows_at(links.tree)), -1, links.tree)},
        )
    entries = only(gone & (joints.shun >= 0), joints.bodies[:, 1] * links.shuns.shape[1] + joints.shun)
    shuns = put(links.shuns.ravel(), entries, -1).reshape(links.shuns.shape)
    state = with_rig(state, joints={"alive": joints.alive & ~gone}, links={"shuns": shuns})
    # The next step looks for the contacts that the joint ruled out, and splits the island.
    owed = slots_mask(state.bodies, only(gone[:, None], ends)).astype("uint8") * (Pending.VISIT | Pending.REFRESH)
    state = with_bodies(state, pending=state.bodies.pending | owed)
    return stirred(state, only((gone & wake)[:, None], ends).ravel())


def stirred(state: State, rows: Array) -> State:
    """Wakes the islands of these slots, and restarts their own timers."""
    time = put(state.bodies.quiet_time, rows, jnp.minimum(take(state.bodies.quiet_time, rows), 0))
    return with_woken(with_bodies(state, quiet_time=time), islands_of(state.bodies, rows))


def _attached(state: State, mask: Array) -> Array:
    return state.rig.joints.alive & holds(mask, rows_at(state.rig.joints.bodies)).any(1)


def needed_by_models(state: State, rows: Array) -> Array:
    """Which of these slots belong to the tree of a model that would keep other links."""
    rig, mask = state.rig, slots_mask(state.bodies, rows)
    stays = holds(~mask, rows_at(rig.trees.links)).any(1)
    kept = in_model_trees(state) & holds(stays, rows_at(rig.joints.tree))
    return holds(slots_mask(state.bodies, only(kept[:, None], rows_at(rig.joints.bodies))), rows)


def detach(state: State, rows: Array) -> State:
    """Takes these slots, which are being freed, out of the rig."""
    if state.rig is None:
        return state
    mask = slots_mask(state.bodies, rows)
    if has_joints(state):
        state = cut(state, _attached(state, mask), jnp.bool_(False))
    shuns = state.rig.links.shuns
    return with_rig(state, links={"shuns": jnp.where(mask[:, None] | holds(mask, rows_at(shuns)), -1, shuns)})
