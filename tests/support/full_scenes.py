"""Scenes that reach all parts of a native program."""

import numpy as np

import jaxsleep as js

FLOOR = js.Mesh([(-3, -3, 0), (3, -3, 0), (3, 3, 0), (-3, 3, 0)], [(0, 1, 2), (0, 2, 3)])
CUBE = js.Box((0.05, 0.05, 0.05))


def everything():
    """A hull on a mesh, both kinds of joint, and a cloth that may tear."""
    scene = js.Scene()
    scene.add_body(FLOOR, kind="static")
    scene.add_body(js.ConvexHull(np.random.default_rng(0).normal(size=(12, 3)) / 20), (0, 0, 0.15))
    scene.add_body(CUBE, [(0, 0, 0.35), (0.02, 0, 0.5)], velocity=(0, 0, -3))
    for y, reduced in ((1, True), (-1, False)):
        upper, lower = (scene.add_body(CUBE, (x, y, 0.2)) for x in (0.2, 0.4))
        scene.add_joint(js.HingeJoint(axis=(0, 1, 0)), None, upper, anchor=(0, y, 0.2), reduced=reduced)
        scene.add_joint(js.HingeJoint(axis=(0, 1, 0)), upper, lower, anchor=(0.3, y, 0.2), reduced=reduced)
    scene.add_soft_body(js.Cloth.sheet(0.2, (1, 0, 0.03), 4), tear_strain=0.3)
    return scene.build()


def robots():
    """Arms of six lengths, so that some share a group of lanes, with a tendon, a fluid and compliant contacts."""
    link = '<body pos="0.1 0 0"><joint axis="0 1 0" range="-50 50" damping="0.01"/><geom size="0.04"/>'
    arms = "".join(
        f'<body pos="0 {n} 0.1"><site name="a{n}"/>{link * n}<site name="b{n}" pos="0.1 0 0"/>{"</body>" * (n + 1)}'
        for n in range(1, 7)
    )
    tendon = '<tendon><spatial name="t" range="0 0.3"><site site="a2"/><site site="b2"/></spatial></tendon>'
    rest = f'<option density="10"/>{tendon}<actuator><general tendon="t" dyntype="filter"/></actuator>'
    floor = '<geom type="plane" size="1 1 1"/>'
    return js.load_model(f"<mujoco><worldbody>{floor}{arms}</worldbody>{rest}</mujoco>").build()


def warehouse(towers=250):
    """So many bodies move in one world that its islands are shared among threads. Some towers lean on others."""
    scene, random = js.Scene(), np.random.default_rng(0)
    scene.add_ground()
    spots = [
        (0.103 * (k % 10) + 0.2 * (k % 10 // 3), 0.3 * (k // 10), 0.0505 + 0.101 * i)
        for k in range(towers)
        for i in range(4)
    ]
    scene.add_body(CUBE, spots, velocity=random.normal(size=(len(spots), 3)) * (0.3, 0.1, 0))
    return scene.build()
