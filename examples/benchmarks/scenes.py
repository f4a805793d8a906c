"""The benchmark's workloads as jaxsleep states."""

import pickle

import jax
import numpy as np

import jaxsleep as js
from workloads import GRAVITY, Workload


def build_world(workload: Workload, **settings: object) -> js.State:
    scene = js.Scene(workload.dt, (0, 0, -GRAVITY), **settings)
    scene.add_ground(friction=workload.friction)
    scene.add_body(
        js.Box(workload.half_extents),
        workload.position,
        orientation=workload.orientation,
        friction=workload.friction,
        density=workload.density,
        can_sleep=workload.can_sleep,
    )
    for position, half_extents in workload.walls:
        scene.add_body(js.Box(half_extents), position, kind="static", friction=workload.friction)
    return scene.build()


def build(batch: list[Workload], **settings: object) -> js.State:
    """One world as it is, and several as a batch."""
    if len(batch) == 1:
        return build_world(batch[0], **settings)
    keys = [pickle.dumps(workload) for workload in batch]
    distinct = {
        key: jax.device_get(build_world(x, **settings)) for key, x in dict(zip(keys, batch, strict=True)).items()
    }
    return jax.tree.map(lambda *x: jax.numpy.asarray(np.stack(x)), *map(distinct.get, keys))


def quadruped() -> js.Scene:
    """A trunk of 8 kg on four legs, each with a hip and a knee under position control. The hips are joints 0 to 3."""
    scene, corners = js.Scene(), np.array([(0.2, 0.1), (0.2, -0.1), (-0.2, 0.1), (-0.2, -0.1)])
    scene.add_ground()
    trunk = scene.add_body(js.Box((0.25, 0.06, 0.04)), (0, 0, 0.32), mass=8)
    servo = js.HingeJoint((0, 1, 0), limits=(-1, 1), motor=js.Motor(stiffness=80, damping=2, max_force=30))
    parents = [trunk] * 4
    for top in (0.32, 0.17):
        links = scene.add_body(js.Capsule(0.02, 0.075), np.c_[corners, np.full(4, top - 0.075)], mass=0.5)
        for parent, link, corner in zip(parents, links, corners, strict=True):
            scene.add_joint(servo, parent, link, anchor=(*corner, top), reduced=True)
        parents = list(links)
    return scene


def trot(state: js.State) -> js.State:
    """Swings the diagonal legs of `quadruped` together, twice a second."""
    phase = 4 * np.pi * state.time + np.float32([0, np.pi, np.pi, 0])
    targets = jax.numpy.concatenate([0.25 * jax.numpy.sin(phase), 0.4 * jax.numpy.cos(phase).clip(0)])
    return js.set_joint(state, np.arange(8), target=targets)
