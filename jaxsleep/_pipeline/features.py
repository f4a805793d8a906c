"""Lists the features that a scene uses. This is the only place where the step names them."""

from jaxsleep._joints.feature import JOINT_FEATURE
from jaxsleep._soft.feature import SOFT_FEATURE
from jaxsleep._state.feature import Features
from jaxsleep._state.state import State, has_joints, has_soft


def features_of(state: State) -> Features:
    """Lists a state's features. Joints come first and so sweep last, since articulations take in all other impulses."""
    known = (JOINT_FEATURE, has_joints(state)), (SOFT_FEATURE, has_soft(state))
    return Features(feature for feature, present in known if present)
