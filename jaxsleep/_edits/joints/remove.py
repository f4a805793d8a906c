"""Removes joints from one world."""

import jax.numpy as jnp
from jax import Array

from jaxsleep._edits.joints.articulations import rows_at
from jaxsleep._edits.wake import islands_of, slots_mask, with_woken
from jaxsleep._runtime.access import only, put, take
from jaxsleep._state.active import holds
from jaxsleep._state.flags import Pending
from jaxsleep._state.joints import AXES, JointKind
from jaxsleep._state.state import State, has_articulations, has_joints, with_bodies, with_multibody


def _articulations_of(state: State, joints: Array) -> Array:
    return put(
        jnp.zeros_like(state.multibody.articulations.alive),
        only(joints, rows_at(state.multibody.joints.articulation)),
        True,
    )


def in_model_articulations(state: State) -> Array:
    """Returns a mask of the joints in a model's articulation, which cannot be removed by themselves."""
    multibody = state.multibody
    return (
        holds(~multibody.articulations.breakable, rows_at(multibody.joints.articulation))
        if has_articulations(state)
        else multibody.joints.articulation >= 0
    )


def remove_rows(state: State, gone: Array, wake: Array) -> State:
    """Removes the joints in the mask `gone`, and wakes the bodies of those that are also in `wake`.

    The other joints of a broken articulation become impulse joints.
    """
    joints, links = state.multibody.joints, state.multibody.links
    ends = rows_at(joints.bodies)
    if has_articulations(state):
        broken = _articulations_of(state, gone)
        demoted = holds(broken, rows_at(joints.articulation))
        gone |= demoted & (joints.kind >= JointKind.FREE)
        state = with_multibody(
            state,
            axes={"warm": jnp.where(jnp.repeat(demoted, AXES)[:, None], 0, state.multibody.axes.warm)},
            articulations={"alive": state.multibody.articulations.alive & ~broken},
            joints={"articulation": jnp.where(demoted, -1, joints.articulation)},
            links={"articulation": jnp.where(holds(broken, rows_at(links.articulation)), -1, links.articulation)},
        )
    entries = only(gone & (joints.exclusion >= 0), joints.bodies[:, 1] * links.exclusions.shape[1] + joints.exclusion)
    exclusions = put(links.exclusions.ravel(), entries, -1).reshape(links.exclusions.shape)
    state = with_multibody(state, joints={"alive": joints.alive & ~gone}, links={"exclusions": exclusions})
    # The next step looks for the contacts that the joint ruled out, and splits the island.
    pending = slots_mask(state.bodies, only(gone[:, None], ends)).astype("uint8") * (Pending.VISIT | Pending.REFRESH)
    state = with_bodies(state, pending=state.bodies.pending | pending)
    return wake_bodies(state, only((gone & wake)[:, None], ends).ravel())


def wake_bodies(state: State, rows: Array) -> State:
    """Wakes the islands of these slots, and restarts the slots' own sleep timers."""
    time = put(state.bodies.quiet_time, rows, jnp.minimum(take(state.bodies.quiet_time, rows), 0))
    return with_woken(with_bodies(state, quiet_time=time), islands_of(state.bodies, rows))


def _attached(state: State, mask: Array) -> Array:
    return state.multibody.joints.alive & holds(mask, rows_at(state.multibody.joints.bodies)).any(1)


def needed_by_models(state: State, rows: Array) -> Array:
    """Returns which of these slots belong to a model's articulation that would keep other links."""
    multibody, mask = state.multibody, slots_mask(state.bodies, rows)
    stays = holds(~mask, rows_at(multibody.articulations.links)).any(1)
    kept = in_model_articulations(state) & holds(stays, rows_at(multibody.joints.articulation))
    return holds(slots_mask(state.bodies, only(kept[:, None], rows_at(multibody.joints.bodies))), rows)


def detach(state: State, rows: Array) -> State:
    """Removes the joints and collision exclusions of these slots, which are being freed."""
    if state.multibody is None:
        return state
    mask = slots_mask(state.bodies, rows)
    if has_joints(state):
        state = remove_rows(state, _attached(state, mask), jnp.bool_(False))
    exclusions = state.multibody.links.exclusions
    return with_multibody(
        state, links={"exclusions": jnp.where(mask[:, None] | holds(mask, rows_at(exclusions)), -1, exclusions)}
    )
