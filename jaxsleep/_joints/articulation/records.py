"""The rows that the passes over articulations hand to each other, and the sizes of their tables."""

from jaxsleep._joints.active_set import AxisMode
from jaxsleep._joints.compliant_axes import law_type
from jaxsleep._runtime.math import Pose, Record, Scalar, Vec, field, vec
from jaxsleep._solver.spatial import LinkInertia, RigidInertia, SpatialMatrix, moved_twist
from jaxsleep._state.compliance import AxisCompliance
from jaxsleep._state.joints import Drive


class Base(Record):
    """The body that a root hangs from, or a floating root itself, at the start of the step."""

    origin: Vec = field(3)  # m; all other positions of the tree are taken from here, so that float32 works far away
    center: Vec = field(3)  # m, of mass
    orientation: Vec = field(4)
    own_center: Vec = field(3)  # m, in its own frame
    twist: Vec = field(6)  # zero unless it is kinematic


class LinkState(Record):
    """What the children of a node need of it, for the geometry of the middle of the step."""

    origin: Vec = field(3)
    position: Vec = field(3)
    orientation: Vec = field(4)
    center: Vec = field(3)
    pivot: Vec = field(3)  # of the last DOF that moves it
    twist: Vec = field(6)  # with the joint speeds of the start
    jolt: Vec = field(6)  # the part of that which is due to a change of its base's twist since the last step
    mean_twist: Vec = field(6)  # with the joint speeds that are expected in the middle
    acceleration: Vec = field(6)  # while those speeds stay the same

    @property
    def pose(self) -> Pose:
        return Pose(self.position, self.orientation)


class JointGeometry(Record):
    reach: Vec = field(3)  # m, from the parent's centre of mass to the anchor
    arm: Vec = field(3)  # m, from there to the link's own
    axes: Vec = field(3, 3)

    def relative(self, speeds: Vec) -> Vec:
        """Turns the speeds of the joint's six axes into a twist at its anchor."""
        return vec(*self.axes.T @ speeds[:3], *self.axes.T @ speeds[3:])

    def link_twist(self, parent: Vec, speeds: Vec) -> Vec:
        return moved_twist(moved_twist(parent, self.reach) + self.relative(speeds), self.arm)


class LinkLoads(Record):
    applied: Vec = field(6)  # N and N m
    bias: Vec = field(6)  # N and N m, that it needs for its velocity-product acceleration
    kick: Vec = field(6)  # N s and N m s; whatever changed its twist since the last step was this impulse
    center: Vec = field(3)  # m, at the start
    momentum: Vec = field(6)  # at the start, about that centre
    energy: Scalar  # J, kinetic, at the start


class LinkEnd(Record):
    """What the children of a node need of it at the end of the step."""

    position: Vec = field(3)
    orientation: Vec = field(4)
    center: Vec = field(3)
    twist: Vec = field(6)
    solved_twist: Vec = field(6)  # for the same joint speeds, with the geometry of the solver
    solved_travel: Vec = field(6)


class Balance(Record):
    """Sums over the links of a subtree. Moments are about the tree's origin."""

    reaction: Vec = field(6)  # N and N m, that they got from the joint before them
    mass: Scalar
    centers: Vec = field(3, 3)  # kg m: Σ m c at the start, in the middle and at the end
    momenta: Vec = field(3, 3)  # kg m/s: at the start, from outside, and at the end
    lacking_spin: Vec = field(3)  # kg m²/s: the first two of those, less the third
    spin: Vec = field(3)  # kg m²/s, at the end
    tensor: Vec = field(6)  # kg m², at the end
    travel: Vec = field(3)  # kg m, that the momentum accounts for
    way: Scalar  # kg m, the mass times a bound on its travel
    energy: Scalar  # J, kinetic, at the end
    excess: Scalar  # J, the part of that which neither the start nor the work of any force accounts for
    turning: Scalar  # rad², Σ |rotation in this step|²


class Correction(Record):
    """Changes a whole tree at the end of the step."""

    shift: Vec = field(3)  # m
    scale: Scalar  # of all its speeds,
    twist: Vec = field(6)  # to which this twist at the origin is then added


class Factor(Record):
    """A DOF's part of the factorisation; see `aba`."""

    momentum: Vec = field(6)  # U = I S, for the articulated-body inertia I and the DOF's unit twist S
    inverse: Scalar  # 1 / D, or zero if it is locked
    inertia: Scalar  # Sᵀ U


Shapes = dict[str, tuple[int, ...]]

NODE_TABLES: Shapes = {
    "base": (Base.size(),),
    "state": (LinkState.size(),),
    "geometry": (JointGeometry.size(),),
    "inertia": (LinkInertia.size(),),
    "loads": (LinkLoads.size(),),
    "end": (LinkEnd.size(),),
    "balance": (Balance.size(),),
    "correction": (Correction.size(),),
    "lever": (3,),  # m, from the pivot to the centre of mass
    "shift": (3,),  # m, from the parent's pivot to its own
    "armature": (),  # kg m², that its turning axes need at least
    "twist": (6,),  # of the link, before the present solve
    "given": (6,),  # and after it
    "taken": (6,),  # the impulse of other constraints that its DOF has been given
}
# These are sums, so they start at zero.
NODE_SUMS: Shapes = {
    "start": (3, 6),  # of the joint's six axes: their positions, speeds and expected accelerations
    "final": (2, 6),  # their speeds and their travel
    "received": (6,),  # the impulses of other constraints on the link
    "restless": (),
}


def dof_tables(tendons: int, compliant: bool, later: bool) -> Shapes:
    """Tendons have rows in these tables too, after the DOFs of their articulation."""
    shapes: Shapes = dict.fromkeys(("position", "initial", "speed", "before", "travel", "impulse", "held"), ())
    shapes |= dict.fromkeys(("motion", "direction", "force", "load", "child_load", "jump"), (6,))
    shapes |= {"free": (2,)}  # e and Sᵀ p
    shapes |= dict.fromkeys(("child_inertia", "response"), (SpatialMatrix.size(),))
    shapes |= {
        "drive": (Drive.size(),),
        "law": (law_type(compliant).size(),),
        "mode": (AxisMode.size(),),
        "factor": (Factor.size(),),
    }
    shapes |= {"rigid": (RigidInertia.size(),), "shift": (3,)}
    shapes |= {"compliance": (AxisCompliance.size(),)} if compliant else {}
    shapes |= {"damped": (4,), "undamped": ()} if later else {}  # a `Piece`, and the speed before it acted
    return shapes | ({"rates": (tendons,), "levers": (tendons,), "child_pulls": (tendons, 6)} if tendons else {})


def system_tables(tendons: int) -> Shapes:
    """These are sums for each whole articulation."""
    shapes: Shapes = dict.fromkeys(("waits", "unsettled"), ())
    own: Shapes = dict.fromkeys(("length", "lengthening", "unloaded", "slack", "pull"), (tendons,))
    return shapes | (own | {"delassus": (tendons, tendons)} if tendons else {})
