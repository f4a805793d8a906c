"""Adapts a URDF tree to MuJoCo's compiler, and lists what that compiler silently ignores."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any
from xml.etree.ElementTree import Element, SubElement

from jaxsleep._scene.models.unsupported import counted, named
from jaxsleep._scene.models.xml import location

# A moving link without mass or inertia gets these. They are small for a robot, yet float32 resolves them.
_DUMMY_MASS = 1e-3  # kg
_DUMMY_INERTIA = 1e-6  # kg m^2

# MuJoCo reads only these children of each element.
_READ = {
    "robot": {"link", "joint", "material", "mujoco"},
    "link": {"inertial", "visual", "collision"},
    "inertial": {"origin", "mass", "inertia"},
    "visual": {"origin", "geometry", "material"},
    "collision": {"origin", "geometry"},
    "material": {"color"},
    "joint": {"origin", "parent", "child", "axis", "limit", "dynamics", "mimic"},
    "mujoco": {"compiler", "option", "size"},
}


def check_expanded(robot: Element) -> None:
    """Raises an error if the tree still has xacro macros."""
    macros = [element for element in robot.iter() if element.tag.startswith("xacro:")]
    read = robot.findall("link//") + robot.findall("joint//")
    macros += [element for element in read if re.search(r"\$[{(]", " ".join(element.attrib.values()))]
    if macros:
        raise ValueError(
            f"it is a xacro file, with a macro in {location(macros[0])}. Expand it first: `xacro in.xacro > out.urdf`."
        )


def _unread(parent: Element) -> Iterator[str]:
    for child in parent:
        if child.tag not in _READ[parent.tag]:
            yield f"<mujoco><{child.tag}>" if parent.tag == "mujoco" else f"<{child.tag}>"
        elif child.tag in _READ:
            yield from _unread(child)


def _shape(part: Element) -> list[tuple[str, dict[str, list[str]]]]:
    elements = part.findall("origin") + part.findall("geometry/")
    return [(element.tag, {key: value.split() for key, value in element.items()}) for element in elements]


def _number(joint: Element, tag: str, attribute: str) -> float:
    try:
        return next((float(element.get(attribute, 0)) for element in joint.findall(tag)), 0.0)
    except ValueError:
        return 0.0  # MuJoCo reports it, if it reads it


def dropped(robot: Element) -> list[str]:
    """Returns phrases for the parts of the file that the compiled model will lack."""
    phrases = [phrase for tag, n in Counter(_unread(robot)).items() for phrase in counted(f"{tag} element", n)]
    with_own_visuals = [
        link.get("name", "")
        for link in robot.findall("link")
        if any(_shape(visual) not in map(_shape, link.findall("collision")) for visual in link.findall("visual"))
    ]
    joints = {joint.get("name", ""): joint for joint in robot.findall("joint") if joint.get("type") != "fixed"}
    limited = [name for name, joint in joints.items() if _number(joint, "limit", "velocity")]
    unbounded = [
        name
        for name, joint in joints.items()
        if joint.get("type") in ("revolute", "prismatic")
        and joint.find("limit") is not None
        and _number(joint, "limit", "lower") >= _number(joint, "limit", "upper")
    ]
    extensions = [
        key
        for tag, read in (("dynamics", ("damping", "friction")), ("limit", ("lower", "upper", "effort", "velocity")))
        for element in robot.findall(f"joint/{tag}")
        for key in element.attrib
        if key not in read
    ]
    return [
        *phrases,
        *named("visual geometry of links", with_own_visuals),
        *named("velocity limits of joints", limited),
        *named("empty ranges of joints, which move freely instead", unbounded),
        *named("joint attributes", extensions),
    ]


def adapt(robot: Element) -> None:
    """Edits the tree so that each link becomes a body with the link's name and colour."""
    if not (links := robot.findall("link")):
        raise ValueError("its <robot> has no <link>")
    extension = next(iter(robot.findall("mujoco")), None)
    extension = SubElement(robot, "mujoco") if extension is None else extension
    for compiler in extension.findall("compiler") or [SubElement(extension, "compiler")]:
        compiler.attrib.update(fusestatic="false", discardvisual="true")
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


def compiled(spec: Any) -> tuple[Any, list[str]]:
    """Compiles the model, repairing the unphysical inertias that URDF allows, and returns phrases for the repairs."""
    massless, impossible = list[str](), list[str]()
    while True:
        try:
            model = spec.compile()
            break
        except ValueError as error:
            found = re.search(r"(mass and inertia of moving|A \+ B >= C).*Element name '(.*)', id", str(error), re.S)
            if found is None or found[2] in massless:
                raise
            if found[1] == "A + B >= C":
                spec.compiler.balanceinertia = True
                impossible.append(found[2])
                continue
            massless.append(found[2])
            body = spec.body(found[2])
            if not body.explicitinertial:
                body.explicitinertial, body.ipos = True, [0, 0, 0]
            body.mass, body.inertia = body.mass or _DUMMY_MASS, [0, 0, 0]
            body.fullinertia = [_DUMMY_INERTIA] * 3 + [0] * 3
    return model, [
        *named(
            f"moving links without mass or inertia, which get {_DUMMY_MASS:g} kg or {_DUMMY_INERTIA:g} kg m^2", massless
        ),
        *(f"impossible moments of inertia, which are averaged (first in link {name!r})" for name in impossible),
    ]
