"""The character is 1.8 m tall and of 1 kg, and walks at 4 m/s with dt = 1/60."""

import jax
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.shape_scenes import FLOOR, GROUNDS, on
from support.worlds import CRATE, G, awake, position, run, slope

pytestmark = pytest.mark.xdist_group("yard")

DT, HERO = 1 / 60, 1
BOX, CAPSULE = js.Box((0.35, 0.35, 0.9)), js.Capsule(0.35, 0.55)
SHAPES = pytest.mark.parametrize("shape", [BOX, CAPSULE])
STANDING = 0.907  # with its skin of 1% of its width


def yard_with(shape=BOX, ground="plane", at=(0, 0, STANDING), **keywords):
    yard = on(ground, dt=DT)
    yard.character(shape, at, mass=1, **keywords)
    return yard


def walk(state, steps, speed=(4, 0), push_factor=1.0, fall=0.0):
    """The final state, and for each step the move, the positions and the velocities before the step."""
    log = []
    for _ in range(steps):
        state, move = js.move_and_slide(state, HERO, (*speed, fall - G * DT), push_factor=push_factor)
        fall = float(move.velocity[2])
        log.append({"move": move, "velocity": state.bodies.velocity, "awake": state.bodies.awake})
        state = js.advance(state, 1)
        log[-1]["position"] = state.bodies.position
    js.check(state)
    return state, jax.tree.map(lambda *x: np.stack(x), *jax.device_get(log))


def pushing(mass, push_factor=1.0):
    yard = yard_with()
    yard.add(CRATE, (1.5, 0, 0.5), mass=mass)
    return walk(run(yard.build(), 1), 90, push_factor=push_factor)


@pytest.mark.slow
def test_crates_get_the_impulse_of_a_plastic_collision_and_the_lightest_goes_furthest():
    travel = []
    for mass in (1, 20, 200):
        state, log = pushing(mass)
        first = (log["move"].collisions.body == 2).any(1).argmax()
        assert log["velocity"][first, 2] == approx([4 / (1 + mass), 0, 0], rel=0.02, abs=1e-4)
        assert log["move"].collisions.impulse[first].sum(0) == approx([4 * mass / (1 + mass), 0, 0], abs=1e-3)
        travel.append(position(state, 2)[0] - 1.5)
    assert travel[0] > 0.5 and travel[0] > travel[1] > travel[2]


@pytest.mark.slow
def test_push_factor_scales_the_impulse_and_zero_leaves_the_crate_asleep():
    log = pushing(20, 3.0)[1]
    assert log["velocity"][(log["move"].collisions.body == 2).any(1).argmax(), 2, 0] == approx(12 / 21, rel=0.02)
    state, log = pushing(1, 0.0)
    assert not log["awake"].any() and position(state, [HERO, 2])[:, 0] == approx([0.65, 1.5], abs=0.01)


@SHAPES
def test_standing_on_a_crate_does_not_push_it(shape):
    yard = yard_with(shape, at=(0.1, 0, 2.5))
    yard.add(CRATE, (0, 0, 0.5), mass=1)
    state, log = walk(yard.build(), 220, (0, 0), 2.0)
    assert not log["move"].on_floor[:15].any() and log["move"].on_floor[40:].all()
    assert position(state, [HERO, 2]) == approx(np.array([(0.1, 0, 1 + STANDING), (0, 0, 0.5)]), abs=2e-3)


def test_walking_into_a_sleeping_stack_wakes_all_of_it():
    yard = yard_with()
    yard.add(CRATE, [(1.5, 0, 0.5 + i) for i in range(3)], mass=2)
    start = run(yard.build(), 2)
    state, log = walk(start, 90)
    assert not awake(start) and log["awake"][log["awake"].any(1).argmax(), 2:5].all()
    assert np.linalg.norm(position(state, 4) - position(start, 4)) > 0.1


@SHAPES
@pytest.mark.parametrize("speed", [4, 0.7])
@pytest.mark.parametrize(("height", "climbs"), [(0.2, True), (0.29, True), (0.35, False), (0.5, False)])
def test_it_climbs_steps_within_its_limit(shape, speed, height, climbs):
    yard = yard_with(shape)
    yard.add(js.Box((3, 3, height / 2)), (3.6, 0, height / 2), kind="static")
    state, log = walk(yard.build(), round(1.2 / speed / DT), (speed, 0))
    assert position(state, HERO)[2] == approx(STANDING + height * climbs, abs=2e-3) and log["move"].on_floor.all()
    assert position(state, HERO)[0] > 1 if climbs else position(state, HERO)[0] < 0.27


