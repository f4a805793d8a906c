"""Collects the soft bodies and attachments of a scene until it is built."""

import dataclasses
from typing import Any

import numpy as np

from jaxsleep._base.constants import SPARE_PIECES
from jaxsleep._edits.soft.api import read_vertex_numbers
from jaxsleep._runtime.math import Pose, columns, stacked
from jaxsleep._scene.soft.arguments import SoftBodyPlan
from jaxsleep._scene.soft.layout import lay_out
from jaxsleep._state.arguments import Reader, Values, namespace
from jaxsleep._state.soft import Soft, SoftStatic


@dataclasses.dataclass
class SoftPlan:
    """Holds the soft bodies and attachments that have been added so far."""

    added: list[SoftBodyPlan] = dataclasses.field(default_factory=list)
    groups: list[int] = dataclasses.field(default_factory=list)  # the scene's group that holds each one's proxies
    slots: list[int] = dataclasses.field(default_factory=list)  # of all proxies
    tearing: list[int] = dataclasses.field(default_factory=list)  # the vertex count of each one that may tear
    holders: dict[tuple[int, int], int] = dataclasses.field(default_factory=dict)  # by soft body and vertex

    def add(self, added: SoftBodyPlan, group: int, tears: bool) -> None:
        self.added.append(added)
        self.groups.append(group)
        self.slots += np.unique(added.particles["piece"]).tolist()
        self.tearing += [added.sizes.vertices] * tears

    def attach(self, soft: np.ndarray, vertices: Any, holder: np.ndarray) -> None:
        """Records that vertices of a soft body are attached to the rigid body in the slot `holder`."""
        firsts, reader = [added.sizes.slot for added in self.added], Reader(None, (), lambda _: f"soft body {soft}")
        if soft.shape != () or soft not in firsts:
            raise ValueError(f"soft must be one SoftBody from add_soft_body, or its name, got body {soft}")
        if holder.shape != () or holder < 0:
            raise ValueError(
                "body must be one rigid body. To fix a vertex in the world, add the soft body with pinned=..."
            )
        number = firsts.index(int(soft))
        chosen = read_vertex_numbers(reader, "vertices", vertices, self.added[number].sizes.vertices).ravel().tolist()
        for vertex in chosen:
            if self.added[number].particles["pinned"][vertex] or (number, vertex) in self.holders:
                raise ValueError(
                    f"vertex {vertex} of soft body {soft} is pinned or attached already, and can be only one"
                )
        self.holders |= {(number, vertex): int(holder) for vertex in chosen}

    @property
    def spare_slots(self) -> int:
        return SPARE_PIECES * len(self.tearing)

    def built(self, spare: int | None, bodies: Values, dtype: Any) -> tuple[SoftStatic, Soft | None]:
        """Returns the static sizes and the tables.

        By default, every two vertices that may tear get a spare particle.
        """
        if not self.added:
            return SoftStatic(), None
        spare = sum((count + 1) // 2 for count in self.tearing) if spare is None else spare
        meets = len(self.slots) > 1 or any(added.materials["self_collision"] for added in self.added)
        static, attachments = SoftStatic(tuple(x.sizes for x in self.added), bool(spare or self.tearing), meets), []
        for (number, vertex), holder in self.holders.items():
            pose = Pose(*(columns(bodies[name][holder]) for name in ("position", "orientation")))
            point = pose.inside(columns(self.added[number].particles["position"][vertex]))
            anchor = stacked(point, namespace(point)) - bodies["center_of_mass"][holder]
            attachments.append({"particle": static.particles(number)[vertex], "holder": holder, "anchor": anchor})
        return static, lay_out(self.added, attachments, static, spare, len(bodies["mass"]), dtype)
