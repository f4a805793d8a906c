"""Islands, falling asleep and being woken by contact."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.sparse.csgraph import connected_components

import jaxsleep as js
from support.worlds import (
    BALL,
    NO_SLEEP,
    STRUCK,
    TOWER_BOXES,
    G,
    World,
    awake,
    crates,
    cube_on_slope,
    history,
    one_cube,
    poses,
    position,
    run,
    same_bits,
    towers,
    velocity,
)


def test_towers_form_five_islands_and_sleep_within_a_second():
    state = run(towers(), 1)
    assert state.bodies.island.tolist() == [-1, *np.repeat([1, 6, 11, 16], 5), BALL, -1, -1]
    assert not awake(state)


def test_resting_cube_sleeps_after_the_set_time():
    _, frames = history(one_cube(settings={"sleep": js.Sleep(time=0.25)}), 80)
    assert 60 <= frames["awake"][:, 1].sum() + 1 <= 66


def test_counters_follow_the_step():
    moving, resting = js.advance(towers(), 60).counters, run(towers(), 1).counters
    assert (moving.awake_bodies, moving.islands, moving.contacts, moving.solved_contacts) == (21, 5, 21, 21)
    assert (resting.awake_bodies, resting.islands, resting.contacts, resting.solved_contacts) == (0, 5, 21, 0)


def assert_ball_wakes_one_tower(asleep, kicked):
    end, frames = history(kicked, 720)
    assert set(np.flatnonzero(frames["awake"].any(0))) == {BALL, *STRUCK}
    assert len(set(frames["awake"][:, STRUCK].argmax(0))) == 1
    others = np.setdiff1d(TOWER_BOXES, STRUCK)
    assert same_bits(poses(end, others), poses(asleep, others))
    return frames


def test_kicked_ball_wakes_one_whole_tower_in_the_step_of_the_hit():
    asleep = run(towers(), 1)
    frames = assert_ball_wakes_one_tower(asleep, js.set_body(asleep, BALL, velocity=(0, 4, 0)))
    hit = frames["awake"][:, STRUCK[0]].argmax()
    assert frames["position"][hit - 1, BALL, 1] + 0.08 < -0.05 + 1e-4
    assert frames["position"][hit, BALL, 1] + 0.08 > -0.05 - 2e-3


def test_one_step_of_force_kicks_the_ball_once():
    asleep = run(towers(), 1)
    pushed = js.apply_force(asleep, BALL, (0, 4 * 240 * float(asleep.bodies.mass[BALL]), 0))
    speed = assert_ball_wakes_one_tower(asleep, pushed)["velocity"][:, BALL, 1]
    assert speed[0] == approx(4, rel=0.02)
    assert speed.max() == speed[0]


def test_sleeping_crates_keep_every_bit():
    asleep = js.advance(crates(), 400)
    assert not awake(asleep)
    _, frames = history(asleep, 300, every=30)
    assert all(same_bits(pose, poses(asleep)) for pose in zip(frames["position"], frames["orientation"], strict=True))
    assert not frames["velocity"].any() and not frames["angular_velocity"].any()


def expected_islands(touching, dynamic):
    _, component = connected_components(touching & dynamic & dynamic[:, None], directed=False)
    return np.where(dynamic, (component[:, None] == component).argmax(1), -1)


@given(st.integers(0, 2**31))
def test_labels_agree_with_scipy_and_static_bodies_join_nothing(seed):
    random = np.random.default_rng(seed)
    cells = np.indices((4, 4, 3)).reshape(3, -1).T[random.permutation(48)[:24]]
    dynamic = random.random(24) < 0.8
    world = World(None, gravity=(0, 0, 0))
    world.add(js.Sphere(0.1), 0.2 * cells, kind=np.where(dynamic, "dynamic", "static"), awake=random.random(24) < 0.5)
    touching = abs(cells[:, None] - cells).sum(-1) == 1
    assert js.advance(world.build(), 1).bodies.island.tolist() == expected_islands(touching, dynamic).tolist()


def test_island_splits_when_its_bodies_part():
    world = World(0)
    world.cube([(0, 0, 0.1), (0.2, 0, 0.1)])
    joined = js.advance(world.build(), 5)
    parted = js.advance(js.set_body(joined, 2, velocity=(1, 0, 0)), 5)
    assert (joined.bodies.island[2], parted.bodies.island[2]) == (1, 2)


def test_cube_on_a_frictionless_slope_does_not_sleep_at_its_turning_point():
    state, uphill = cube_on_slope(1, 0, speed=0.5)
    _, frames = history(state, 1440, every=4)
    along, braking = frames["position"][:, 1] @ uphill, G * np.sin(np.radians(1))
    assert ((along.argmax() + 1) / 60, along.max()) == approx((0.5 / braking, 0.5**2 / 2 / braking), rel=0.02)
    assert frames["awake"][:, 1].all() and along[-1] < 0


@pytest.mark.parametrize("gravity", [0.05, 0.002])
def test_nothing_sleeps_in_the_air(gravity):
    landing = (2 / gravity) ** 0.5
    _, frames = history(
        one_cube(position=(0, 0, 1.1), settings={"gravity": (0, 0, -gravity)}), round(landing * 1.05 * 240), every=8
    )
    landed = (frames["position"][:, 1, 2] < 0.1001).argmax()
    assert (landed + 1) / 30 == approx(landing, rel=0.02)
    assert frames["awake"][:landed, 1].all()


def test_one_sleepless_box_keeps_only_its_tower_awake():
    assert awake(run(towers(can_sleep=TOWER_BOXES != 8), 2)) == set(STRUCK)


def test_struck_sleeper_wakes_already_supported():
    world = World(0)
    world.add(js.Sphere(0.1), [(0, 0, 0.1), (1.2, 0, 0.1)], mass=1, friction=0, velocity=[(1, 0, 0), (0, 0, 0)])
    before = run(world.build(), 0.9)
    assert awake(before) == {1}
    end, frames = history(before, 48)
    assert velocity(end, [1, 2])[:, 0] == approx(0.5, rel=0.02)
    assert abs(frames["velocity"][:, 2, 2]).max() < 0.005


def test_sleep_changes_no_resting_pose():
    for a, b in zip(poses(run(towers(), 2)), poses(run(towers(sleep=NO_SLEEP), 2)), strict=True):
        assert a == approx(b, abs=1e-3)


def test_infinite_angular_threshold_leaves_only_the_linear_one():
    def spinning(sleep):
        return run(one_cube(0, angular_velocity=(0, 0, 0.2), settings={"sleep": sleep}), 1)

    assert awake(spinning(js.Sleep(linear=500))) == {1}  # so lax that its turning is no drift
    assert not awake(spinning(js.Sleep(linear=500, angular=np.inf)))


def test_near_miss_wakes_nothing():
    world = World(0)
    world.cube([(0, 0, 0.1), (-1.5, 0.203, 0.1)], velocity=[(0, 0, 0), (1, 0, 0)])
    end, frames = history(run(world.build(), 1), 240)
    assert not frames["awake"][:, 1].any()
    assert position(end, 2) == approx((0.5, 0.203, 0.1), abs=1e-3)
