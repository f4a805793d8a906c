"""Events, sensors, layers and hooks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.shape_scenes import TABLE, Yard, on
from support.worlds import CUBE, G, World, awake, one_cube, position, run, same_bits, velocity

BALL = js.Sphere(0.05)
WORLDS = [World, pytest.param(Yard, marks=pytest.mark.xdist_group("yard"))]


def listed(state, **keywords):
    found, log = jax.device_get(js.events(state, **keywords)), []
    for name in ("began", "ended", "impacts"):
        rows = getattr(found, name)
        log += [
            (name + " sensing" * bool(rows.sensor[i]), rows.body_a[i], rows.body_b[i])
            for i in np.flatnonzero(rows.valid)
        ]
    return log + [(name, slot) for name in ("woke", "fell_asleep") for slot in np.flatnonzero(getattr(found, name))]


def logged(state, steps, **keywords):
    log = []
    for _ in range(steps):
        log += listed(state := js.advance(state, 1), **keywords)
    return state, log


@pytest.mark.parametrize(
    ("ground", "shape"),
    [
        (None, CUBE),
        *(pytest.param(*x, marks=pytest.mark.xdist_group("yard")) for x in [("mesh", CUBE), ("field", TABLE)]),
    ],
)
def test_contact_begins_once_outlasts_sleep_and_ends_on_removal(ground, shape):
    world = on(ground) if ground else World()
    world.add(shape, (0.02, 0.03, 0.4))
    state, log = logged(world.build(), 300)
    assert log == [("began", 0, 1), ("impacts", 0, 1), ("fell_asleep", 1)]
    state, log = logged(js.wake_up(state, 1), 200)
    assert log == [("woke", 1), ("fell_asleep", 1)]
    assert logged(js.remove(state, 1), 5)[1] == [("ended", 0, 1)]


@pytest.mark.xdist_group("yard")
def test_rolling_from_triangle_to_triangle_is_one_contact():
    yard = on("mesh")
    yard.add(js.Sphere(0.1), (0, 0.02, 0.1), velocity=(2, 0, 0), angular_velocity=(0, 20, 0))
    assert logged(yard.build(), 120, force_threshold=100)[1] == [("began", 0, 1)]


@pytest.mark.parametrize("make", WORLDS)
def test_body_that_takes_the_place_of_a_removed_one_has_a_contact_of_its_own(make):
    world = make()
    world.cube()
    state, _ = js.spawn(js.remove(run(world.build(), 1), 1), CUBE, (0, 0, 0.1))
    assert logged(state, 3, force_threshold=100)[1] == [("began", 0, 1), ("ended", 0, 1)]


def test_impact_has_the_force_that_stops_the_body_and_must_beat_the_threshold():
    state = js.advance(one_cube(position=(0, 0, 0.105), velocity=(0, 0, -3)), 1)
    force = 3 * 240 + G
    assert float(js.events(state).impacts.force.max()) == approx(force, rel=0.02)
    assert ("impacts", 0, 1) in listed(state, force_threshold=0.9 * force)
    assert ("impacts", 0, 1) not in listed(state, force_threshold=1.1 * force)


@pytest.mark.parametrize("make", WORLDS)
@pytest.mark.parametrize("speed", [0, 150])
def test_ball_falls_through_a_sensor_with_one_event_each_way_and_no_force(make, speed):
    world = make(None)
    world.add(js.Box((0.3, 0.3, 0.02)), (0, 0, -0.3), kind="static", sensor=True)
    world.add(BALL, [(0, 0, 0), (0.4, 0, 0)], velocity=(0, 0, -speed))
    state, log = logged(world.build(), 120)
    assert log == [("began sensing", 0, 1), ("ended sensing", 0, 1)]
    assert position(state, 1)[2] == position(state, 2)[2]


def test_kinematic_sensor_notices_a_sleeper_and_a_wall_and_wakes_nothing():
    world = World()
    world.cube()
    world.add(CUBE, (0.6, 0, 0.1), kind="static")
    world.add(BALL, (-0.3, 0, 0.1), kind="kinematic", sensor=True)
    state, log = logged(js.set_body(run(world.build(), 1), 3, velocity=(2, 0, 0)), 150)
    assert log == [("woke", 3), *((f"{what} sensing", slot, 3) for slot in (1, 2) for what in ("began", "ended"))]


def test_support_that_becomes_a_sensor_drops_its_load():
    state = js.set_body(run(one_cube(), 1), 0, sensor=True)
    assert awake(state) == {1}
    state, log = logged(state, 120)
    assert sorted(log) == [("began sensing", 0, 1), ("ended", 0, 1), ("woke", 1)]
    assert position(state, 1)[2] == approx(0.1 - G / 8, rel=0.01)


def test_detect_collisions_finds_contacts_and_moves_nothing():
    state = one_cube(position=(0, 0, 0.09))
    after = js.detect_collisions(state)
    found = js.contacts(after)
    assert np.asarray(found.depth[found.valid]) == approx([0.01] * 4, abs=1e-6)
    assert listed(after) == [("began", 0, 1)] and listed(js.detect_collisions(after)) == []
    assert same_bits(*((s.bodies.position, s.bodies.velocity, s.time) for s in (state, after)))


@pytest.mark.parametrize("make", WORLDS)
def test_layers_let_bodies_share_a_place_without_an_island_until_a_mask_changes(make):
    world = make()
    world.cube((0, 0, 0.1), collision_layer=2, collision_mask=~4)
    world.cube((0.05, 0, 0.5), collision_layer=4)
    state = run(world.build(), 1.5)
    assert position(state, [1, 2]) == approx(np.array([(0, 0, 0.1), (0.05, 0, 0.1)]), abs=1e-3)
    assert (state.bodies.island[1:3].tolist(), awake(state)) == ([1, 2], set())
    assert awake(js.set_body(state, 2, position=(0.04, 0, 0.1))) == {2}
    state = js.set_body(state, 1, collision_mask=-1)
    assert awake(state) == {1, 2}
    assert np.linalg.norm(np.diff(position(run(state, 2), [1, 2]), axis=0)) > 0.199


PLATFORM, BELT, GHOST = 1, 2, 3


def unless_ghost(pair, user):
    return user["solid"] | ((pair.user_data_a[0] != GHOST) & (pair.user_data_b[0] != GHOST))


def one_way_or_belt(contact, user):
    role = contact.user_data_a[0]
    from_above = (contact.normal[2] > 0.7) & (contact.depth < 0.01) & (contact.velocity[2] < 0.01)
    drag = jnp.where(role == BELT, user["belt"], 0)
    return contact.replace(enabled=(role != PLATFORM) | from_above, surface_velocity=drag)


HOOKS = js.Hooks(filter_pair=unless_ghost, modify_contact=one_way_or_belt)


def hooked(role, **ball):
    world = World(None, slots=3, shapes=(CUBE, BALL), hooks=HOOKS)
    world.add(js.Box((2, 1, 0.02)), (0, 0, 0.98), kind="static", user_data=role)
    world.add(**{"shape": BALL} | ball)
    return world.build().replace(
        user={"solid": False, "belt": np.array([1, 0, 0], "float32"), "key": jax.random.key(0)}
    )


@pytest.mark.xdist_group("hooks")
@pytest.mark.parametrize("speed", [4, 12])
def test_one_way_platform_lets_a_ball_up_and_then_carries_it(speed):
    state, log = logged(hooked(PLATFORM, position=(0, 0, 0.5), velocity=(0, 0, speed)), 72)
    assert log == [] and position(state, 1)[2] == approx(0.5 + 0.3 * speed - G * 0.045, rel=0.01)
    state = run(state, 4)
    assert position(state, 1)[2] == approx(1.05, abs=1e-3) and not awake(state)


@pytest.mark.xdist_group("hooks")
def test_filtered_pair_neither_touches_nor_joins_an_island_and_follows_the_user_data():
    state, _ = js.spawn(hooked(0, shape=CUBE, position=(0, 0, 1.1)), CUBE, (0, 0, 1.3), user_data=GHOST)
    ghostly, solid = run(state, 0.2), run(state.replace(user=state.user | {"solid": True}), 0.2)
    assert (ghostly.bodies.island.tolist(), solid.bodies.island.tolist()) == ([-1, 1, 2], [-1, 1, 1])
    assert [position(s, 2)[2] for s in (ghostly, solid)] == approx([1.3 - G * 0.02, 1.3], abs=2e-3)


@pytest.mark.xdist_group("hooks")
def test_hook_makes_a_belt_and_must_be_given_again_to_a_loaded_state(tmp_path):
    js.save(hooked(BELT, shape=CUBE, position=(0, 0, 1.1)), tmp_path / "belt")
    with pytest.raises(TypeError, match="filter_pair and modify_contact.*hooks="):
        js.load(tmp_path / "belt")
    state = run(js.load(tmp_path / "belt", hooks=HOOKS), 1)
    assert (position(state, 1)[0], velocity(state, 1)[0]) == approx((1 - 1 / G, 1), rel=0.02)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"filter_pair": lambda pair, user: pair.position_a > 0}, "one True or False"),
        ({"modify_contact": lambda contact, user: True}, "must return the contact"),
        ({"modify_contact": lambda contact, user: contact.replace(depth=0)}, "not depth"),
        ({"filter_pair": 3}, "must be a function"),
    ],
)
def test_wrong_hook_says_what_it_should_do(hooks, message):
    with pytest.raises((TypeError, ValueError), match=message):
        js.step(one_cube(settings={"hooks": js.Hooks(**hooks)}))
