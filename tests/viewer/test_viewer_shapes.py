"""Replays of compounds, hulls, meshes and sensors, judged by the triangles in the saved file. Nothing here steps."""

from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pytest
from pytest import approx
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import jaxsleep as js
from jaxsleep._geometry.kinds import SHAPE_TYPES
from jaxsleep._viewer.meshes import support_mesh
from support.replays import Player, frames_of, stacked
from support.shape_scenes import (
    BOWL,
    BOWL_TRIANGLES,
    BRICK,
    CONE,
    CYLINDER,
    ELLIPSOID,
    FIELD,
    ROCK,
    ROCK_POINTS,
    SIGNS,
    TABLE,
    grid,
)
from support.worlds import turn

RULER = (0, 0, 1)  # where each scene has a capsule of radius 0.1, which gives away the replay's origin and scale


class Drawn(NamedTuple):
    points: np.ndarray  # the corners of its faces, in metres
    color: tuple
    node: dict


def scene_with(*bodies, **settings):
    """Each body is a shape, a position and keywords. They get the slots from 1 on."""
    scene = js.Scene(**settings)
    scene.add_body(js.Capsule(0.1, 0.01), RULER)
    for shape, position, keywords in bodies:
        scene.add_body(shape, position, **keywords)
    return scene.build()


class Picture(Player):
    def __init__(self, state, frames=None):
        super().__init__(js.show(state, frames)._page)

    def array(self, stored, columns=3):
        return np.frombuffer(self.buffers[stored["__binary_index"]], stored["dtype"]).reshape(-1, columns)

    def metres(self, points):
        (ruler,) = self.instances(mesh="tube")
        return (points - ruler[:3]) * 0.1 / ruler[3] + RULER

    def solids(self, time=0):
        """All that is drawn, but for the ruler and for stripes, which are boxes darker than any body."""
        found = []
        for name, node in self.nodes("BatchedMeshesMessage", time).items():
            corners = self.array(node["vertices"])[self.array(node["faces"]).ravel()]
            for row in self.instances(time, name):
                points = Rotation.from_quat(row[6:10], scalar_first=True).apply(corners * row[3:6]) + row[:3]
                if "/box " not in name or row[10:].max() > 90:
                    found.append(Drawn(self.metres(points), tuple(row[10:]), node))
        return [x for x in found if np.linalg.norm(x.points - RULER, axis=1).max() > 0.12]

    def centres(self, time=0):
        return in_order([(x.points.min(0) + x.points.max(0)) / 2 for x in self.solids(time)])


def in_order(points):
    return np.array(sorted(np.round(points, 3).tolist()))


def timed(states):
    """Frames that are one second apart."""
    return frames_of(states).replace(time=np.arange(len(states), dtype="float32"))


def hull_gauge(points):
    planes = ConvexHull(points).equations
    return lambda p: 1 + (p @ planes[:, :3].T + planes[:, 3]).max(1) / 0.1


def across(p):
    return np.hypot(p[:, 0], p[:, 1])


