"""Rigid-body physics in JAX, in which resting things cost nothing."""

from jaxsleep import stages
from jaxsleep._batch import replicate, where
from jaxsleep._character import move_and_slide
from jaxsleep._check_grad import check_grad
from jaxsleep._config import Capacity, Hooks, Sleep
from jaxsleep._contacts import contact_force, contacts
from jaxsleep._devices import distribute
from jaxsleep._diagnostics import check
from jaxsleep._edits.bodies import apply_force, apply_impulse, get_body, put_to_sleep, set_body, wake_up
from jaxsleep._edits.colliders import add_collider, remove_collider, set_collider
from jaxsleep._edits.handles import Body, Joint, Site, SoftBody
from jaxsleep._edits.joints import get_joint, remove_joint, set_joint
from jaxsleep._edits.lifetime import is_valid, remove, spawn
from jaxsleep._edits.soft import get_soft_body, set_soft_body
from jaxsleep._events import detect_collisions, events
from jaxsleep._geometry.shapes import (
    Box,
    Capsule,
    Collider,
    Cone,
    ConvexHull,
    Cylinder,
    Ellipsoid,
    HeightField,
    Mesh,
    Plane,
    Sphere,
)
from jaxsleep._joints.kinds import BallJoint, DistanceJoint, FixedJoint, HingeJoint, Motor, SliderJoint
from jaxsleep._loading import load_model
from jaxsleep._models.coordinates import get_coordinates, set_control, set_coordinates
from jaxsleep._models.model import Model
from jaxsleep._profile import profile
from jaxsleep._queries.casts import cast_ray, cast_shape, overlap
from jaxsleep._queries.distance import distance
from jaxsleep._resize import resize
from jaxsleep._rollout import advance, rollout
from jaxsleep._scene import Scene
from jaxsleep._sites import get_site
from jaxsleep._state import State
from jaxsleep._status import FormatError, InvalidHandle, SimulationError, Status
from jaxsleep._step import step
from jaxsleep._storage.files import load, save
from jaxsleep._viewer.plot import plot_sleep
from jaxsleep._viewer.replay import show
from jaxsleep._weaving.shapes import Cloth, Rope, SoftSolid

__all__ = [
    "BallJoint",
    "Body",
    "Box",
    "Capacity",
    "Capsule",
    "Cloth",
    "Collider",
    "Cone",
    "ConvexHull",
    "Cylinder",
    "DistanceJoint",
    "Ellipsoid",
    "FixedJoint",
    "FormatError",
    "HeightField",
    "HingeJoint",
    "Hooks",
    "InvalidHandle",
    "Joint",
    "Mesh",
    "Model",
    "Motor",
    "Plane",
    "Rope",
    "Scene",
    "SimulationError",
    "Site",
    "Sleep",
    "SliderJoint",
    "SoftBody",
    "SoftSolid",
    "Sphere",
    "State",
    "Status",
    "add_collider",
    "advance",
    "apply_force",
    "apply_impulse",
    "cast_ray",
    "cast_shape",
    "check",
    "check_grad",
    "contact_force",
    "contacts",
    "detect_collisions",
    "distance",
    "distribute",
    "events",
    "get_body",
    "get_coordinates",
    "get_joint",
    "get_site",
    "get_soft_body",
    "is_valid",
    "load",
    "load_model",
    "move_and_slide",
    "overlap",
    "plot_sleep",
    "profile",
    "put_to_sleep",
    "remove",
    "remove_collider",
    "remove_joint",
    "replicate",
    "resize",
    "rollout",
    "save",
    "set_body",
    "set_collider",
    "set_control",
    "set_coordinates",
    "set_joint",
    "set_soft_body",
    "show",
    "spawn",
    "stages",
    "step",
    "wake_up",
    "where",
]
