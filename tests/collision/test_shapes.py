"""Convex shapes, meshes and height fields in motion."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import jaxsleep as js
from support.shape_scenes import (
    BOWL,
    BRICK,
    BRICK_POINTS,
    CONE,
    CONVEX,
    CYLINDER,
    ELLIPSOID,
    FIELD,
    FLOOR,
    GROUNDS,
    PRISM,
    RAMP,
    ROCK,
    ROCK_POINTS,
    TABLE,
    Yard,
    extent,
    on,
)
from support.worlds import (
    CUBE,
    NO_SLEEP,
    G,
    awake,
    history,
    poses,
    position,
    run,
    same_bits,
    stack,
    turn,
    velocity,
    world_at,
)

pytestmark = pytest.mark.xdist_group("yard")

UP = np.array([0.0, 0, 1])


def spot(i):
    return np.array([0.83 * (i % 4) - 1.3, 0.77 * (i // 4) - 1.1, 0])


def lowest(state, slot, shape):
    down = Rotation.from_quat(np.asarray(state.bodies.orientation)[slot], scalar_first=True).inv().apply(-UP)
    return position(state, slot)[2] - extent(shape, down)


@pytest.mark.parametrize("ground", GROUNDS)
def test_each_shape_rests_at_its_geometric_height_and_sleeps(ground):
    upright, lying = turn("x", 0), turn("x", 90)
    cases = [(CUBE, upright, 0.1), (js.Sphere(0.1), upright, 0.1), (js.Capsule(0.05, 0.1), lying, 0.05)]
    cases += [(CYLINDER, upright, 0.15), (CYLINDER, lying, 0.1), (CONE, upright, 0.1), (ELLIPSOID, upright, 0.06)]
    cases += [(PRISM, upright, 0.06), (PRISM, lying, 0.12 * np.sin(np.pi / 3)), (TABLE, upright, 0.22)]
    yard = on(ground)
    for i, (shape, orientation, height) in enumerate(cases):
        yard.add(shape, spot(i) + UP * (height + 0.3), orientation=orientation)
    brick = yard.add(BRICK, spot(10) + UP * 0.3 - (1, 2, 3))
    state = run(yard.build(), 2)
    assert position(state, slice(1, 11))[:, 2] == approx([height for *_, height in cases], abs=5e-4)
    assert position(state, slice(1, 11))[:, :2] == approx(np.array([spot(i)[:2] for i in range(10)]), abs=5e-3)
    assert position(state, brick)[2] == approx(0.05 - 3, abs=2e-3)
    assert (awake(state), state.status) == (set(), 0)


@pytest.mark.parametrize("ground", GROUNDS)
@settings(max_examples=4)
@given(seed=st.integers(0, 2**31))
def test_tumbling_shapes_end_on_the_ground_and_never_gain_energy(ground, seed):
    random, yard = np.random.default_rng(seed), on(ground)
    for i, shape in enumerate(CONVEX.values()):
        motion = {"orientation": random.normal(size=4), "angular_velocity": 2 * random.normal(size=3)}
        yard.add(shape, spot(i) * 0.8 + UP * 0.5, angular_damping=2, **motion)
    state, frames = history(yard.build(), 960, 8)
    assert frames["position"][20:, 1:9, 2].max() < 0.5
    assert [lowest(state, i + 1, shape) for i, shape in enumerate(CONVEX.values())] == approx([0] * 8, abs=1e-3)


@pytest.mark.parametrize("ground", GROUNDS)
@pytest.mark.parametrize(("shape", "inertia"), [(CYLINDER, 1 / 2), (js.Ellipsoid((0.1, 0.1, 0.2)), 2 / 5)])
def test_round_shape_rolls_down_a_slope_as_its_inertia_predicts(ground, shape, inertia):
    yard = on(ground, gravity=G * np.array([0.5, 0, -(0.75**0.5)]))
    yard.add(shape, (-1, 0.03, 0.1), orientation=turn("x", 90))
    state = run(yard.build(), 1)
    assert velocity(state, 1) == approx([G * 0.5 / (1 + inertia), 0, 0], abs=0.02)


@pytest.mark.parametrize("ground", ["plane", "mesh"])
def test_rocking_gains_no_energy_and_has_the_period_of_a_rolling_pendulum(ground):
    yard, radii = on(ground, friction=1, sleep=NO_SLEEP), np.array([(0.055, 0.04, 0.02), (0.1, 0.1, 0.012)])
    a, _, c = radii.T
    rolling = {"angular_velocity": (0, 0.5, 0), "velocity": 0.5 * c[:, None] * (1, 0, 0)}
    yard.add(js.Ellipsoid(radii), [spot(i) + UP * c[i] for i in range(2)], **rolling)
    spin = history(yard.build(), 480)[1]["angular_velocity"][:, 1:3, 1]
    rate = np.sqrt(G * (a * a / c - c) / ((a * a + c * c) / 5 + c * c))
    assert abs(spin).max() < 0.505
    assert (np.diff(np.sign(spin), axis=0) != 0).sum(0) == approx(2 * rate / np.pi, rel=0.06)


def test_can_that_wobbles_on_its_rim_settles():
    yard = Yard()
    yard.add(js.Cylinder(0.03, 0.05), (0, 0, 0.06), orientation=turn("x", 15), velocity=(0.1, 0, 0), angular_damping=3)
    state = run(js.set_body(yard.build(), 1, angular_velocity=(0, 2, 3)), 8)
    assert not awake(state) and position(state, 1)[2] == approx(0.05, abs=1e-4)


@pytest.mark.parametrize(
    "shapes", [[CYLINDER] * 4, [PRISM] * 4, [CYLINDER, CUBE, PRISM, CONE], [CUBE, PRISM, ELLIPSOID]]
)
def test_flat_faces_stack_and_sleep(shapes):
    halves = np.array([extent(shape, UP) for shape in shapes])
    heights, yard = 2 * np.cumsum(halves) - halves, on("mesh")
    for i, shape in enumerate(shapes):
        yard.add(shape, (0.01 * i, 0.005 * (i % 2), heights[i] + 0.002 * i), orientation=turn("z", 17 * i))
    state = run(yard.build(), 2)
    assert position(state, slice(1, 1 + len(shapes)))[:, 2] == approx(heights, abs=1e-3)
    assert not awake(state)


def test_three_logs_lie_on_each_other_along_their_whole_length():
    yard = Yard()
    yard.add(CYLINDER, [(-0.1, 0, 0.1), (0.1, 0, 0.1)], orientation=turn("x", 90), kind="static")
    top = yard.add(CYLINDER, (0, 0.1, 0.3), orientation=turn("x", 90))
    state = run(yard.build(), 2)
    assert position(state, top) == approx([0, 0.1, 0.1 + 0.1 * 3**0.5], abs=1e-3)
    assert not awake(state)


@pytest.mark.parametrize("ground", ["mesh", "field"])
@pytest.mark.parametrize("dt", [1 / 240, 1 / 60])
@pytest.mark.parametrize("heading", [0, 20, 45, 135])
def test_inner_edges_give_no_bumps(ground, dt, heading):
    facing, yard = Rotation.from_euler("z", heading, degrees=True), on(ground, friction=0.5, dt=dt)
    along, across = facing.apply([(1, 0, 0), (0, 1, 0)])
    yard.add(js.Sphere(0.1), UP * 0.1 - along, velocity=2 * along, angular_velocity=20 * across)
    for i, (shape, height) in enumerate([(CUBE, 0.1), (CYLINDER, 0.15), (PRISM, 0.06), (js.Capsule(0.1, 0), 0.1)]):
        yard.add(shape, UP * height - along + across * 0.4 * (i - 1.5) * 1.5, velocity=2 * along, friction=0)
    _, frames = history(yard.build(), round(1 / dt))
    assert abs(frames["velocity"][:, 1:6, 2]).max() < 0.01
    assert frames["velocity"][-1, 1:6] == approx(np.tile(2 * along, (5, 1)), abs=0.02)


def test_flat_face_that_slides_over_small_triangles_is_always_held_around_its_centre():
    def slide(heading):
        yard, along = on("mesh", dt=1 / 60), np.array([np.cos(heading), np.sin(heading), 0])
        yard.add(PRISM, UP * 0.06 - along, velocity=2 * along, friction=0)
        return yard.build()

    batch = stack([slide(heading) for heading in np.linspace(0, 6, 24)])
    assert abs(history(batch, 60)[1]["velocity"][..., 1, 2]).max() < 0.01


def test_box_much_larger_than_the_triangles_lies_flat_and_carries_a_load_on_its_corner():
    yard = on("mesh")
    slab = yard.add(js.Box((1.5, 1.2, 0.1)), (0.03, 0.02, 0.15), mass=1)
    yard.add(CUBE, (1.35, 1.05, 0.36), mass=5)
    state = run(yard.build(), 2)
    assert position(state, [1, 2])[:, 2] == approx([0.1, 0.3], abs=1e-3)
    assert float(js.contact_force(state, slab, 0)[2]) == approx(6 * G, rel=0.02)
    assert not awake(state)


def test_ball_settles_in_the_crease_of_a_concave_mesh():
    yard = Yard(None)
    yard.add(BOWL, (0, 0, 0), kind="static")
    yard.add(js.Sphere(0.1), (0.4, 0.01, 0.4), angular_damping=5, linear_damping=2)
    state = run(yard.build(), 8)
    assert position(state, 1) == approx([0, 0, 0.1 * np.hypot(1, 0.4)], abs=4e-3)
    assert not awake(state)


def test_height_field_has_its_first_index_along_x_and_is_centred():
    normal, yard = np.array([-0.2, -0.3, 1]) / np.sqrt(1.13), Yard(None)
    yard.add(RAMP, (0, 0, 0), friction=0)
    yard.add(js.Sphere(0.1), 0.5 * UP + 0.1 * normal)
    state = run(yard.build(), 0.3)
    assert velocity(state, 1) == approx(-0.3 * G * (UP - normal * normal[2]), abs=0.01)


def test_height_field_pushes_up_what_has_sunk_into_it():
    yard = on("field")
    yard.add(CUBE, (0.1, 0.2, -0.05))
    assert position(run(yard.build(), 2), 1)[2] == approx(0.1, abs=1e-3)


@pytest.mark.parametrize("shape", [FLOOR, FIELD])
def test_kinematic_mesh_wakes_lifts_and_carries(shape):
    yard = Yard(None)
    yard.add(shape, (0, 0, 0), kind="kinematic")
    yard.add(CYLINDER, (0.3, 0.3, 0.15))
    state = run(yard.build(), 1)
    assert not awake(state)
    state = run(js.set_body(state, 0, velocity=(0.2, 0, 0.1)), 2)
    assert position(state, 1) == approx([0.7, 0.3, 0.35], abs=0.01)


def test_removing_a_mesh_wakes_what_lay_on_it():
    yard = on("mesh")
    yard.add(CONE, (0, 0, 0.1))
    state = js.remove(run(yard.build(), 1), 0)
    assert awake(state) == {1}
    assert position(run(state, 0.5), 1)[2] == approx(0.1 - G / 8, rel=0.02)


def test_mass_follows_from_the_geometry():
    yard = Yard(None)
    for shape in (CYLINDER, CONE, ELLIPSOID, BRICK, ROCK):
        yard.add(shape, (0, 0, 0), density=500)
    found = js.get_body(yard.build(), np.arange(5))
    mass, inertia, center = (np.asarray(x) for x in (found.mass, found.inertia, found.center_of_mass))
    volumes = [np.pi * 0.1**2 * 0.3, np.pi * 0.12**2 * 0.2 / 3, 4 / 3 * np.pi * 0.15 * 0.12 * 0.06, 0.2 * 0.3 * 0.1]
    assert mass == approx(500 * np.array([*volumes, ConvexHull(ROCK_POINTS).volume]), rel=1e-4)
    tube, cone = (3 * 0.1**2 + 0.3**2) / 12, 3 / 20 * 0.12**2 + 3 / 80 * 0.2**2
    squares = np.array([(0.15, 0.12, 0.06), (0.2, 0.3, 0.1)]) ** 2
    diagonals = [
        (tube, tube, 0.1**2 / 2),
        (cone, cone, 0.3 * 0.12**2),
        *((squares.sum(1)[:, None] - squares) / [[5], [12]]),
    ]
    assert inertia[:4] / mass[:4, None, None] == approx(np.array([np.diag(x) for x in diagonals]), abs=1e-7)
    assert center[[1, 3]] == approx(np.array([(0, 0, -0.05), BRICK_POINTS.mean(0)]), abs=1e-6)

    points, planes = np.random.default_rng(0).uniform(-0.25, 0.25, (400_000, 3)), ConvexHull(ROCK_POINTS).equations
    inside = points[(points @ planes[:, :3].T + planes[:, 3] < 0).all(1)]
    spread = np.cov(inside.T)
    assert center[4] == approx(inside.mean(0), abs=2e-3)
    assert inertia[4] / mass[4] == approx(np.trace(spread) * np.eye(3) - spread, abs=2e-4)


def test_new_shape_keeps_the_density_and_moves_the_centre_of_mass():
    yard = Yard()
    yard.add(CUBE, (0, 0, 0.1), density=200)
    cone = js.set_body(yard.build(), 1, shape=CONE)
    assert np.asarray(js.get_body(cone, 1).center_of_mass) == approx([0, 0, -0.05])
    assert float(js.get_body(cone, 1).mass) == approx(200 * np.pi * 0.12**2 * 0.2 / 3, rel=1e-4)
    assert np.asarray(js.get_body(js.set_body(cone, 1, shape=CUBE), 1).center_of_mass) == approx([0, 0, 0], abs=1e-8)


@pytest.mark.slow
def test_worlds_of_a_batch_agree_with_each_alone_and_share_their_triangles():
    def dropped(ground, shape):
        yard = on(ground)
        yard.add(shape, (0.1, 0.2, 0.4), orientation=turn("x", 20))
        return yard.build()

    worlds = [dropped("mesh", CONE), dropped("field", TABLE), dropped("mesh", CONE)]
    batch = js.advance(stack(worlds), 90)
    for i in range(2):
        assert np.hstack(poses(world_at(batch, i))) == approx(np.hstack(poses(js.advance(worlds[i], 90))), abs=2e-3)
    assert same_bits(poses(world_at(batch, 0)), poses(world_at(batch, 2)))
    assert batch.static.assets == worlds[0].static.assets


def test_run_on_a_mesh_continues_from_a_file_with_the_same_bits(tmp_path):
    yard = on("mesh")
    yard.add(TABLE, (0, 0, 0.3), orientation=turn("x", 10))
    yard.add(ROCK, (0, 0, 0.5))
    middle = js.advance(yard.build(), 60)
    js.save(middle, tmp_path / "yard")
    assert same_bits(js.advance(js.load(tmp_path / "yard"), 60), js.advance(middle, 60))


SQUARE = np.array([(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0), (0.5, 0.5, 0)], float)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: js.ConvexHull(SQUARE), "flat"),
        (lambda: js.ConvexHull(np.ones((9, 3))), "flat"),
        (lambda: js.ConvexHull([]), "empty"),
        (lambda: js.ConvexHull(SQUARE[:3]), "at least 4"),
        (lambda: js.ConvexHull(SQUARE[:, :2]), r"shape \(n, 3\)"),
        (lambda: js.ConvexHull([*SQUARE, (0, 0, np.nan)]), r"NaN, but \[5, 2\]"),
        (lambda: js.Mesh(SQUARE, [(0, 1, 2), (1, 2, 5)]), "face 1 .* index 5, which is out of range"),
        (lambda: js.Mesh(SQUARE, [(0, 1, -1)]), "index -1"),
        (lambda: js.Mesh(SQUARE, [(0, 3, 4), (1, 1, 2)]), "no face .* area"),
        (lambda: js.HeightField([[0, np.inf], [0, 0]], 1), r"finite.*\[0, 1\]"),
        (lambda: js.HeightField([0, 1], 1), "at least 2 x 2"),
        (lambda: js.HeightField(np.zeros((2, 2)), 0), "cell_size"),
        (lambda: js.Scene().add_body(FLOOR, name="bunny"), "'bunny'.*concave.*ConvexHull"),
        (lambda: js.Scene().add_body([js.Collider(CUBE), js.Collider(FLOOR)]), "concave"),
        (lambda: js.Scene().add_body(FIELD, kind="dynamic"), "HeightField"),
        (lambda: js.Scene().add_body(js.Cone(1, 0)), "half_height of body 0"),
        (lambda: js.Scene().add_body([]), "empty list"),
        (lambda: js.Scene().add_body([js.Collider(CUBE), js.Collider(js.Sphere(-1))]), "radius of part 1 of body 0"),
        (lambda: js.set_body(on("mesh").build(), 0, kind="dynamic"), "concave"),
        (lambda: js.spawn(Yard().build(), js.ConvexHull(2 * ROCK_POINTS), (0, 0, 1)), "add_shape"),
    ],
)
def test_bad_geometry_names_its_cause(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_mesh_with_a_vertex_in_the_middle_of_an_edge_knows_its_neighbours():
    vertices = [(0, -1, 0), (0, 1, 0), (-1, 0, 0), (0, 0.2, 0), (1, 0, 0)]
    asset = js.Mesh(vertices, [(0, 1, 2), (0, 3, 4), (3, 1, 4), (0, 3, 1)]).asset
    corners = asset.vertices[asset.triangles]
    on_seam = (corners[:, :3, 0] == 0) & (np.roll(corners[:, :3, 0], -1, 1) == 0)
    assert (corners[:, 3:, 0][on_seam] == -corners[:, :3, 0].sum(1)).all()
