"""Gathers the shapes and poses of colliders, for the kernels and the searches of a pair."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxsleep._base.constants import FEATURE_MARGIN
from jaxsleep._geometry.kinds import rank
from jaxsleep._geometry.support import ShapePair, Solid
from jaxsleep._runtime.access import take
from jaxsleep._runtime.math import (
    Pose,
    Scalar,
    Vec,
    compose,
    conjugate,
    minimum,
    rotate,
    rotation_matrix,
    unrotate,
    unstacked,
)
from jaxsleep._runtime.pool import Pool
from jaxsleep._state.active import pair_ends, part_ends, swapped
from jaxsleep._state.bodies import Colliders
from jaxsleep._state.records import Snapshot
from jaxsleep._state.state import Pairs


class PosedShape(NamedTuple):
    """Holds the shape of a collider, and its pose on its body."""

    solid: Solid
    pose: Pose | None  # in its body's frame; none in a scene without parts

    @classmethod
    def of(cls, columns: dict[str, Any]) -> "PosedShape":
        solid = Solid(columns["kind"], columns["size"], columns.get("asset", 0 * columns["kind"].astype("int32")))
        return cls(solid, Pose(columns["position"], columns["orientation"]) if "position" in columns else None)


SHAPE = "kind", "size", "asset", "position", "orientation"


def parts_at(colliders: Colliders, rows: Array) -> PosedShape:
    """Gathers the shapes and local poses of these colliders."""
    return PosedShape.of({name: unstacked(x) for name, x in colliders.rows(rows, *SHAPE).items()})


class MountedShape(NamedTuple):
    """Holds a collider together with the snapshot of its body."""

    part: PosedShape
    body: Snapshot
    center_of_mass: Vec

    @property
    def origin(self) -> Vec:
        """Returns the origin of the shape, from the centre of mass, in the body's frame."""
        return self.part.pose.position - self.center_of_mass if self.part.pose else -self.center_of_mass

    @property
    def orientation(self) -> Vec:
        return compose(self.body.orientation, self.part.pose.orientation) if self.part.pose else self.body.orientation

    def to_body(self, vector: Vec) -> Vec:
        return rotate(self.part.pose.orientation, vector) if self.part.pose else vector

    def to_shape(self, vector: Vec) -> Vec:
        return unrotate(self.part.pose.orientation, vector) if self.part.pose else vector

    def after(self, time: Scalar) -> "MountedShape":
        return self._replace(body=self.body.after(time))


def shape_pair(a: MountedShape, b: MountedShape) -> ShapePair:
    """Expresses the second shape in the frame of the first."""
    rotation = rotation_matrix(compose(conjugate(a.orientation), b.orientation))
    center = unrotate(a.orientation, a.body.to(b.body)) - a.to_shape(a.origin) + rotation @ b.to_shape(b.origin)
    return ShapePair(a.part.solid, b.part.solid, rotation, center, FEATURE_MARGIN * minimum(a.body.width, b.body.width))


class RankedPairs(NamedTuple):
    """Holds the (2, lane) rows of the bodies and colliders of a chunk of pairs, with the shape of lower rank first."""

    bodies: Array
    parts: Array
    swapped: Array

    @classmethod
    def of(cls, pool: Pool, pairs: Pairs, kinds: Array, rows: Array) -> "RankedPairs":
        parts = part_ends(pool, pairs, rows)
        swap = jnp.greater(*rank(take(kinds, parts)))
        return cls(swapped(pair_ends(pool, pairs.bodies, rows), swap), swapped(parts, swap), swap)

    def mounted(self, colliders: Colliders, snapshots: Array, centers: Array) -> list[MountedShape]:
        return [
            MountedShape(
                parts_at(colliders, part),
                Snapshot.unpack(unstacked(take(snapshots, body))),
                unstacked(take(centers, body)),
            )
            for part, body in zip(self.parts, self.bodies, strict=True)
        ]
