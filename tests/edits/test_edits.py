"""Something changed: does the right sleeper notice?"""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxsleep as js
from support.worlds import (
    CRATE,
    CUBE,
    NO_SLEEP,
    PILLAR,
    RIDER,
    STACKS,
    G,
    World,
    awake,
    crates,
    cube_on_slope,
    one_cube,
    poses,
    position,
    replaced,
    run,
    same_bits,
    velocity,
)


@functools.cache
def sleeping_crates():
    state = js.advance(crates(), 400)
    assert not awake(state)
    return state


def sleeping_cube(*arguments, **keywords):
    state = run(one_cube(*arguments, **keywords), 1)
    assert not awake(state)
    return state


PILLAR_EDITS = {
    "shrunk": lambda state, **wake: js.set_body(state, PILLAR, shape=js.Box((1, 0.5, 1)), **wake),
    "moved": lambda state, **wake: js.set_body(state, PILLAR, position=(8, 2, -5), **wake),
    "removed": lambda state, **wake: js.remove(state, PILLAR, **wake),
}


@pytest.mark.parametrize("edit", PILLAR_EDITS)
def test_rider_wakes_at_once_when_its_pillar_goes(edit):
    state = PILLAR_EDITS[edit](sleeping_crates())
    assert awake(state) == {RIDER}
    end = run(state, 2)
    assert position(end, RIDER)[1] == approx(3 if edit == "shrunk" else 0.5, abs=0.01)
    assert same_bits(poses(end, STACKS), poses(state, STACKS))


@pytest.mark.parametrize("edit", PILLAR_EDITS)
@pytest.mark.parametrize("release", ["woken", "hit"])
def test_rider_hangs_without_waking(edit, release):
    state = run(PILLAR_EDITS[edit](sleeping_crates(), wake=False), 2)
    assert same_bits(poses(state, RIDER), poses(sleeping_crates(), RIDER))
    assert not np.any(js.contact_force(state, RIDER))
    state = js.wake_up(state, RIDER) if release == "woken" else js.spawn(state, js.Sphere(0.1), (0, 6, -5))[0]
    assert position(run(state, 2), RIDER)[1] < 3.1


@pytest.mark.parametrize("how", ["spawned", "made dynamic"])
def test_parked_crate_hangs_until_woken(how):
    if how == "spawned":
        state, crate = js.spawn(sleeping_crates(), CRATE, (8, 7, 0), awake=False)
    else:
        state, crate = js.spawn(sleeping_crates(), CRATE, (8, 7, 0), kind="static")
        state = js.set_body(run(state, 0.1), crate, kind="dynamic", wake=False)
    state = run(state, 2)
    assert js.get_body(state, crate).position[1] == 7
    assert js.get_body(run(js.wake_up(state, crate), 2), crate).position[1] == approx(0.5, abs=0.01)


def test_parked_stack_is_one_island():
    state, stack = js.spawn(sleeping_crates(), CRATE, [(8, 7 + i, 0) for i in range(3)], awake=False)
    assert awake(js.wake_up(js.advance(state, 1), stack[2])) == set(stack.index.tolist())


@pytest.mark.parametrize("how", ["set_body", "replace"])
def test_pulling_out_the_bottom_crate_wakes_its_stack(how):
    bottom, *upper = STACKS[1]
    target = position(sleeping_crates(), bottom) + np.float32([0, 0, 6])
    if how == "set_body":
        state = js.set_body(sleeping_crates(), bottom, position=target)
    else:
        state = js.advance(replaced(sleeping_crates(), "position", bottom, target), 1)
    assert awake(state) == set(STACKS[1])
    assert position(run(state, 3), upper)[:, 1].max() < 1.6


def test_static_body_moved_by_replace_wakes_its_rider():
    assert awake(js.advance(replaced(sleeping_crates(), "position", (PILLAR, 0), 8), 1)) == {RIDER}


def test_a_replace_is_still_noticed_after_another_edit():
    state = js.set_body(replaced(sleeping_crates(), "position", (PILLAR, 0), 8), PILLAR, user_data=3, mass=5)
    assert RIDER in awake(js.advance(state, 1))


@pytest.mark.parametrize(("gap", "woken"), [(0, set(STACKS[1])), (-0.1, set(STACKS[1])), (0.05, set())])
def test_body_wakes_what_it_now_touches(gap, woken):
    state, wall = js.spawn(sleeping_crates(), js.Box((0.5, 2, 0.5)), (0, 2, 1 + gap), kind="static")
    assert awake(state) == woken
    assert awake(js.set_body(sleeping_crates(), PILLAR, position=(0, 2, 1.5 + gap))) == woken | {RIDER}


