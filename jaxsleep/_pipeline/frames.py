"""Defines the frames that `rollout` records by default."""

from typing import Any

from flax import struct
from jax import Array

from jaxsleep._geometry.assets import Assets
from jaxsleep._state.joints import JointKind, Joints
from jaxsleep._state.soft import Soft
from jaxsleep._state.state import Faults, State, has_joints, has_parts, pair_capacity


class Frames(struct.PyTreeNode):
    """Holds a recorded run. Shapes are given for one frame. `frames["time"]` is the same as `frames.time`."""

    time: Array  # s
    position: Array  # (body, 3), m
    orientation: Array  # (body, 4)
    awake: Array  # (body,)
    island: Array  # (body,)
    alive: Array  # (body,)
    status: Array

    # `show` needs these in every frame, because any of them can be edited during a run.
    kind: Array  # (body,), a Kind
    shape_kind: Array  # (collider,), the number of a ShapeType
    size: Array  # (collider, 3), see `ShapeType`
    sensor: Array  # (collider,)
    parts: dict[str, Array] | None  # whether each collider is `used`, and its `body`, `number`, `asset` and pose
    joints: dict[str, Array] | None  # the `bodies` and `anchors` of each, and whether it is `shown`
    soft: dict[str, Array] | None  # particles' `position` and `piece`, `faces`, bodies' soft `number`, and its `radius`
    color: Array  # (body, 4)
    can_sleep: Array  # (body,)
    generation: Array  # (body,); a name belongs to generation 0
    sleep_enabled: Array
    gravity: Array  # (3,), m/s²

    # `check` needs these.
    faults: Faults
    pairs_lost: Array
    pair_capacity: int = struct.field(pytree_node=False)
    assets: Assets = struct.field(pytree_node=False)
    names: tuple[tuple[str, int], ...] = struct.field(pytree_node=False)

    def __getitem__(self, name: str) -> Any:
        if not isinstance(name, str):
            raise TypeError(
                "frames are indexed by field name. For one frame, use jax.tree.map(lambda x: x[i], frames)."
            )
        return vars(self)[name]


def _joints(joints: Joints) -> dict[str, Array]:
    shown = joints.alive & (joints.kind < JointKind.FREE)
    return {"shown": shown, "bodies": joints.bodies, "anchors": joints.frames[..., :3]}


def _soft(soft: Soft, faces: int) -> dict[str, Array]:
    shown = {
        "faces": soft.facets.particles[..., :faces, :],
        "number": soft.proxies.soft,
        "radius": soft.materials.radius,
    }
    return soft.particles.pick("position", "piece") | shown


def default_frame(state: State) -> Frames:
    """Picks the fields of a state that `show` and `check` need."""
    return Frames(
        **state.bodies.pick("position", "orientation", "awake", "island", "alive"),
        **state.bodies.pick("kind", "color", "can_sleep", "generation"),
        **state.pick("time", "status", "gravity"),
        shape_kind=state.colliders.kind,
        size=state.colliders.size,
        sensor=state.colliders.sensor,
        parts=state.colliders.pick("used", "body", "number", "asset", "position", "orientation")
        if has_parts(state)
        else None,
        joints=_joints(state.multibody.joints) if has_joints(state) else None,
        soft=None if state.soft is None else _soft(state.soft, state.static.soft.faces),
        assets=state.static.assets,
        sleep_enabled=state.sleep.enabled,
        faults=state.faults,
        pairs_lost=state.ledger.pairs_lost,
        pair_capacity=pair_capacity(state),
        names=state.static.names,
    )
