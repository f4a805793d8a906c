"""Adapts a URDF tree to MuJoCo's compiler, so that it compiles as the URDF specification says."""

import difflib
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement

import numpy as np
from scipy.spatial.transform import Rotation

from jaxsleep._scene.models.meshes import read_surfaces
from jaxsleep._scene.models.optional import require_mujoco
from jaxsleep._scene.models.poses import pose
from jaxsleep._scene.models.unsupported import counted, named
from jaxsleep._scene.models.xml import location

# A moving link without mass or inertia gets these. They are small for a robot, yet float32 resolves them.
_DUMMY_MASS = 1e-3  # kg
_DUMMY_INERTIA = 1e-6  # kg m^2
_THINNEST = 1e-4  # of its largest moment of inertia; the least one that a link gets
_OVERLAP = 1e-3  # m; closed fingers overlap by less
_UNPAINTED = (0.75, 0.75, 0.75, 1)
_MOMENTS = "ixx", "ixy", "ixz", "ixy", "iyy", "iyz", "ixz", "iyz", "izz"
# The attributes of the elements in which one that is left out has a default.
_ATTRIBUTES = {
    "origin": ("xyz", "rpy"),
    "axis": ("xyz",),
    "limit": ("lower", "upper", "effort", "velocity"),
    "dynamics": ("damping", "friction"),
    "mimic": ("joint", "multiplier", "offset"),
    "mesh": ("filename", "scale"),
}
# These extensions ask for something physical, which the specification does not have.
_EXTENSIONS = "link/contact", "mujoco/*"
_READ_BY_MUJOCO = "compiler", "option", "size"


class UrdfExtras(NamedTuple):
    """Holds what a URDF file says that a compiled model has no place for."""

    speeds: dict[str, float]  # the velocity limit of each joint that has one
    visuals: list[tuple[str, str, Any, np.ndarray, Any]]  # a link, a kind of shape, its size or mesh, a pose, a colour


def check(robot: Element) -> None:
    """Raises an error if the tree still has xacro macros, or an attribute that was meant to be another."""
    macros = [element for element in robot.iter() if element.tag.startswith("xacro:")]
    read = robot.findall("link//") + robot.findall("joint//")
    macros += [element for element in read if re.search(r"\$[{(]", " ".join(element.attrib.values()))]
    if macros:
        raise ValueError(
            f"it is a xacro file, with a macro in {location(macros[0])}. Expand it first: `xacro in.xacro > out.urdf`."
        )
    for element in read:
        known = _ATTRIBUTES.get(element.tag, tuple(element.attrib))
        missing = [name for name in known if name not in element.attrib]
        for name in element.attrib.keys() - set(known):
            if missing and (element.tag in ("origin", "axis") or difflib.get_close_matches(name, missing, cutoff=0.8)):
                raise ValueError(
                    f"<{element.tag}> in {location(element)} has the attribute {name!r}, which URDF does not know. "
                    f"It takes {', '.join(known)}."
                )


def _numbers(parent: Element, path: str, attribute: str, default: Any) -> np.ndarray:
    """Reads as many numbers as the default has, from the first element at a path."""
    element = parent.find(path)
    if element is None or attribute not in element.attrib:
        return np.array(default, float)
    try:
        return np.array(element.attrib[attribute].split(), float).reshape(np.shape(default))
    except ValueError:
        wanted = counted("number", np.size(default))[0]
        raise ValueError(f"{attribute} of <{element.tag}> in {location(element)} must be {wanted}") from None


def _complete_limits(robot: Element) -> tuple[dict[str, float], list[str]]:
    """Writes out the bound of 0 that a limit leaves out. Returns the velocity limits, and the joints with no range."""
    speeds, unbounded = {}, []
    for joint in robot.findall("joint[limit]"):
        lower, upper, speed = (float(_numbers(joint, "limit", key, 0)) for key in ("lower", "upper", "velocity"))
        if joint.get("type") in ("revolute", "prismatic"):
            joint.findall("limit")[0].attrib.update(lower=repr(lower), upper=repr(upper))
            unbounded += [joint.get("name", "")] * (lower >= upper)
        if speed > 0:
            speeds[joint.get("name", "")] = speed
    return speeds, unbounded


def _repair_inertias(robot: Element) -> list[str]:
    """Makes each inertia tensor one that a body can have, and returns the links whose tensor was impossible."""
    impossible = []
    for link in robot.findall("link"):
        if (element := link.find("inertial/inertia")) is None:
            continue
        tensor = np.array([_numbers(link, "inertial/inertia", name, 0) for name in _MOMENTS]).reshape(3, 3)
        if not tensor.any() or not np.isfinite(tensor).all():
            continue
        (least, middle, most), axes = np.linalg.eigh(tensor)
        if least > 1e-14 and least + middle >= most:
            continue
        if least < -_THINNEST * most or least + middle < most * (1 - _THINNEST):
            moments = np.full(3, np.abs([least, middle, most]).mean())
            impossible.append(link.get("name", ""))
        else:  # a rod or a plate, up to rounding
            moments = np.array([max(least, 0) + 2 * _THINNEST * most, middle, most])
        element.attrib.update(
            zip(_MOMENTS, map(repr, (axes * moments.clip(1e-13) @ axes.T).ravel().tolist()), strict=True)
        )
    return impossible


