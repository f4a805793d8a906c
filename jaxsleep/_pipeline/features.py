"""Lists the features that a scene uses. This is the only place where the step names them."""

from jaxsleep._joints.feature import JOINT_FEATURE
from jaxsleep._soft.feature import SOFT_FEATURE
from jaxsleep._state.feature import Features
from jaxsleep._state.state import State, has_joints, has_soft


def features_of(state: State) -> Features:
    """Joints come first and so sweep last, because an articulation takes in the impulses of all other constraints."""
    known = (JOINT_FEATURE, has_joints(state)), (SOFT_FEATURE, has_soft(state))
    return Features(feature for feature, present in known if present)
