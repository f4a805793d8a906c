"""Towers, seams, crowded heaps, and rolling friction."""

import jax
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.shape_scenes import CYLINDER, FIELD, FLOOR, GROUNDS, PRISM, Yard, on
from support.worlds import (
    CUBE,
    NO_SLEEP,
    G,
    World,
    awake,
    history,
    position,
    run,
    same_bits,
    slope,
    stack,
    turn,
    velocity,
)


def tower(count, width, seed, **settings):
    world, offsets = World(slots=41, **settings), np.random.default_rng(seed).uniform(-0.01, 0.01, (count, 2))
    world.add(js.Box([width / 2] * 3), width * np.column_stack([offsets, 0.5 + np.arange(count)]))
    return world.build()


@pytest.mark.parametrize(("count", "width"), [(20, 0.02), (40, 0.1), (20, 0.01)])
def test_tall_tower_stands_and_falls_asleep(count, width):
    top = js.advance(stack([tower(count, width, seed, sleep=NO_SLEEP) for seed in range(4)]), 2400)
    assert top.bodies.position[:, count, 2] == approx((count - 0.5) * width, rel=0.01)
    assert abs(top.bodies.position[:, count, :2]).max() < 0.1 * width
    assert not awake(run(tower(count, width, 0), 10))


TILES = {"boxes": (js.Box((3, 3, 0.5)), -0.5), "fields": (FIELD, 0), "meshes": (FLOOR, 0)}
GLIDERS = [(CUBE, 0.1), (js.Sphere(0.1), 0.1), (js.Sphere(0.02), 0.02), (CYLINDER, 0.15), (PRISM, 0.06)]


@pytest.mark.xdist_group("yard")
@pytest.mark.parametrize(
    ("first", "second"), [*zip(TILES, TILES, strict=True), ("boxes", "fields"), ("meshes", "boxes")]
)
@pytest.mark.parametrize("speed", [0.2, 1, 5, 20])
@pytest.mark.parametrize("heading", [0, 20])
def test_seam_between_level_floors_deflects_nothing(first, second, speed, heading):
    yard, along = Yard(None), np.array([np.cos(np.radians(heading)), np.sin(np.radians(heading)), 0])
    for x, (shape, height) in ((-3, TILES[first]), (3, TILES[second])):
        yard.add(shape, (x, 0, height), kind="static")
    for i, (shape, height) in enumerate(GLIDERS):
        yard.add(shape, (-0.2 - 0.013 * i, 0.5 * i - 1.5, height), velocity=speed * along, friction=0)
    end, frames = history(yard.build(), round(0.6 / speed * 240))
    assert abs(frames["position"][:, 2:7, 2] - [height for _, height in GLIDERS]).max() < 1e-3
    assert velocity(end, slice(2, 7)) == approx(np.tile(speed * along, (5, 1)), abs=0.01 * speed)


@pytest.mark.parametrize("shape", [CUBE, js.Sphere(0.1)])
def test_seam_in_a_wall_deflects_nothing_either_but_a_kerb_does(shape):
    def speed_after(kerb):
        world = World(0, gravity=(0, 3, -G))
        world.add(js.Box((1, 0.1, 1)), [(-1, 0.2, 0), (1, 0.2 - kerb, 0)], kind="static", friction=0)
        world.add(shape, (-0.5, 0, 0.1), velocity=(5, 0, 0), friction=0)
        return velocity(run(world.build(), 0.2), 3)

    assert speed_after(0) == approx((5, 0, 0), abs=0.02)
    assert speed_after(0.01)[0] < 4.5


def heap(shape, count, pitch, **settings):
    """They lie level, and fall crosswise on one spot."""
    random, scene = np.random.default_rng(0), js.Scene(**settings)
    scene.add_ground()
    angles = random.uniform(0, 180, (count, 1))
    lying = (
        turn("yz", np.column_stack([np.full(count, 90), angles]))
        if isinstance(shape, js.Capsule)
        else turn("z", angles)
    )
    spots = np.column_stack([random.uniform(-0.02, 0.02, (count, 2)), 0.05 + pitch * np.arange(count)])
    scene.add_body(shape, spots, orientation=lying)
    return scene.build()


@pytest.mark.parametrize(
    ("shape", "count", "pitch"),
    [
        (js.Capsule(0.01, 0.24), 40, 0.025),
        (js.Capsule(0.005, 0.25), 150, 0.012),
        (js.Box((0.1, 0.05, 0.001)), 100, 0.004),
    ],
)
@pytest.mark.slow
def test_heap_of_long_or_thin_bodies_loses_no_contact(shape, count, pitch):
    end = run(heap(shape, count, pitch), 3)
    first, second = np.triu_indices(count + 1, 1)
    assert not end.status
    assert js.distance(end, first, second).min() > -min(x for x in np.ravel(list(vars(shape).values())))


@pytest.mark.slow
def test_crowded_world_has_the_same_bits_in_a_batch_and_its_backlog_drains():
    crowded = heap(js.Capsule(0.005, 0.24), 80, 0.012)
    alone, batch = run(crowded, 0.6), js.advance(stack([js.advance(crowded, 30), crowded]), 144)
    assert alone.ledger.backlog > 0 and same_bits(alone.bodies.position, batch.bodies.position[1])
    assert js.step(js.resize(alone, js.Capacity(contacts=3240))).ledger.backlog == 0