def _visuals(robot: Element, find: Callable[[Element], Path]) -> tuple[list[Any], list[str]]:
    """Reads the <visual> elements. Also returns the meshes that could not be read."""
    materials = {x.get("name"): _numbers(x, "color", "rgba", _UNPAINTED) for x in robot.findall(".//material[color]")}
    visuals, unread, meshes = list[Any](), [], dict[Any, Any]()
    for link, visual in [(x, y) for x in robot.findall("link") for y in x.findall("visual")]:
        turn = Rotation.from_euler("xyz", _numbers(visual, "origin", "rpy", (0, 0, 0))).as_quat(scalar_first=True)
        name, place = link.get("name", ""), pose(_numbers(visual, "origin", "xyz", (0, 0, 0)), turn)
        shared = next((materials.get(x.get("name"), _UNPAINTED) for x in visual.findall("material")), _UNPAINTED)
        colour = _numbers(visual, "material/color", "rgba", shared)
        for shape in visual.findall("geometry/*"):
            if shape.tag != "mesh":
                radius, length = (_numbers(shape, ".", key, 0) for key in ("radius", "length"))
                size = _numbers(shape, ".", "size", (0, 0, 0)) / 2 if shape.tag == "box" else (radius, length / 2, 0)
                visuals.append((name, shape.tag.upper(), size, place, colour))
                continue
            scale = _numbers(shape, ".", "scale", (1, 1, 1))
            try:
                if (key := (find(shape), *scale)) not in meshes:
                    order = slice(None, None, 1 if scale.prod() > 0 else -1)  # a mirror turns the faces inside out
                    meshes[key] = [((x * scale, faces[:, order]), own) for x, faces, own in read_surfaces(key[0])]
                visuals += [(name, "MESH", mesh, place, colour if own is None else own) for mesh, own in meshes[key]]
            except (FileNotFoundError, ValueError):
                unread.append(shape.get("filename", ""))
    return visuals, unread


def adapt(robot: Element, find: Callable[[Element], Path]) -> tuple[UrdfExtras, list[str]]:
    """Edits the tree so that each link becomes a body with the link's name, colour and own mass.

    `find` locates the file of a <mesh>. It returns what the compiler will drop, and remarks for the user.
    """
    if not (links := robot.findall("link")):
        raise ValueError("its <robot> has no <link>")
    (speeds, unbounded), impossible, (visuals, unread) = (
        _complete_limits(robot),
        _repair_inertias(robot),
        _visuals(robot, find),
    )
    extensions = Counter(x.tag for path in _EXTENSIONS for x in robot.findall(path) if x.tag not in _READ_BY_MUJOCO)
    remarks = [
        *named("empty ranges of joints, which move freely instead", unbounded),
        *named("impossible moments of inertia, which are averaged", impossible),
        *named("visual meshes that do not exist or cannot be read", unread),
        *(f"{x}, which URDF does not have" for tag, n in extensions.items() for x in counted(f"<{tag}> element", n)),
    ]
    extension = next(iter(robot.findall("mujoco")), None)
    extension = SubElement(robot, "mujoco") if extension is None else extension
    for compiler in extension.findall("compiler") or [SubElement(extension, "compiler")]:
        compiler.attrib = (
            {"inertiafromgeom": "false"} | compiler.attrib | {"fusestatic": "false", "discardvisual": "true"}
        )
    for link in links:
        # MuJoCo paints a collision shape like the last visual before it. The first one is usually the main one.
        link[:] = link.findall("visual")[::-1] + [child for child in link if child.tag != "visual"]
    # MuJoCo floats only children of the world. A root link is at the origin, so the world can stand in for it.
    children = {child.get("link") for child in robot.findall("joint/child")}
    roots = {link.get("name") for link in links} - children
    for parent in robot.findall("joint[@type='floating']/parent"):
        if parent.get("link") in roots:
            parent.set("link", "world")
            if robot.find("link[@name='world']") is None:
                SubElement(robot, "link", name="world")
    return UrdfExtras(speeds, visuals), remarks


def compiled(spec: Any) -> tuple[Any, list[str]]:
    """Compiles the model, and gives mass to the moving links that lack it. Also returns a phrase for those."""
    massless = list[str]()
    while True:
        try:
            model = spec.compile()
            break
        except ValueError as error:
            found = re.search(r"mass and inertia of moving.*Element name '(.*)', id", str(error), re.S)
            if found is None or found[1] in massless:
                raise
            massless.append(found[1])
            body = spec.body(found[1])
            if not body.explicitinertial:
                body.explicitinertial, body.ipos = True, [0, 0, 0]
            body.mass, body.inertia = body.mass or _DUMMY_MASS, [0, 0, 0]
            body.fullinertia = [_DUMMY_INERTIA] * 3 + [0] * 3
    phrase = f"moving links without mass or inertia, which get {_DUMMY_MASS:g} kg or {_DUMMY_INERTIA:g} kg m^2"
    return model, named(phrase, massless)


def overlapping_links(model: Any) -> list[tuple[int, int]]:
    """Returns the pairs of links that overlap with all joints at zero, as the hulls of a hip and a thigh often do."""
    mujoco = require_mujoco()
    mujoco.mj_fwdPosition(model, data := mujoco.MjData(model))
    return [(int(a), int(b)) for a, b in model.geom_bodyid[data.contact.geom[data.contact.dist < -_OVERLAP]]]
