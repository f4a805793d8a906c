"""Scenes with every kind of shape. They share one size, one set of hulls and meshes and one compilation."""

import itertools

import numpy as np

import jaxsleep as js
from worlds import ALL_SHAPES, World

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
