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
