"""Collects the joints, tendons and sites of a scene until it is built."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from jaxsleep._edits.joints.parameters import blank_drives
from jaxsleep._state.arguments import Values
from jaxsleep._state.compliance import AxisCompliance
from jaxsleep._state.joints import AXES

IDENTITY_POSE = np.array([0.0, 0, 0, 1, 0, 0, 0])  # the identity pose


class JointForm:
    """Says how a joint is to be solved. Joints claim a body for an articulation in this order."""

    MODEL, REDUCED, MOTOR, EITHER, IMPULSES = range(5)


class Tendon(NamedTuple):
    """Describes a length that is a weighted sum of hinge and slider positions, less a polynomial in one more.

    See `Articulations.coupling`.
    """

    joint: int  # the `JointKind.TIE` joint whose derived axis it is
    terms: list[tuple[int, float]]
    curved: int = -1
    curve: Any = (0.0,) * 6


def joint_rows(kind: Any, bodies: Any, form: Any, **given: Any) -> Values:
    """Returns default rows for joints, with the `given` columns replaced.

    `follows` is the previous joint on the same child, and `exclusions` turns off contact between parent and child.
    """
    bodies = np.asarray(bodies, "int32").reshape(-1, 2)
    count = len(bodies)
    rows = {"kind": np.full(count, kind, "int8"), "bodies": bodies, "form": np.full(count, form, "int8")}
    rows |= {"frames": np.broadcast_to(IDENTITY_POSE, (count, 2, 7)), "drive": blank_drives(rows["kind"])}
    rows |= {"position": np.zeros((count, AXES)), "follows": np.full(count, -1), "exclusions": np.zeros(count, bool)}
    return rows | {"compliance": np.zeros((count, AXES, AxisCompliance.size()))} | given


class Naming:
    """Checks and registers the `name` argument of a call that adds bodies, joints or sites from the row `first` on."""

    def __init__(self, noun: str, taken: dict[str, int], first: int, name: Any) -> None:
        self._noun, self._taken, self._first, self._names = (
            noun,
            taken,
            first,
            [name] if isinstance(name, str) else name,
        )

    def describe(self, row: int) -> str:
        named = isinstance(self._names, list | tuple) and row < len(self._names)
        return f"{self._noun} {self._names[row]!r}" if named else f"{self._noun} {self._first + row}"

    def claim(self, count: int) -> None:
        self._taken |= self.check(count)

    def check(self, count: int) -> dict[str, int]:
        """Returns the row of each name, or raises if the names are malformed or taken."""
        if (names := self._names) is None:
            return {}
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"name must be a string, or a list of them, got {names!r}")
        if len(names) != count:
            many = "bodies" if self._noun == "body" else f"{self._noun}s"
            raise ValueError(f"name must be a list with one name for each of the {count} {many}, got {names!r}")
        new: dict[str, int] = {}
        for row, name in enumerate(names, self._first):
            if name in self._taken or name in new:
                raise ValueError(f"name {name!r} is already taken by another {self._noun}; names must be unique")
            new[name] = row
        return new


@dataclasses.dataclass
class JointPlan:
    """Holds the joints, tendons, sites and collision exclusions that have been added so far."""

    joints: list[Values] = dataclasses.field(default_factory=list)
    tendons: list[Tendon] = dataclasses.field(default_factory=list)
    excluded_pairs: list[tuple[int, int]] = dataclasses.field(default_factory=list)  # slots that do not collide
    sites: list[Values] = dataclasses.field(default_factory=list)
    joint_names: dict[str, int] = dataclasses.field(default_factory=dict)
    site_names: dict[str, int] = dataclasses.field(default_factory=dict)
    joint_count: int = 0
    site_count: int = 0

    def add_joints(self, rows: Values) -> np.ndarray:
        self.joints.append(rows)
        self.joint_count += len(rows["kind"])
        return np.arange(self.joint_count - len(rows["kind"]), self.joint_count)

    def add_sites(self, body: Any, pose: Any) -> np.ndarray:
        self.sites.append({"body": np.asarray(body, "int32"), "pose": pose})
        self.site_count += len(body)
        return np.arange(self.site_count - len(body), self.site_count)
