"""Defines the tables of a model's actuators, spatial tendons and drag. Shapes are those of one row; -1 is no row."""

from jax import Array

from jaxsleep._state.columns import column
from jaxsleep._state.node import Node

PARAMETERS = 10  # of a gain or a bias, as in MuJoCo
_IDENTITY = (0, 0, 0, 1, 0, 0, 0)


class Dynamics:
    """Names the ways in which an activation follows the control. The numbers are part of the file format."""

    NONE, INTEGRATOR, FILTER, EXACT_FILTER, MUSCLE = range(5)


class Response:
    """Names the ways in which a gain or a bias depends on the length and the speed. So are these numbers."""

    PLAIN, AFFINE, MUSCLE = range(3)  # a plain gain is constant, and a plain bias is zero


class SegmentKind:
    """Names the values of `Segments.kind`. So are these."""

    STRAIGHT, SPHERE, CYLINDER = range(3)  # from the first frame to the third, around the second, on the fourth's side
    OFFSET = 3  # the third frame against the first, along the fourth's axes; the second body takes the leftover torque
    THRUST = 4  # the same without a length
    CRANK = 5  # the slider at the first frame, whose rod leads to the third


class Actuators(Node):
    """Has a row for each actuator. Its force is gain × (activation or control) + bias."""

    control: Array = column(0)  # within its range
    activation: Array = column(0)
    gain: Array = column([0] * PARAMETERS)
    bias: Array = column([0] * PARAMETERS)
    timing: Array = column([0] * 3)  # s: the time constant, or a muscle's for rising and falling and its smoothing
    kinds: Array = column([0] * 3, "int8")  # its Dynamics, and the Response of its gain and of its bias
    early: Array = column(False, bool)  # whether its force uses the activation at the end of the step
    ranges: Array = column([[0, 0]] * 2)  # of its force and its activation
    gear: Array = column(0)  # its length over that of its axis or route; 0 if it is turned off
    period: Array = column(0)  # of its length, if that is an angle on a circle
    muscle: Array = column([0] * 3)  # the range of its length, and the acceleration that a unit force gives it
    axis: Array = column(-1, "int32")  # whose motor it is
    route: Array = column(-1, "int32")  # along which it pulls instead
    adheres: Array = column(False, bool)  # whether instead it pulls on the contacts of its body
    body: Array = column(-1, "int32")  # it acts while this one moves
    stepped: Array = column(False, bool)  # whether each step must work it out anew


class Routes(Node):
    """Has a row for each length that depends on the poses of bodies, such as a spatial tendon. It sums `Segments`."""

    spring: Array = column([0] * 4)  # its stiffness, its damping, and the range of lengths at which it is slack
    body: Array = column(-1, "int32")  # it acts while this one moves


class Segments(Node):
    """Has a row for each part of a route, or of a tendon in an articulation."""

    kind: Array = column(0, "int8")  # a SegmentKind
    bodies: Array = column([-1] * 4, "int32")  # slots; -1 is the world
    frames: Array = column([_IDENTITY] * 4)  # in those
    gear: Array = column([0] * 6)  # of an offset; or in the first entry, the radius of a wrap or the length of a rod
    side: Array = column(0, "int8")  # 1 if a wrap keeps to one side, and -1 if it passes inside
    weight: Array = column(1)  # of its length in the sum
    route: Array = column(-1, "int32")
    tendon: Array = column(-1, "int32")  # the place among its articulation's tendons, if it is part of one instead
    body: Array = column(-1, "int32")  # it acts while this one moves


class Drags(Node):
    """Has a row for each box or ellipsoid on which a fluid acts, and for each free joint with a damper."""

    body: Array = column(-1, "int32")
    frame: Array = column(_IDENTITY)  # in that body
    size: Array = column((0, 0, 0))  # m, half of each extent
    fluid: Array = column([0] * 5)  # the density, the viscosity and the wind
    # Only an ellipsoid has these: 1, the coefficients of blunt, slender and angular drag and of Kutta and Magnus lift,
    # and the added mass and inertia for each axis, per unit density.
    ellipsoid: Array = column([0] * 12)
    origin_damping: Array = column(0)  # N s/m; this much of the body's damping acts at its origin, not at its centre


ACTUATION_TABLES = {"actuators": Actuators, "routes": Routes, "segments": Segments, "drags": Drags}