def clump(**capacity):
    """Each touches all others."""
    scene = js.Scene(capacity=js.Capacity(**capacity))
    scene.add_body(js.Sphere(0.1), np.random.default_rng(0).uniform(0, 0.05, (50, 3)))
    return scene.build()


@pytest.mark.parametrize(
    "call",
    [js.step, js.detect_collisions, lambda state: js.advance(state, 1), lambda state: js.rollout(state, 1)[0]],
)
@pytest.mark.slow
def test_default_capacity_that_loses_a_contact_raises_in_plain_python_only(call):
    with pytest.raises(js.SimulationError, match=r"lost contacts at step 0.*\n.*Capacity\(contacts=1225\)"):
        call(clump())
    assert jax.jit(call)(clump()).status == call(clump(contacts=1020)).status == js.Status.CONTACT_OVERFLOW
    assert not call(js.resize(clump(), js.Capacity(contacts=1225))).status


@pytest.mark.xdist_group("yard")
@pytest.mark.parametrize("ground", GROUNDS)
def test_round_side_on_level_ground_does_not_start_to_roll(ground):
    yard = on(ground, sleep=NO_SLEEP)
    for i, shape in enumerate((CYLINDER, js.Capsule(0.1, 0.1))):
        yard.add(shape, (0.1, i, 0.1), orientation=turn("x", 90))
    assert position(run(yard.build(), 10), [1, 2])[:, 0] == approx(0.1, abs=2e-4)


def ball(radius=0.1, ground=None, **keywords):
    world = World(None)
    world.add(js.Plane(), (0, 0, 0), **ground or {})
    world.add(js.Sphere(radius), (0, 0, radius), **keywords)
    return world.build()


def stopping_time(state, seconds):
    end, frames = history(state, round(240 * seconds), every=2)
    assert not awake(end)
    return (np.linalg.norm(frames["angular_velocity"][:, 1], axis=1) > 1e-2).sum() / 120


@pytest.mark.parametrize(("radius", "speed", "friction"), [(0.1, 1, 0.005), (0.02, 2, 0.002)])
@pytest.mark.parametrize("on_ground", [False, True])
def test_rolling_friction_stops_a_ball(radius, speed, friction, on_ground):
    along, own = np.array([0.6, 0.8, 0]), {"rolling_friction": friction}
    motion = {"velocity": speed * along, "angular_velocity": np.cross((0, 0, speed / radius), along)}
    state = ball(radius, own if on_ground else None, **motion, **{} if on_ground else own)
    assert stopping_time(state, 4) == approx(1.4 * speed * radius / (friction * G), rel=0.02)


def test_torsional_friction_stops_a_ball_that_spins_on_the_spot():
    state = js.set_body(ball(angular_velocity=(0, 0, 10)), 1, torsional_friction=0.002)
    assert js.get_body(state, 1).torsional_friction == approx(0.002)
    assert stopping_time(state, 3) == approx(0.4 * 0.1**2 * 10 / (0.002 * G), rel=0.02)


@pytest.mark.parametrize("friction", [0.007, 0.01])
def test_rolling_friction_holds_a_ball_on_a_slope_below_its_angle(friction):
    normal, uphill, _ = slope(5)
    world = World(normal=normal, sleep=NO_SLEEP)
    world.add(js.Sphere(0.1), 0.1 * normal, rolling_friction=friction)
    expected = max(G * (np.sin(np.radians(5)) - friction / 0.1 * np.cos(np.radians(5))) / 1.4, 0) * 2**2 / 2
    assert -position(run(world.build(), 2), 1) @ uphill == approx(expected, rel=0.02, abs=1e-4)


@pytest.mark.slow
def test_reach_of_a_rolling_ball_has_the_derivative_of_its_closed_form():
    start = ball(velocity=(1, 0, 0), angular_velocity=(0, 10, 0))

    def reach(friction):
        return js.advance(js.set_body(start, 1, rolling_friction=friction), 240).bodies.position[1, 0]

    value, slope = jax.value_and_grad(reach)(0.02)
    assert (value, slope) == approx((0.7 * 0.1 / (0.02 * G), -0.7 * 0.1 / (0.02**2 * G)), rel=0.02)


@pytest.mark.xdist_group("yard")
def test_part_has_its_own_rolling_friction():
    yard = Yard()
    wheel = js.Collider(js.Cylinder(0.1, 0.05), orientation=turn("x", 90), rolling_friction=0.02)
    yard.add([wheel], (0, 0, 0.1), velocity=(1, 0, 0), angular_velocity=(0, 10, 0))
    assert position(run(yard.build(), 1), 1)[0] == approx(0.75 * 0.1 / (0.02 * G), rel=0.02)
    assert position(run(js.set_collider(yard.build(), (1, 0), rolling_friction=0), 1), 1)[0] == approx(1, rel=0.02)


def test_a_sensor_notices_a_fast_ball_in_a_scene_of_compliant_contacts():
    """The ball crosses the whole sheet within its second step, and the sheet has no contact that could give way."""
    scene = js.load_model(
        '<mujoco><option timestep="0.01" gravity="0 0 0"/><worldbody>'
        '<body name="ball"><freejoint/><geom size="0.02"/></body></worldbody></mujoco>'
    )
    scene.add_body(js.Box((0.005, 1, 1)), (0.75, 0, 0), kind="static", sensor=True)
    state = js.advance(js.set_body(scene.build(), "ball", velocity=(50, 0, 0)), 2)
    assert js.get_body(state, "ball").position[0] == approx(1, abs=1e-4)
    assert state.static.contacts == "compliant" and js.events(state).began.valid.sum() == 1