@SHAPES
@pytest.mark.parametrize("surface", [js.Plane(), FLOOR])
@pytest.mark.parametrize(("degrees", "climbs"), [(30, True), (43, True), (48, False), (60, False)])
def test_it_climbs_ramps_within_its_limit_and_does_not_slip_on_them(shape, surface, degrees, climbs):
    yard = yard_with(shape)
    yard.add(surface, (1, 0, 0), orientation=slope(degrees)[2], kind="static")
    state, log = walk(yard.build(), 36)
    assert log["move"].on_floor.all()
    if climbs:
        assert position(state, HERO)[0] == approx(2.4, abs=0.01) and position(state, HERO)[2] > 1.7
        assert position(walk(state, 30, (0, 0))[0], HERO) == approx(position(state, HERO), abs=1e-3)
        state, log = walk(state, 36, (-4, 0))
        assert log["move"].on_floor.all() and position(state, HERO) == approx([0, 0, STANDING], abs=0.01)
    else:
        assert log["position"][:, HERO, 2] == approx(STANDING, abs=0.01)


@SHAPES
@pytest.mark.parametrize("ground", GROUNDS)
def test_it_slides_along_a_wall_and_stops_in_a_corner(shape, ground):
    yard = yard_with(shape, ground)
    yard.add(js.Box((0.1, 3, 1)), (1.1, 0, 1), kind="static")
    yard.add(js.Box((3, 0.1, 1)), (0, 2.6, 1), kind="static")
    state, log = walk(yard.build(), 60, (8**0.5, 8**0.5))
    assert log["position"][29, HERO] == approx([0.643, 8**0.5 / 2, STANDING], abs=2e-3)
    assert log["move"].velocity[29] == approx([0, 8**0.5, 0], abs=1e-3)
    walls = log["move"].collisions.body[29] == 2
    assert log["move"].collisions.normal[29][walls] == approx(np.array([(-1, 0, 0)]), abs=1e-4)
    assert position(state, [HERO, 2]) == approx(np.array([(0.643, 2.143, STANDING), (1.1, 0, 1)]), abs=2e-3)


@SHAPES
def test_it_keeps_to_stairs_going_down_but_falls_off_a_ledge(shape):
    yard = yard_with(shape, at=(0, 0, 1.4 + STANDING))
    yard.add(js.Box([(1, 1, 0.7), (2, 1, 0.6), (3, 1, 0.5)]), [(0, 0, 0.7), (0, 0, 0.6), (0, 0, 0.5)], kind="static")
    state, log = walk(yard.build(), 100)
    on_floor, x = log["move"].on_floor, log["position"][:, HERO, 0]
    assert on_floor[x < 3.1].all() and not on_floor[(x > 3.5) & (x < 4.5)].any() and on_floor[-1]
    assert position(state, HERO)[2] == approx(STANDING, abs=2e-3)


def test_it_jumps_and_is_stopped_by_a_ceiling():
    yard = yard_with()
    assert walk(yard.build(), 70, (0, 0), fall=5)[1]["position"][:, HERO, 2].max() == approx(
        STANDING + 12.5 / G, abs=0.05
    )
    yard.add(js.Box((1, 1, 0.1)), (0, 0, 2.4), kind="static")
    log = walk(yard.build(), 40, (0, 0), fall=5)[1]
    assert log["position"][:, HERO, 2].max() == approx(1.393, abs=2e-3) and log["move"].on_floor[-1]


@SHAPES
@pytest.mark.parametrize(
    "motion",
    [{"velocity": (2, 1, 0)}, {"velocity": (0, 0, 3)}, {"velocity": (1, 0, -3)}, {"angular_velocity": (0, 0, np.pi)}],
)
def test_it_rides_a_platform_without_lag(shape, motion):
    yard = yard_with(shape, at=(1, 0, 5.1 + STANDING))
    yard.add(js.Box((2, 2, 0.1)), (0, 0, 5), kind="kinematic", **motion)
    _, log = walk(yard.build(), 60, (0, 0))
    angle = motion.get("angular_velocity", (0, 0, 0))[2] * DT * np.arange(1, 61)
    expected = np.stack([np.cos(angle), np.sin(angle), 0.1 + STANDING + 0 * angle], 1)
    assert log["position"][:, HERO] - log["position"][:, 2] == approx(expected, abs=2e-3)
    assert log["move"].on_floor.all()


def test_it_gets_out_of_the_ground_passes_sensors_and_other_layers_and_is_sensed():
    yard = yard_with(at=(0, 0, 0.6), collision_mask=1)
    yard.add(CRATE, (1, 0, 0.5), kind="static", collision_layer=2)
    yard.add(CRATE, (2.8, 0, 0.5), kind="static", sensor=True)
    state, _ = walk(yard.build(), 30)
    assert position(state, HERO) == approx([2, 0, STANDING], abs=2e-3)
    began = js.events(state).began
    assert (began.body_b[began.valid].tolist(), began.sensor[began.valid].tolist()) == ([3], [True])


def test_only_a_character_of_one_convex_shape_can_be_moved():
    with pytest.raises(ValueError, match="body 0 is no character"):
        js.move_and_slide(yard_with().build(), 0, (1, 0, 0))
    with pytest.raises(ValueError, match="push_factor"):
        js.move_and_slide(yard_with().build(), HERO, (1, 0, 0), push_factor=-1)
    with pytest.raises(ValueError, match="one convex shape"):
        js.Scene().add_character([js.Collider(BOX)] * 2)
    with pytest.raises(ValueError, match="max_slope .* radians"):
        js.Scene().add_character(BOX, max_slope=45)
