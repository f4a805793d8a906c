"""Scenes with every kind of shape. They share one size, one set of hulls and meshes and one compilation."""

import itertools

import numpy as np

import jaxsleep as js
from support.worlds import ALL_SHAPES, World

SLOTS, COLLIDERS, CONTACTS = 16, 192, 640


def grid(cells, half, height=lambda x, y: 0 * x):
    """The vertices and faces of a square of triangles."""
    x, y = np.meshgrid(*[np.linspace(-half, half, cells + 1)] * 2, indexing="ij")
    at = np.arange(x.size).reshape(x.shape)
    a, b, c, d = at[:-1, :-1], at[1:, :-1], at[1:, 1:], at[:-1, 1:]
    return np.stack([x, y, height(x, y)], -1).reshape(-1, 3), np.stack([a, b, c, a, c, d], -1).reshape(-1, 3)


def untidy(vertices, faces):
    """As an exporter might write it: no shared vertices, mixed windings, repeated faces, and some without area."""
    corners = vertices[faces]
    corners[::3] = corners[::3, ::-1]
    slivers = np.stack([corners[:9, 0], corners[:9, 1], corners[:9, :2].mean(1)], 1)
    corners = np.concatenate([corners, corners[:5], slivers, corners[:4, [0, 0, 1]]])
    return corners.reshape(-1, 3), np.arange(3 * len(corners)).reshape(-1, 3)


def prism(sides, radius, half_height):
    angles = 2 * np.pi * np.arange(sides) / sides
    return np.array([(radius * np.cos(a), radius * np.sin(a), z) for a in angles for z in (-half_height, half_height)])


SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)))
ROCK_POINTS = np.random.default_rng(0).normal(size=(40, 3)) * (0.08, 0.06, 0.04) + (0.02, 0, 0.01)
PRISM_POINTS = prism(6, 0.12, 0.06)
BRICK_POINTS = np.r_[SIGNS, SIGNS, SIGNS / 2] * (0.1, 0.15, 0.05) + (1, 2, 3)  # far from its origin
ROCK, PRISM, BRICK = map(js.ConvexHull, (ROCK_POINTS, PRISM_POINTS, BRICK_POINTS))
FLOOR = js.Mesh(*untidy(*grid(40, 3)))  # its triangles are 15 cm long
FIELD = js.HeightField(np.zeros((13, 13)), 0.5)
BOWL_TRIANGLES = grid(12, 1, lambda x, y: 0.4 * (abs(x) + y * y))
BOWL = js.Mesh(*BOWL_TRIANGLES)
RAMP = js.HeightField(0.1 * np.arange(5)[:, None] + 0.3 * np.arange(3)[None], (0.5, 1))

CYLINDER, CONE, ELLIPSOID = js.Cylinder(0.1, 0.15), js.Cone(0.12, 0.1), js.Ellipsoid((0.15, 0.12, 0.06))
LEGS = [js.Collider(js.Box((0.02, 0.02, 0.1)), (0.2 * x, 0.12 * y, -0.12)) for x, y, _ in SIGNS[::2]]
TABLE = [js.Collider(js.Box((0.25, 0.15, 0.02))), *LEGS]
SHAPES = (*ALL_SHAPES, CYLINDER, CONE, ELLIPSOID, ROCK, PRISM, BRICK, TABLE, FLOOR, FIELD, BOWL, RAMP)


class Yard(World):
    def __init__(self, ground=0.5, normal=(0, 0, 1), **settings):
        super().__init__(ground, normal, SLOTS, CONTACTS, SHAPES, **settings)

    def spare_colliders(self):
        return COLLIDERS - len(self.scene(0).build().colliders.kind)


def sizes_of(shape):
    return np.array([x for value in vars(shape).values() for x in np.ravel(value)], float)


POINTS = {ROCK: ROCK_POINTS, PRISM: PRISM_POINTS, BRICK: BRICK_POINTS}


def extent(shape, directions):
    """How far a convex shape reaches along each unit vector."""
    if isinstance(shape, js.ConvexHull):
        return (directions @ POINTS[shape].T).max(-1)
    size, around, up = sizes_of(shape), np.hypot(directions[..., 0], directions[..., 1]), directions[..., 2]
    return {
        js.Box: lambda: abs(directions) @ size,
        js.Sphere: lambda: size[0] + 0 * up,
        js.Capsule: lambda: size[0] + size[1] * abs(up),
        js.Cylinder: lambda: size[0] * around + size[1] * abs(up),
        js.Cone: lambda: np.maximum(size[1] * up, size[0] * around - size[1] * up),
        js.Ellipsoid: lambda: np.linalg.norm(directions * size, axis=-1),
    }[type(shape)]()


def widest_gap(gap, seed=0):
    """The maximum of a function of unit vectors, by brute force: many tries, and the best few refined at random."""
    random = np.random.default_rng(seed)

    def best(around, spread, tries):
        directions = (
            around[:, None] + spread * random.normal(size=(len(around), tries, 3)) * (np.arange(tries) > 0)[:, None]
        )
        directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
        return directions[np.arange(len(around)), gap(directions).argmax(1)]

    found = best(random.normal(size=(24, 3)), 0.7, 150)
    for spread in np.geomspace(0.2, 1e-5, 70):
        found = best(found, spread, 30)
    return gap(found).max()


CONVEX = {
    "box": js.Box((0.1, 0.15, 0.07)),
    "sphere": js.Sphere(0.1),
    "capsule": js.Capsule(0.06, 0.12),
    "cylinder": CYLINDER,
    "cone": CONE,
    "ellipsoid": ELLIPSOID,
    "rock": ROCK,
    "prism": PRISM,
}
GROUNDS = {"plane": (js.Plane(), 0), "box": (js.Box((3, 3, 0.5)), -0.5), "mesh": (FLOOR, 0), "field": (FIELD, 0)}


def on(ground, friction=0.5, **settings):
    """A yard whose slot 0 is this kind of ground, with its top at z = 0."""
    yard, (shape, height) = Yard(None, **settings), GROUNDS[ground]
    yard.add(shape, (0, 0, height), kind="static", friction=friction)
    return yard