@pytest.mark.parametrize(
    ("shape", "gauge", "volume"),
    [
        (CYLINDER, lambda p: np.maximum(across(p) / 0.1, abs(p[:, 2]) / 0.15), np.pi * 0.1**2 * 0.3),
        (CONE, lambda p: np.maximum(across(p) / 0.06 + p[:, 2] / 0.1, -p[:, 2] / 0.1), np.pi * 0.12**2 * 0.2 / 3),
        (ELLIPSOID, lambda p: np.linalg.norm(p / (0.15, 0.12, 0.06), axis=1), 4 / 3 * np.pi * 0.15 * 0.12 * 0.06),
        (ROCK, hull_gauge(ROCK_POINTS), ConvexHull(ROCK_POINTS).volume),
        (BOWL, lambda p: 1 + p[:, 2] - 0.4 * (abs(p[:, 0]) + p[:, 1] ** 2), ConvexHull(BOWL_TRIANGLES[0]).volume),
    ],
    ids=["cylinder", "cone", "ellipsoid", "hull", "mesh"],
)
def test_vertices_lie_on_the_surface_at_the_world_pose_of_the_part(shape, gauge, volume):
    """A gauge is 1 on the surface. Facets of 15 degrees lose up to 3% of a round volume."""
    inner, outer = Rotation.from_rotvec((0.3, -1, 0.5)), Rotation.from_rotvec((1.2, 0.4, -0.7))
    part = js.Collider(shape, (0.3, -0.2, 0.1), inner.as_quat(scalar_first=True))
    state = scene_with(([part], (1, 2, 0), {"orientation": outer.as_quat(scalar_first=True), "kind": "kinematic"}))
    (drawn,) = Picture(state).solids()
    local = inner.inv().apply(outer.inv().apply(drawn.points - (1, 2, 0)) - (0.3, -0.2, 0.1))
    assert gauge(local) == approx(1, abs=1e-3)
    assert ConvexHull(local).volume == approx(volume, rel=0.03)
    assert drawn.node["side"] == ("double" if shape is BOWL else "front")


@pytest.mark.parametrize(
    ("public", "volume"), [(js.Cone, 2 / 3 * np.pi), (js.Cylinder, 2 * np.pi), (js.Ellipsoid, 4 / 3 * np.pi)]
)
def test_mesh_of_a_support_function_is_closed_faces_outwards_and_has_the_volume_at_unit_size(public, volume):
    """The mesh is inscribed, and facets of 15 degrees lose up to 3% of a round volume."""
    vertices, faces, _ = support_mesh(next(shape for shape in SHAPE_TYPES if shape.public is public))
    edges = list(zip(faces.ravel().tolist(), np.roll(faces, -1, 1).ravel().tolist(), strict=True))
    assert len(set(edges)) == len(edges) and set(edges) == {(end, start) for start, end in edges}
    # The origin is inside, so the tetrahedron from it to each outward face has a positive volume.
    tetrahedra = np.linalg.det(vertices[faces].astype(float)) / 6
    assert tetrahedra.min() > 0 and 0.97 * volume < tetrahedra.sum() < volume
    assert np.r_[vertices.min(0), vertices.max(0)] == approx([-1, -1, -1, 1, 1, 1], abs=1e-4)


def test_parts_come_go_and_pass_to_other_bodies():
    states = [scene_with((TABLE, (1, 0, 0), {"orientation": turn("z", 90)}), (CONE, (2, 0, 0), {}))]
    states.append(js.remove_collider(states[-1], (1, 0)))
    states.append(js.remove_collider(states[-1], (1, 1)))
    states.append(js.add_collider(states[-1], 2, js.Box((0.1, 0.1, 0.1)), (0, 0, 0.5))[0])  # in that leg's row
    states.append(js.remove(states[-1], 1))
    picture = Picture(states[-1], timed(states))
    top, cone, box = (1, 0, 0), (2, 0, 0), (2, 0, 0.5)
    legs = [(1 - 0.12 * y, 0.2 * x, -0.12) for x, y, _ in SIGNS[::2]]
    expected = [top, *legs, cone], [*legs, cone], [*legs[1:], cone], [*legs[1:], cone, box], [cone, box]
    for time, centres in enumerate(expected):
        assert picture.centres(time) == approx(in_order(centres), abs=2e-3)


def test_tints_labels_and_counts_belong_to_bodies():
    state = scene_with((TABLE, (1, 0, 0), {"name": "table", "awake": False}), (BRICK, (1, -2, -3), {"name": "brick"}))
    picture = Picture(state)
    assert np.unique([x.color for x in picture.solids()], axis=0, return_counts=True)[1].tolist() == [5, 1]
    assert picture.captions[0][1] == "2 of 3 awake"
    labels = {x["text"]: picture.metres(np.array(x["position"])) for x in picture.nodes("LabelMessage").values()}
    for name, top in ("table", (1, 0, 0.02)), ("brick", (2, 0, 0.05)):  # the brick is (1, 2, 3) from its origin
        assert labels[name] == approx(top, abs=0.02) and labels[name][2] > top[2]
    figure = js.plot_sleep(timed([state] * 2))
    plt.close(figure)
    assert [label.get_text() for label in figure.axes[1].get_yticklabels()] == ["0", "table", "brick"]


