"""Rigid-body physics in JAX, in which resting things cost nothing."""

from jaxsleep import stages
from jaxsleep._base.config import Capacity, Hooks, Sleep
from jaxsleep._base.status import FormatError, InvalidHandle, SimulationError, Status
from jaxsleep._edits.bodies import apply_force, apply_impulse, get_body, put_to_sleep, set_body, wake_up
from jaxsleep._edits.colliders import add_collider, remove_collider, set_collider
from jaxsleep._edits.joints.api import get_joint, remove_joint, set_joint
from jaxsleep._edits.lifetime import is_valid, remove, spawn
from jaxsleep._edits.soft.api import get_soft_body, set_soft_body
from jaxsleep._geometry.shapes.box import Box
from jaxsleep._geometry.shapes.capsule import Capsule
from jaxsleep._geometry.shapes.compound import Collider
from jaxsleep._geometry.shapes.cone import Cone
from jaxsleep._geometry.shapes.cylinder import Cylinder
from jaxsleep._geometry.shapes.ellipsoid import Ellipsoid
from jaxsleep._geometry.shapes.plane import Plane
from jaxsleep._geometry.shapes.polytopes import ConvexHull, HeightField, Mesh
from jaxsleep._geometry.shapes.sphere import Sphere
from jaxsleep._joints.types import BallJoint, DistanceJoint, FixedJoint, HingeJoint, Motor, SliderJoint
from jaxsleep._pipeline.rollout import advance, rollout
from jaxsleep._pipeline.step import step
from jaxsleep._queries.casts import cast_ray, cast_shape, overlap
from jaxsleep._queries.character import move_and_slide
from jaxsleep._queries.contacts import contact_force, contacts
from jaxsleep._queries.distance import distance
from jaxsleep._queries.events import detect_collisions, events
from jaxsleep._queries.sites import get_site
from jaxsleep._scene.load_model import load_model
from jaxsleep._scene.models.controls import get_actuators, set_actuators, set_control
from jaxsleep._scene.models.coordinates import get_coordinates, set_coordinates
from jaxsleep._scene.models.model import Model
from jaxsleep._scene.resize import resize
from jaxsleep._scene.scene import Scene
from jaxsleep._scene.soft.shapes import Cloth, Rope, SoftSolid
from jaxsleep._sensors.api import get_sensor, get_sensors
from jaxsleep._state.batch import replicate, where
from jaxsleep._state.devices import distribute
from jaxsleep._state.handles import Body, Joint, Site, SoftBody
from jaxsleep._state.state import State
from jaxsleep._storage.files import load, save
from jaxsleep._tools.check_grad import check_grad
from jaxsleep._tools.diagnostics import check
from jaxsleep._tools.profile import profile
from jaxsleep._viewer.plot import plot_sleep
from jaxsleep._viewer.replay import show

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
    "get_actuators",
    "get_body",
    "get_coordinates",
    "get_joint",
    "get_sensor",
    "get_sensors",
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
    "set_actuators",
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
