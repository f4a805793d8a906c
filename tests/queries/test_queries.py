"""Rays, sweeps, overlaps and distances, against closed forms and brute force."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import jaxsleep as js
from support.reference_geometry import drop
from support.shape_scenes import (
    BOWL,
    BOWL_TRIANGLES,
    CONVEX,
    GROUNDS,
    POINTS,
    RAMP,
    SHAPES,
    TABLE,
    Yard,
    extent,
    on,
    sizes_of,
    widest_gap,
)
from support.worlds import CUBE, awake, replaced, run, stack, turn

pytestmark = pytest.mark.xdist_group("yard")

DOWN = (0, 0, -1)
RAYS = 200  # in every call, so that all share a compilation
SEEDS = st.integers(0, 2**31)


def quaternion(rotation):
    return rotation.as_quat(scalar_first=True)


def rays(state, origin, direction=DOWN, *arguments, **keywords):
    count = len(np.reshape(origin, (-1, 3)))
    found = js.cast_ray(state, np.resize(origin, (RAYS, 3)), np.resize(direction, (RAYS, 3)), *arguments, **keywords)
    return jax.tree.map(lambda x: np.asarray(x)[:count], found)


def cast(state, shape, *arguments, **keywords):
    """As one of five parts, which is what a registered shape has."""
    return jax.device_get(js.cast_shape(state, as_registered(shape), *arguments, **keywords))


def as_registered(shape):
    return shape if isinstance(shape, list) else [js.Collider(shape)] * len(TABLE)


def depth_inside(shape, points):
    """A function that is positive inside a convex shape, and zero on its surface."""
    if isinstance(shape, js.ConvexHull):
        planes = ConvexHull(POINTS[shape]).equations
        return -(points @ planes[:, :3].T + planes[:, 3]).max(-1)
    size, around, z = sizes_of(shape), np.hypot(points[..., 0], points[..., 1]), points[..., 2]
    return {
        js.Box: lambda: (size - abs(points)).min(-1),
        js.Sphere: lambda: size[0] - np.hypot(around, z),
        js.Capsule: lambda: size[0] - np.hypot(around, np.maximum(abs(z) - size[1], 0)),
        js.Cylinder: lambda: np.minimum(size[0] - around, size[1] - abs(z)),
        js.Cone: lambda: np.minimum(size[0] * (size[1] - z) / (2 * size[1]) - around, size[1] + z),
        js.Ellipsoid: lambda: 0.1 * (1 - np.linalg.norm(points / size, axis=-1)),
    }[type(shape)]()


@pytest.mark.parametrize("name", CONVEX)
@settings(max_examples=3)
@given(seed=SEEDS)
def test_ray_hits_where_marching_along_it_first_gets_inside(name, seed):
    random, shape, yard = np.random.default_rng(seed), CONVEX[name], Yard(None)
    rotation, center = Rotation.random(rng=random), random.normal(size=3)
    yard.add(shape, center, orientation=quaternion(rotation))
    origins = Rotation.random(RAYS, rng=random).apply((0, 0, 1))
    origins[:6] = np.r_[np.eye(3), -np.eye(3)]
    directions = random.normal(size=(RAYS, 3)) * 0.08 * (np.arange(RAYS) > 5)[:, None] - origins
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    found = rays(yard.build(), rotation.apply(origins) + center, 3 * rotation.apply(directions))

    times = np.linspace(0.7, 1.3, 1201)
    depths = depth_inside(shape, origins[:, None] + directions[:, None] * times[:, None])
    hits, misses = depths.max(1) > 1e-3, depths.max(1) < -1e-3
    assert hits.sum() > 20 and found.hit[hits].all() and not found.hit[misses].any()
    assert found.distance[hits] == approx(times[(depths > 0).argmax(1)][hits], abs=6e-4)
    points, normals = rotation.inv().apply(found.point[hits] - center), rotation.inv().apply(found.normal[hits])
    assert depth_inside(shape, points) == approx(0, abs=2e-5)
    assert (points * normals).sum(1) == approx(extent(shape, normals), abs=2e-5)


@pytest.mark.parametrize("ground", GROUNDS)
def test_no_ray_slips_through_a_floor_not_even_at_its_vertices(ground):
    spots = np.random.default_rng(0).integers(-9, 10, (RAYS, 3)) * (0.25, 0.15, 0)
    found = rays(on(ground).build(), spots + (-1, 0, 2), (1, 0, -2))
    assert found.point == approx(spots, abs=1e-5) and found.normal == approx(np.tile((0, 0, 1), (RAYS, 1)), abs=1e-5)


def test_ray_finds_the_height_and_slope_of_terrain_from_both_sides():
    yard, spots = Yard(None), np.random.default_rng(0).uniform(-0.99, 0.99, (RAYS, 3)) * (1, 1, 0)
    yard.add(RAMP, (0, 0, 0))
    for side in (1, -1):
        found = rays(yard.build(), spots + (0, 0, 5 * side), (0, 0, -side))
        assert found.point[:, 2] == approx(0.5 + spots @ (0.2, 0.3, 0), abs=1e-5)
        assert found.normal == approx(np.tile(np.array([-0.2, -0.3, 1]) * side / 1.13**0.5, (RAYS, 1)), abs=1e-5)


def sleepers():
    yard = on("mesh")
    yard.cube((0, 0, 0.1), collision_layer=3)
    yard.add(TABLE, (1, 0, 0.22))
    yard.add(js.Sphere(0.2), (0, 0, 1), kind="static", sensor=True)
    return run(yard.build(), 1)


def test_ray_reports_the_handle_and_part_and_obeys_its_filters():
    state = sleepers()
    found = rays(state, [(0, 0, 2), (1, 0, 2), (1.2, 0.5, 0.1), (9, 0, 2)], [DOWN, DOWN, (0, -1, 0), DOWN], 5)
    assert (found.body.index.tolist(), found.part.tolist()) == ([1, 2, 2, -1], [0, 0, 4, 0])
    assert found.distance == approx([1.8, 1.76, 0.36, 5], abs=1e-3)
    assert rays(state, (0, 0, 2), sensors=True).distance == approx(0.8)
    assert rays(state, (0, 0, 2), exclude=1).distance == approx(2)
    assert rays(state, [(0, 0, 2), (1, 0, 2)], collision_mask=2).body.index.tolist() == [1, -1]
    assert not rays(state, (0, 0, 2), DOWN, 1.7).hit
    inside = rays(state, (0, 0, 0.1), (1, 0, 0))
    assert (inside.body.index, inside.distance, inside.normal.tolist()) == (1, 0, [[-1, 0, 0]])


def test_queries_see_edits_at_once():
    state = sleepers()
    for moved in (
        js.set_body(state, 1, position=(0, 2, 1), wake=False),
        replaced(state, "position", 1, jnp.array([0.0, 2, 1])),
    ):
        assert rays(moved, [(0, 0, 2), (0, 2, 2)]).distance == approx([2, 0.9], abs=1e-5)
        assert cast(moved, js.Sphere(0.1), (0, 2, 2), DOWN).distance == approx(0.8, abs=1e-4)
        assert np.flatnonzero(js.overlap(moved, as_registered(js.Sphere(0.1)), (0, 2, 1.15))).tolist() == [1]
        assert not awake(moved)
    assert rays(js.remove(state, 2), (1, 0, 2)).body.index == 0


def test_rays_map_over_worlds_and_over_themselves():
    state = sleepers()
    batch = stack([state, js.set_body(state, 1, position=(0, 0, 0.6))])
    origins = jnp.array([(0.0, 0, 2), (0, 1, 3)])

    @jax.jit
    def look(batch):
        return jax.vmap(lambda origin: js.cast_ray(batch, origin, DOWN).distance)(origins)

    assert np.asarray(look(batch)) == approx(np.array([(1.8, 1.3), (3, 3)]), abs=1e-3)


def gap_between(a, b, rotation, center):
    """The second shape has this pose in the frame of the first."""
    matrix = rotation.as_matrix()
    return widest_gap(lambda d: d @ center - extent(a, d) - extent(b, -d @ matrix))


PAIRS = list(itertools.combinations_with_replacement(CONVEX, 2))


def both_ways(state):
    return np.asarray(js.distance(state, [0, 1], [1, 0]))


@pytest.mark.parametrize("names", PAIRS)
def test_distance_agrees_with_brute_force_and_is_symmetric(names):
    (a, b), random = (CONVEX[name] for name in names), np.random.default_rng(PAIRS.index(names))
    for spread in (0.04, 0.1, 0.2, 3):
        turns, places, yard = Rotation.random(2, rng=random), random.normal(size=(2, 3)) * spread, Yard(None)
        for i, shape in enumerate((a, b)):
            yard.add(shape, places[i], orientation=quaternion(turns[i]))
        expected = gap_between(a, b, turns[0].inv() * turns[1], turns[0].inv().apply(places[1] - places[0]))
        assert both_ways(yard.build()) == approx([expected] * 2, abs=1e-4)


@pytest.mark.parametrize("name", CONVEX)
@pytest.mark.parametrize("ground", GROUNDS)
def test_distance_to_the_ground_is_the_height_of_the_lowest_point(name, ground):
    rotation = Rotation.random(rng=np.random.default_rng(1))
    for gap in (5, 0.01, 0, -0.0005):
        yard = on(ground)
        yard.add(
            CONVEX[name],
            (0.31, 0.17, gap + extent(CONVEX[name], rotation.inv().apply(DOWN))),
            orientation=quaternion(rotation),
        )
        assert both_ways(yard.build()) == approx([gap] * 2, abs=1e-4)


def test_distance_to_a_concave_mesh_is_that_of_its_nearest_triangle():
    yard, center, (vertices, faces) = Yard(None), np.array([0.05, 0.3, 0.45]), BOWL_TRIANGLES
    yard.add(BOWL, (0, 0, 0), kind="static")
    yard.add(CONVEX["cone"], center)
    near = sorted(vertices[faces], key=lambda corners: np.linalg.norm(corners.mean(0) - center))[:24]
    gaps = [widest_gap(lambda d, c=c: d @ center - (d @ c.T).max(-1) - extent(CONVEX["cone"], -d)) for c in near]
    assert both_ways(yard.build()) == approx([min(gaps)] * 2, abs=1e-4)


def test_distance_of_compounds_is_that_of_their_nearest_parts():
    yard = Yard(None)
    yard.add(TABLE, (0, 0, 0))
    yard.add(TABLE, (0.01, 0, -0.5), orientation=turn("x", 180))
    assert both_ways(yard.build()) == approx([0.06] * 2, abs=1e-5)


@pytest.mark.parametrize("names", PAIRS[::3])
def test_swept_shape_stops_where_the_gap_closes_and_overlaps_just_beyond(names):
    (a, b), random = (CONVEX[name] for name in names), np.random.default_rng(PAIRS.index(names))
    rotation, start, yard = Rotation.random(rng=random), Rotation.random(rng=random).apply((0, 0, 2)), Yard(None)
    yard.add(a, (0, 0, 0))
    state, direction, turned = yard.build(), random.normal(size=3) * 0.03 - start, {"orientation": quaternion(rotation)}
    found, direction = cast(state, b, start, direction, **turned), direction / np.linalg.norm(direction)
    end = start + direction * found.distance
    assert found.hit and gap_between(a, b, rotation, end) == approx(0, abs=1e-4)
    assert found.point @ found.normal == approx(extent(a, found.normal), abs=3e-4)
    assert depth_inside(b, rotation.inv().apply(found.point - end)) == approx(0, abs=3e-4)
    for shift in (-0.002, 0.002):
        assert js.overlap(state, as_registered(b), end + direction * shift, **turned)[0] == (shift > 0)
    assert not cast(state, b, start, -direction, **turned).hit
    assert not cast(state, b, start, direction, found.distance - 0.01, **turned).hit


@pytest.mark.parametrize("ground", GROUNDS)
def test_compound_is_cast_by_its_first_part_and_a_touching_shape_may_leave(ground):
    state = on(ground).build()
    found = cast(state, TABLE, (0.3, 0.2, 1), (1, 0, -1))
    assert (found.distance, *found.normal) == approx((0.78 * 2**0.5, 0, 0, 1), abs=1e-4)
    assert not cast(state, CUBE, (0, 0, 0.1), (1, 0, 0.1)).hit
    sunk = cast(state, CUBE, (0, 0, 0.05), (0, 0, 1))
    assert (sunk.hit, sunk.distance) == (True, 0)


def test_registered_shape_and_a_hull_that_the_scene_lacks_can_be_asked_about():
    state, wedge = sleepers(), js.ConvexHull([(0, 0, 0), (1, 0, 1), (0, 1, 1), (0, 0, 1)])
    found = js.overlap(state, SHAPES.index(TABLE), [(0, 0, 0.3), (0, 0, 0.2), (0.6, 0, 0.25)], sensors=True)
    assert [np.flatnonzero(row).tolist() for row in found] == [[], [0, 1], [2]]
    assert np.flatnonzero(js.overlap(state, wedge, (0, 0, 0.19))).tolist() == [1]


def differences(function, x, step=2e-3):
    return np.array(
        [(function(x + d) - function(x - d)) / (2 * step) for d in step * np.eye(len(x), dtype="float32")]
    ).T


def nudged(state, x):
    """Moves, turns and stretches slot 0."""
    size = state.colliders.size.at[0].multiply(1 + x[7] * (state.colliders.kind[0] < 7).astype("float32"))
    bodies = state.bodies.replace(
        position=state.bodies.position.at[0].add(x[:3]), orientation=state.bodies.orientation.at[0].add(x[3:7])
    )
    return state.replace(bodies=bodies, colliders=state.colliders.replace(size=size))


START, TILT = np.array([0.02, 0.01, 0.5]), turn("xy", (25, 35))  # of the ray and the swept shape


def measured(x, state, other):
    state, start = nudged(state, x), START + x[8:]
    ray, swept = (
        js.cast_ray(state, start, DOWN),
        js.cast_shape(state, other, start, DOWN, orientation=TILT, exclude=1),
    )
    return jnp.concatenate(
        [jnp.stack([ray.distance, swept.distance, js.distance(state, 0, 1)]), ray.normal, swept.normal]
    )


with_jacobian = jax.jit(lambda *arguments: (measured(*arguments), jax.jacrev(measured)(*arguments)))


def exact_casts(x, shape, position, orientation, swept):
    """Returns the distance and normal of a cast in `measured` for each row of `x`, in float64. A ray sweeps None."""
    matrices = Rotation.from_quat(orientation + x[:, 3:7], scalar_first=True).as_matrix()
    tilt, offsets = Rotation.from_quat(TILT, scalar_first=True).as_matrix(), START + x[:, 8:] - position - x[:, :3]

    def onto(reach, rows=slice(None)):
        def gap(n):
            own = 0 if swept is None else extent(swept, -n @ tilt)
            return (n * offsets[rows]).sum(-1) - reach((n[..., None] * matrices[rows]).sum(-2)) - own

        return np.column_stack(drop(gap, len(offsets[rows])))

    if shape is not BOWL:
        return onto(lambda n: extent(shape, n) * (1 if shape in POINTS else 1 + x[:, 7]))
    triangles = BOWL_TRIANGLES[0][BOWL_TRIANGLES[1]]
    near = triangles[np.linalg.norm((triangles.mean(1) @ matrices[0].T - offsets[0])[:, :2], axis=1).argsort()[:24]]
    first = near[onto(lambda n: (n[..., None, :] * near).sum(-1).max(-1), [0] * len(near))[:, 0].argmin()]
    return onto(lambda n: (n @ first.T).max(-1))


def exact_jacobian(*arguments, step=1e-4):
    above, below = np.split(exact_casts(step * np.r_[np.eye(11), -np.eye(11)], *arguments), 2)
    return ((above - below) / (2 * step)).T


@pytest.mark.slow
@pytest.mark.parametrize(
    "names",
    [*zip(CONVEX, [*list(CONVEX)[3:], *list(CONVEX)[:3]], strict=True), ("bowl", "ellipsoid"), ("bowl", "cone")],
)
def test_gradients_in_poses_and_sizes_agree_with_differences(names):
    (a, b), yard = ((CONVEX | {"bowl": BOWL})[name] for name in names), Yard(None)
    pose = ((-0.3, -0.2, -0.2), turn("xy", (5, 2))) if a is BOWL else ((0, 0, 0), turn("xy", (50, 20)))
    yard.add(a, pose[0], orientation=pose[1], kind="static")
    yard.add(b, (0.3, 0.25, 0.4), orientation=turn("zx", (10, 65)))
    other = next(i for i, shape in enumerate(SHAPES) if type(shape) is type(b))
    state, x = yard.build(), np.zeros(11, "float32")
    found = np.asarray(with_jacobian(x, state, other)[1])
    assert found[:3] == approx(differences(lambda x: np.asarray(with_jacobian(x, state, other)[0][:3]), x), abs=0.01)
    # Differences of normals from GJK in float32 are mostly rounding, so these come from a reference.
    for rows, swept in ([0, 3, 4, 5], None), ([1, 6, 7, 8], SHAPES[other]):
        assert found[rows] == approx(exact_jacobian(a, *pose, swept), rel=0.02, abs=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda state: js.cast_ray(state, (0, 0, 1), (0, 0, 0)), "direction of the ray must be finite and not zero"),
        (lambda state: js.cast_ray(state, [(0, 0, 1), (0, np.nan, 0)], DOWN), "origin of ray 1"),
        (lambda state: js.cast_ray(state, (0, 0, 1), DOWN, -1), "max_distance"),
        (lambda state: js.cast_ray(state, np.ones((2, 3)), np.ones((3, 3))), "broadcast"),
        (lambda state: js.cast_ray(state, (0, 0, 1), DOWN, exclude="nobody"), "nobody"),
        (lambda state: js.cast_shape(state, js.Plane(), (0, 0, 1), DOWN), "convex"),
        (lambda state: js.overlap(state, SHAPES.index(BOWL), (0, 0, 1)), "convex"),
    ],
)
def test_bad_question_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call(Yard().build())