def test_a_part_is_translucent_while_it_is_a_sensor():
    state = scene_with(([js.Collider(CONE), js.Collider(ROCK, (1, 0, 0), sensor=True)], (0, 0, 0), {}))
    solid = state.replace(colliders=state.colliders.replace(sensor=np.zeros_like(state.colliders.sensor)))
    picture = Picture(state, timed([state, solid]))
    for time, expected in enumerate([[False, True], [False, False]]):
        solids = sorted(picture.solids(time), key=lambda x: x.points[:, 0].mean())
        assert [(x.node["opacity"] or 1) < 0.5 for x in solids] == expected


def test_a_plane_that_is_a_part_has_the_pose_of_that_part():
    walls = [js.Collider(js.Plane()), js.Collider(js.Plane(), (-1, 0, 0), turn("y", 90))]
    picture = Picture(scene_with((walls, (0, 0, -2), {"kind": "static", "orientation": turn("z", 90)})))
    grids = picture.nodes("GridMessage").values()
    for drawn, normal, offset in zip(grids, [(0, 0, 1), (0, 1, 0)], [-2, -1], strict=True):
        assert Rotation.from_quat(drawn["wxyz"], scalar_first=True).apply((0, 0, 1)) == approx(normal, abs=1e-6)
        assert picture.metres(np.array(drawn["position"])) @ normal == approx(offset, abs=1e-5)


def test_a_mesh_is_stored_and_drawn_once_however_it_moves():
    state = scene_with((js.Mesh(*grid(30, 3)), (0, 0, 0), {"kind": "kinematic"}))
    frames, heights = timed([state] * 16), np.r_[np.zeros(8), 1, 2, 2, 2, 3, 4, 4, 4] / -10
    frames.position[:, 1, 2], frames.position[1:, 0, 0] = heights, np.arange(15) / 1000
    picture = Picture(state, frames)
    faces = [len(picture.array(x["faces"])) for x in picture.nodes("BatchedMeshesMessage").values()]
    assert faces.count(2 * 30**2) == 1
    assert [len(buffer) for buffer in picture.buffers].count(2 * 30**2 * 3 * 4) == 1
    for time, height in enumerate(heights):
        (mesh,) = (x for x in picture.solids(time) if len(x.points) == 3 * 2 * 30**2)
        assert mesh.points[:, 2] == approx(height, abs=1e-5)


def test_many_copies_of_a_hull_at_rest_are_not_stored_again_because_one_moves():
    state = scene_with((BRICK, np.c_[np.arange(50), np.zeros((50, 2))], {}))
    frames = timed([state] * 32)
    frames.position[:, 1, 2] = np.arange(32)
    picture = Picture(state, frames)
    updates = [message.get("updates", {}) for _, message in picture.messages]
    assert sum(len(picture.array(x["batched_positions"])) for x in updates if "batched_positions" in x) < 50 + 2 * 32
    assert len(picture.solids(31)) == 50


@pytest.mark.parametrize("kind", ["static", "kinematic"])
def test_terrain_is_framed_like_a_floor(kind):
    """The valley is 100 m wide and its sides rise by a tenth, so the box around it holds the body and the camera."""
    valley = js.HeightField(0.1 * abs(np.arange(-50, 51))[:, None] + np.zeros((1, 101)), 1)
    picture = Picture(scene_with((valley, (0, 0, 0), {"kind": kind})))
    floor = Picture(scene_with((js.Plane(), (0, 0, 0), {})))
    assert picture.instances(mesh="tube") == approx(floor.instances(mesh="tube"), abs=1e-4)
    (terrain,) = picture.solids()
    assert terrain.node["opacity"] is None
    assert terrain.points[:, 2] == approx(0.1 * abs(terrain.points[:, 0]), abs=1e-3)


