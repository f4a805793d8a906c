"""The benchmark's workloads as jaxsleep states."""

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
    worlds = [build_world(workload, **settings) for workload in batch]
    return worlds[0] if len(worlds) == 1 else jax.tree.map(lambda *x: jax.numpy.asarray(np.stack(x)), *worlds)