@pytest.mark.parametrize(
    "keywords",
    [
        {"mass": 2},
        {"density": 5},
        {"friction": 0.1},
        {"restitution": 0.5},
        {"gravity_scale": 2},
        {"force": (1e-9, 0, 0)},
        {"torque": (0, 1e-9, 0)},
        {"angular_velocity": (0, 1e-6, 0)},
        {"inertia": (1, 2, 2)},
        {"center_of_mass": (0.1, 0, 0)},
        {"can_sleep": False},
        {"linear_damping": 1},
        {"awake": True},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_any_change_wakes_the_whole_island_and_no_other(keywords):
    assert awake(js.set_body(sleeping_crates(), STACKS[2, 1], **keywords)) == set(STACKS[2])


def test_crate_made_static_leaves_its_island():
    bottom, middle, top = STACKS[0]
    state = js.set_body(sleeping_crates(), middle, kind="static")
    assert awake(state) == {bottom, top}
    assert run(state, 1).bodies.island[STACKS[0]].tolist() == [bottom, -1, top]


def test_writing_back_what_was_read_wakes_nothing():
    everything = np.arange(12)
    body = js.get_body(sleeping_crates(), everything)
    names = ("position", "orientation", "velocity", "force", "kind", "density", "inertia", "friction", "user_data")
    state = js.set_body(sleeping_crates(), everything, shape=js.Box(body.size), **{n: getattr(body, n) for n in names})
    assert not awake(state) and not awake(js.advance(state, 1))


@pytest.mark.slow
def test_tiny_force_in_every_step_moves_a_sleeper():
    state = sleeping_cube(0)
    for _ in range(2400):
        state = js.advance(js.apply_force(state, 1, (0.02, 0, 0)), 1)
    assert (velocity(state, 1)[0], position(state, 1)[0]) == approx((0.2, 1.0), rel=0.02)


def test_constant_force_keeps_a_stuck_cube_awake():
    assert awake(run(js.set_body(sleeping_cube(), 1, force=(0.1, 0, 0)), 2)) == {1}


def test_forces_add_up_and_act_at_their_point():
    state = one_cube(position=(0, 0, 5), gravity_scale=0)
    state = js.apply_force(js.apply_force(state, [1, 1], (120, 0, 0)), 1, (0, 240, 0), point=(0.1, 0, 5))
    cube = js.get_body(js.advance(state, 2), 1)
    assert cube.velocity == approx((1, 1, 0), abs=1e-5)
    assert cube.angular_velocity == approx((0, 0, 0.1 / (0.2**2 / 6)), rel=1e-4, abs=1e-4)


def test_impulse_acts_now():
    cube = js.get_body(js.apply_impulse(sleeping_cube(), 1, (0, 2, 0), point=(0.1, 0, 0.1)), 1)
    assert cube.awake
    assert (cube.velocity[1], cube.angular_velocity[2]) == approx((2, 0.2 / (0.2**2 / 6)), rel=1e-3)


def test_reversed_gravity_lifts_a_sleeper():
    assert position(run(sleeping_cube().replace(gravity=(0, 0, G)), 0.5), 1)[2] - 0.1 == approx(
        G * 0.5**2 / 2, rel=0.02
    )


@pytest.mark.parametrize(
    ("sleep", "woken"), [(NO_SLEEP, {1}), (js.Sleep(linear=0.001), {1}), (js.Sleep(linear=1), set())]
)
def test_stricter_sleep_settings_wake(sleep, woken):
    assert awake(js.advance(sleeping_cube().replace(sleep=sleep), 1)) == woken


@pytest.mark.parametrize(("bodies", "friction"), [([0, 1], 0.1), (0, 0.02)])
def test_less_friction_releases_a_sleeper_on_a_slope(bodies, friction):
    state, uphill = cube_on_slope(20, 0.5)
    state = run(state, 1)
    assert not awake(state)
    speed = -velocity(run(js.set_body(state, bodies, friction=friction), 1), 1) @ uphill
    assert speed == approx(G * (np.sin(np.radians(20)) - 0.1 * np.cos(np.radians(20))), rel=0.02)


def test_kinematic_wall_pushes_a_sleeper():
    state, wall = js.spawn(
        sleeping_cube(), js.Box((0.05, 0.5, 0.5)), (-0.65, 0, 0.5), kind="kinematic", velocity=(0.5, 0, 0)
    )
    assert awake(state) == {int(wall.index)}
    assert position(run(state, 2), 1)[0] == approx(0.5, abs=0.005)


def cube_sleeping_on_a_slab(kind):
    world = World(None)
    world.add(js.Box((5, 5, 0.5)), (0, 0, -0.5), kind=kind)
    world.cube()
    state = run(world.build(), 1)
    assert not awake(state)
    return state


def test_very_slow_lift_carries_a_sleeper():
    start = cube_sleeping_on_a_slab("kinematic")
    end = run(js.set_body(start, 0, velocity=(0, 0, 0.001)), 10)
    assert position(end, 1)[2] - position(start, 1)[2] == approx(0.01, rel=0.02)


def test_belt_stays_put_and_carries_a_sleeper():
    start = cube_sleeping_on_a_slab("static")
    end = run(js.set_body(start, 0, velocity=(1, 0, 0)), 1)
    assert same_bits(poses(end, 0), poses(start, 0))
    assert position(end, 1)[0] == approx(1 - 1 / (2 * 0.5 * G), rel=0.02)


def test_edits_that_change_nothing_do_not_prevent_sleep():
    state = one_cube()
    for _ in range(180):
        cube = js.get_body(state, 1)
        state = js.set_body(state, 1, position=cube.position, orientation=cube.orientation)
        state = js.advance(js.apply_force(state, 1, (0, 0, 0)), 1)
    assert not awake(state)


def test_reused_slot_inherits_nothing():
    world = World()
    world.cube([(0, 0, 0.1), (0, 0, 0.3)])
    state, old = js.advance(world.build(), 110), js.Body(1, 0)
    state = js.remove(js.apply_force(js.set_body(state, old, torque=(0, 0, 1)), old, (50, 0, 0)), old)
    state, new = js.spawn(state, CUBE, (3, 0, 0.1))
    assert (new.index, bool(js.is_valid(state, old)), bool(js.is_valid(state, new))) == (1, False, True)
    assert not js.contacts(state).valid.any() and not np.any(js.contact_force(state, new))
    assert state.bodies.island[1:3].tolist() == [1, 2]
    with pytest.raises(js.InvalidHandle, match="body 1"):
        js.set_body(state, old, mass=2)
    state = js.advance(state, 100)
    assert 1 in awake(state)
    assert position(state, [1, 2]) == approx(np.array([(3, 0, 0.1), (0, 0, 0.1)]), abs=1e-3)


def test_put_to_sleep_stops_whole_islands_but_spares_the_sleepless():
    state = js.set_body(js.advance(crates(), 20), STACKS[1, 2], can_sleep=False)
    state = js.put_to_sleep(state, STACKS[:2, 0])
    assert awake(state) == {*STACKS[1], *STACKS[2], RIDER}
    assert same_bits(poses(js.advance(state, 5), STACKS[0]), poses(state, STACKS[0]))


@pytest.mark.parametrize("steps", [100, 240], ids=["awake", "asleep"])
def test_stacked_cubes_carry_their_weight(steps):
    world = World()
    cubes = world.cube([(0, 0, 0.1 + 0.2 * i) for i in range(3)])
    state = js.advance(world.build(), steps)
    assert bool(awake(state)) == (steps == 100)
    assert [js.contact_force(state, cube, cube - 1)[2] for cube in cubes] == approx([3 * G, 2 * G, G], rel=0.02)
    assert js.contact_force(state, cubes)[:, 2] == approx(G, rel=0.02)
    found = js.contacts(state)
    for cube in cubes:
        rows = np.asarray(found.valid & (found.body_a == cube - 1) & (found.body_b == cube))
        assert rows.sum() == 4
        assert found.force[rows].sum(0) == approx((0, 0, (4 - cube) * G), abs=0.1)
        assert found.normal[rows] == approx(np.tile((0, 0, 1), (4, 1)), abs=1e-3)
        assert found.point[rows, 2] == approx(0.2 * (cube - 1), abs=1e-3)


def test_contact_force_of_a_bounce_is_its_change_of_momentum():
    state = js.advance(one_cube(position=(0, 0, 0.104), velocity=(0, 0, -2), restitution=0.5), 1)
    assert js.contact_force(state, 1)[2] == approx((velocity(state, 1)[2] + 2) * 240 + G, rel=1e-3)


@pytest.mark.parametrize(("given", "mass"), [({"mass": 3}, 3), ({"density": 500}, 500 * 4 / 3 * np.pi * 0.3**3)])
def test_new_shape_keeps_the_density_unless_a_mass_was_given(given, mass):
    world = World()
    world.add(CUBE, (0, 0, 1), **given)
    ball = js.get_body(js.set_body(world.build(), 1, shape=js.Sphere(0.3)), 1)
    assert ball.mass == approx(mass, rel=1e-5)
    assert ball.inertia == approx(2 / 5 * mass * 0.3**2 * np.eye(3), rel=1e-5)


def test_new_mass_scales_a_given_inertia():
    tensor = np.array([(2, 0.5, 0), (0.5, 3, 0), (0, 0, 4)])
    assert js.get_body(js.set_body(one_cube(inertia=tensor), 1, mass=2), 1).inertia == approx(2 * tensor, rel=1e-6)


def test_each_world_gets_its_own_edit():
    def edit(state, victim, shape, spawns):
        state = js.remove(state, victim)
        return js.spawn(state, shape, (8, 7, 0), where=spawns)

    batch = js.replicate(sleeping_crates(), 3)
    batch, new = jax.vmap(edit)(batch, np.array([PILLAR, -1, 2]), np.array([1, 2, 3]), np.array([True, True, False]))
    assert new.index.tolist() == [PILLAR, 12, -1]
    assert [set(np.flatnonzero(row)) for row in batch.bodies.awake] == [{PILLAR, RIDER}, {12}, {1, 3}]
    assert jax.vmap(js.get_body)(batch, new).size == approx(np.array([(0.1, 0.1, 0.1), (0.1, 0, 0), (0, 0, 0)]))
    assert not batch.status.any()


def test_mask_edits_take_one_row_per_slot_and_skip_free_slots():
    mask = np.arange(24) >= RIDER
    state = js.set_body(sleeping_crates(), mask, mass=np.where(np.arange(24) == RIDER, RIDER + 1, 0))
    assert (awake(state), state.bodies.mass[RIDER], state.bodies.mass[1], state.status) == ({RIDER}, RIDER + 1, 1, 0)


def _random_edit(random, sites):
    """One edit of a row of stacks on platforms. Every body only ever falls flat, so the outcome is not chaotic."""
    site = random.integers(len(sites))
    x, platform, cubes = sites[site]
    cube, amount, away = (
        cubes[random.integers(len(cubes))],
        random.uniform(0.2, 1),
        (x, 2 + len(cubes) + random.integers(50), 0.1),
    )

    def lower(state):
        return js.set_body(
            state, platform, shape=js.Box((0.4, 0.4, amount * float(js.get_body(state, platform).size[2])))
        )

    edits = [
        lower,
        lambda state: js.remove(state, platform),
        lambda state: js.remove(state, cube),
        lambda state: js.set_body(state, platform, position=(x, -3, 0)),
        lambda state: replaced(state, "position", (platform, 1), -3),
        lambda state: js.set_body(state, cube, position=away),
        lambda state: replaced(state, "position", cube, np.float32(away)),
        lambda state: js.set_body(state, cube, mass=1 + amount),
        lambda state: js.set_body(state, cube, kind="static" if amount < 0.6 else "dynamic"),
        lambda state: js.apply_impulse(state, cube, (0, 0, amount)),
        lambda state: js.apply_force(state, cube, (0, 0, 200 * amount)),
        lambda state: state.replace(gravity=(0, 0, -5 - 5 * amount)),
        lambda state: js.spawn(state, CUBE, (x, 0, 1.5), mass=1)[0],
    ]
    edit = edits[random.integers(len(edits))]
    return lambda state: edit(state) if js.is_valid(state, [platform, cube]).all() else state


@given(st.integers(0, 2**31))
def test_random_edits_end_in_the_same_poses_with_and_without_sleep(seed):
    random, world = np.random.default_rng(seed), World()
    sites = []
    for x in (-2, 0, 2):
        platform = world.add(js.Box((0.4, 0.4, 0.3)), (x, 0, 0), kind="static")
        cubes = [
            world.add(js.Box((half, half, 0.1)), (x, 0, 0.4 + 0.2 * i), mass=1)
            for i, half in enumerate((0.3, 0.25, 0.2))
        ]
        sites.append((x, platform, cubes))
    sleepy = run(world.build(), 1)
    restless = run(world.build().replace(sleep=NO_SLEEP), 1)
    for _ in range(6):
        edit = _random_edit(random, sites)
        sleepy, restless = run(edit(sleepy), 2), run(edit(restless), 2)
        dynamic = np.flatnonzero(sleepy.bodies.island >= 0)
        assert not awake(sleepy)
        assert position(sleepy, dynamic) == approx(position(restless, dynamic), abs=2e-3)
        support = np.asarray(js.contact_force(sleepy, np.where(sleepy.bodies.alive, np.arange(24), -1)))[dynamic, 2]
        assert support == approx(-np.asarray(sleepy.bodies.mass)[dynamic] * float(sleepy.gravity[2]), rel=0.02)


@pytest.mark.parametrize("twice", [[1, 1], ["ball", 2, 1], [-1, 2, -1, 2]])
def test_body_that_is_named_twice_is_refused(twice):
    world = World()
    world.cube(name="ball")
    world.cube((1, 0, 0.1))
    with pytest.raises(ValueError, match="body .* is named twice"):
        js.set_body(world.build(), twice, mass=np.arange(1, len(twice) + 1))
    assert js.set_body(world.build(), [-1, 2, -1], mass=[1, 5, 3]).bodies.mass[2] == 5