def test_a_mesh_is_glass_if_its_triangles_hide_the_bodies():
    """The camera looks down, so a wide roof is in its way and a floor is not."""
    solids = Picture(scene_with((FIELD, [(0, 0, 0.8), (0, 0, 1.2)], {}))).solids()
    assert {round(x.points[0, 2], 2): x.node["opacity"] is not None for x in solids} == {0.8: False, 1.2: True}


def test_world_picks_the_parts_of_its_own_and_a_broken_body_loses_all_of_them():
    state = scene_with((TABLE, (1, 0, 0), {}))
    position = np.array(state.bodies.position)
    position[1, 0] = np.inf
    batch = stacked([state, state.replace(bodies=state.bodies.replace(position=position))])
    assert [len(Player(js.show(batch, world=world)._page).instances(mesh="box")) for world in (0, 1)] == [5, 0]


def test_state_and_frames_with_different_shapes_are_refused():
    rock, brick, table = (scene_with((shape, (1, 0, 0), {})) for shape in (ROCK, BRICK, TABLE))
    with pytest.raises(ValueError, match="different shapes"):
        js.show(rock, timed([brick]))
    with pytest.raises(ValueError, match="has 6 colliders"):
        js.show(table, timed([brick]))


def test_joints_are_lines_that_follow_their_bodies_until_they_are_removed():
    scene = js.Scene()
    scene.add_body(js.Capsule(0.1, 0.01), RULER)
    bob = scene.add_body(js.Box((0.1, 0.1, 0.1)), (1, 0, 0))
    scene.add_joint(js.DistanceJoint(), None, bob, anchor=(1, 0, 2), child_anchor=(1, 0, 0.1))
    state = scene.build()
    turned = state.bodies.replace(orientation=np.float32([(1, 0, 0, 0), turn("y", 90)]))
    picture = Picture(state, timed([state, state.replace(bodies=turned), js.remove_joint(state, 0)]))

    def lines(time):
        (node,) = picture.nodes("LineSegmentsMessage", time).values()
        ends = picture.metres(picture.array(node["points"])).reshape(-1, 2, 3)
        return ends[np.ptp(ends, axis=1).any(1)]

    for time, knot in enumerate([(1, 0, 0.1), (1.1, 0, 0)]):
        assert lines(time) == approx(np.array([[(1, 0, 2), knot], [knot, (1, 0, 0)]]), abs=1e-3)
    assert len(lines(2)) == 0


def test_model_is_drawn_with_its_visual_meshes_and_sites_and_without_its_hidden_colliders(tmp_path):
    scene = js.Scene()
    scene.add_body(js.Capsule(0.1, 0.01), RULER)
    scene.add_model("""<mujoco><asset><mesh name="m" vertex="0 0 0 1 0 0 0 1 0 0 0 1"/></asset><worldbody>
    <body pos="2 0 0" euler="0 0 90"><freejoint/><geom type="box" size="0.5 0.5 0.5" group="3"/>
    <geom type="mesh" mesh="m" contype="0" conaffinity="0" rgba="1 0 0 1"/>
    <site type="box" pos="0.5 0 0" size="0.05 0.05 0.05"/></body>
    </worldbody></mujoco>""")
    js.save(scene.build(), tmp_path / "model")
    site, mesh = sorted(Picture(js.load(tmp_path / "model")).solids(), key=lambda x: np.ptp(x.points[:, 2]))
    assert np.unique(mesh.points.round(3), axis=0).tolist() == [[1, 0, 0], [2, 0, 0], [2, 0, 1], [2, 1, 0]]
    assert mesh.color[0] > 2 * mesh.color[1]
    assert abs(site.points - (2, 0.5, 0)) == approx(0.05, abs=4e-3)
