"""A cloth catches heavy bodies, and queries, sensors, characters and `contacts` see soft bodies."""

import functools

import jax
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.soft_scenes import G, curtain
from support.worlds import stack

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("camp")]

RADIUS, DOWN = 0.01, (0, 0, -1)


def catch(vertices, radius, height, aside):
    """The whole rim is pinned, so that no ball can leap over it."""
    scene, grid = js.Scene(), np.indices((vertices, vertices)).reshape(2, -1)
    scene.add_soft_body(js.Cloth.sheet(0.5, vertices=vertices), pinned=(grid % (vertices - 1) == 0).any(0))
    scene.add_body(js.Sphere(radius), (*aside, height + radius), mass=10)
    return scene.build()


@pytest.mark.parametrize("vertices", [4, 16])
def test_cloth_of_one_kilogram_catches_balls_of_ten(vertices):
    """The smallest is as dense as gold."""
    asides = np.random.default_rng(0).uniform(-0.1, 0.1, (8, 2))
    drops = list(zip(np.linspace(0.1, 2, 8), asides, strict=True))
    batch = stack([catch(vertices, radius, *drop) for radius in (0.05, 0.08, 0.13) for drop in drops])
    _, paths = js.rollout(batch, 300, observe=lambda state: state.bodies.position[1])
    assert paths[..., 2].min() > -0.7


def test_strips_that_cross_by_their_edges_hold_each_other():
    strips = js.Cloth.sheet((0.5, 0.05), (0, 0, 1), (2, 2)), js.Cloth.sheet((0.05, 0.5), (0, 0, 1.05), (2, 2))
    scene = js.Scene()
    scene.add_soft_body(strips[0], pinned=range(4))
    scene.add_soft_body(strips[1])
    assert js.advance(scene.build(), 480).particles.position[4:, 2] == approx(1, abs=0.02)


@functools.cache
def camp():
    """A level tarpaulin at a height of 1 m, a rope across y = 2 at that height, and a curtain across y = 4."""
    scene = js.Scene()
    scene.add_ground()
    soft, everywhere = scene.add_soft_body, np.arange(16)
    soft(js.Cloth.sheet(0.5, (0, 0, 1), 4, radius=RADIUS), pinned=everywhere, name="tarp", collision_layer=2)
    soft(js.Rope.line((-0.5, 2, 1), (0.5, 2, 1), 4, radius=RADIUS), pinned=range(4), name="rope")
    soft(curtain((0, 4, 0.6), 4, radius=RADIUS), pinned=everywhere, name="curtain")
    soft(js.Cloth.sheet(0.3, (3, 0, 1), 4, radius=RADIUS), linear_damping=0, name="leaf")
    scene.add_body(js.Box((0.02, 0.02, 0.1)), (3.04, 0.01, 0.5), kind="static", sensor=True, name="gate")
    scene.add_body(js.Sphere(0.1), (0.1, 0.05, 1.3), mass=2, name="ball")
    scene.add_character(js.Capsule(0.2, 0.3), (0, 3, 0.51), name="walker")
    return scene.build()


def slot(name):
    return dict(camp().static.names)[name]


def test_rays_hit_cloth_and_rope_at_their_surfaces():
    origins = [(0.3, -0.2, 2), (1 / 6, -1 / 6, 2), (0.3, 2, 2), (0.3, 2.02, 2), (0.52, 0, 2)]
    hit = js.cast_ray(camp(), origins, DOWN)
    assert hit.distance == approx([1 - RADIUS] * 3 + [2, 2], abs=1e-5)
    assert hit.body.index.tolist() == [slot("tarp"), slot("tarp"), slot("rope"), 0, 0]
    assert hit.normal == approx(np.tile([0, 0, 1], (5, 1)), abs=1e-4)
    assert js.cast_ray(camp(), origins, DOWN, exclude="tarp").body.index[0] == 0
    assert js.cast_ray(camp(), origins, DOWN, collision_mask=1).body.index[0] == 0
    assert js.cast_ray(js.remove(camp(), "tarp"), origins, DOWN).body.index[0] == 0


def test_ray_has_the_derivative_of_the_vertices_around_it():
    def reach(lift):
        corners = camp().particles.position[:16] + lift[:, None] * np.float32([[0, 0, 1]])
        return js.cast_ray(js.set_soft_body(camp(), "tarp", position=corners), (0.3, -0.2, 2), DOWN).distance

    weights = -jax.grad(reach)(np.zeros(16, "float32"))
    assert weights @ camp().particles.position[:16] == approx((0.3, -0.2, 1), abs=1e-3)


def test_casts_overlaps_and_distances_see_soft_bodies():
    hit = js.cast_shape(camp(), js.Box((0.05, 0.05, 0.05)), [(-0.3, 0.2, 2), (0, 2.03, 2)], DOWN)
    assert hit.distance == approx(0.95 - RADIUS, abs=1e-4) and hit.body.index.tolist() == [slot("tarp"), slot("rope")]
    inside = js.overlap(camp(), js.Sphere(0.05), [(-0.3, 0.2, 1.055), (-0.3, 0.2, 1.065)])
    assert np.argwhere(inside).tolist() == [[0, slot("tarp")]]
    gaps = js.distance(camp(), "tarp", ["ball", "ground", "rope", "leaf"])
    assert gaps == approx([0.2 - RADIUS, 1 - RADIUS, 1.5 - 2 * RADIUS, 2.2 - 2 * RADIUS], abs=1e-4)


def test_sensor_reports_a_cloth_that_falls_through_it():
    def seen(state):
        events = js.events(state)
        return [(x.valid & x.sensor & (x.body_a == slot("leaf"))).any() for x in (events.began, events.ended)]

    end, (began, ended) = js.rollout(camp(), 120, observe=seen)
    times = np.sqrt(2 * np.array([0.4 - RADIUS, 0.6 + RADIUS]) / G)
    assert np.r_[np.flatnonzero(began), np.flatnonzero(ended)] == approx(240 * times, abs=1.5)
    assert end.bodies.position[slot("leaf"), 2] < 0.05


def test_contacts_lists_what_a_cloth_carries():
    found = jax.device_get(js.contacts(js.advance(camp(), 240)))
    rows = found.valid & (found.body_a == slot("tarp")) & (found.body_b == slot("ball"))
    assert found.force[rows].sum(0) == approx((0, 0, 2 * G), abs=0.2)
    assert found.point[rows][found.force[rows][:, 2].argmax()] == approx((0.1, 0.05, 1 + RADIUS), abs=2e-3)
    assert (found.normal[rows][:, 2] > 0.99).all()


def test_curtain_blocks_a_character():
    def walk(state, _):
        return js.move_and_slide(state, "walker", (0, 2, -0.1))[0]

    end = js.advance(camp(), 240, before_step=walk)
    assert end.bodies.position[slot("walker"), 1] == approx(3.8 - RADIUS, abs=0.01) and not end.status


def test_rolling_friction_stops_a_ball_on_a_cloth():
    rolling = {"position": (-0.3, 0, 1.1 + RADIUS), "velocity": (0.5, 0, 0), "angular_velocity": (0, 5, 0)}
    end = js.advance(js.set_soft_body(js.set_body(camp(), "ball", **rolling), "tarp", rolling_friction=0.005), 480)
    assert end.bodies.position[slot("ball"), 0] + 0.3 == approx(0.7 * 0.5**2 * 0.1 / (0.005 * G), rel=0.05)
