"""Reads named frames on bodies."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxsleep._edits.joints.articulations import MOTION, gathered
from jaxsleep._joints.dense import or_identity, pose_of
from jaxsleep._runtime.access import take
from jaxsleep._runtime.lanes import fused
from jaxsleep._runtime.math import Pose, Vec, columns, cross, rotate, stacked, unit
from jaxsleep._state.batch import per_world
from jaxsleep._state.handles import Body, Site, look_up, select_rows
from jaxsleep._state.state import State, check_state


class SiteView(struct.PyTreeNode):
    """Holds the result of `get_site`, in the world frame."""

    position: Array  # (3,), m
    orientation: Array  # (4,)
    velocity: Array  # (3,), m/s, of the site itself
    angular_velocity: Array  # (3,), rad/s


def _motion(body: dict[str, Vec], own: Pose) -> tuple[Vec, ...]:
    frame, spin = Pose(body["position"], unit(or_identity(body["orientation"]))), body["angular_velocity"]
    lever = rotate(frame.orientation, own.position - body["center_of_mass"])
    return *frame.then(own), body["velocity"] + cross(spin, lever), spin


@per_world
def _view(state: State, index: Array) -> SiteView:
    rows = index.ravel()
    slots = take(state.sites.body, rows)
    exists = (rows >= 0) & (rows < len(state.sites.body)) & ~look_up(state, Body(slots, 0 * slots))[1]
    body = {name: columns(gathered(x, slots)) for name, x in state.bodies.pick(*MOTION, "center_of_mass").items()}
    values = map(stacked, fused(_motion, body, pose_of(take(state.sites.pose, rows))))
    return SiteView(*(jnp.where(exists[:, None], x, 0).reshape(*index.shape, x.shape[1]) for x in values))


def get_site(state: State, site: Any) -> SiteView:
    """Returns the `position`, `orientation`, `velocity` and `angular_velocity` of sites, in the world frame.

    `site` is a handle, a name, an index, or a list or array of these. Index -1 and a site of a removed body give zeros.
    """
    check_state(state)
    if state.sites is None:
        raise ValueError("this scene has no sites. Add them before build(), with add_site or add_model.")
    index, reader = select_rows(Site, state.static.site_names, site, state.sites.body.shape[-1], state.dt.dtype)
    return _view(state, index.reshape(reader.bodies))
