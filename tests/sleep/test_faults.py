"""What goes wrong at run time sets a status bit, stays in its world, and can be explained and mended."""

import jax
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.worlds import (
    BALL,
    CUBE,
    STRUCK,
    TOWER_BOXES,
    World,
    awake,
    one_cube,
    poses,
    position,
    replaced,
    run,
    same_bits,
    towers,
    world_at,
)


@pytest.mark.parametrize("name", ["position", "orientation", "velocity", "angular_velocity", "mass"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_body_freezes_only_its_island_in_its_world(name, value):
    start = js.replicate(js.advance(towers(), 10), 3)
    clean, end = js.advance(start, 20), js.advance(replaced(start, name, (1, 8), value), 20)
    assert end.status.tolist() == [0, js.Status.NON_FINITE, 0]
    assert same_bits(world_at(end, [0, 2]), world_at(clean, [0, 2]))
    others, mates = np.setdiff1d(TOWER_BOXES, STRUCK), np.setdiff1d(STRUCK, 8)
    assert same_bits(poses(world_at(end, 1), others), poses(world_at(clean, 1), others))
    assert same_bits(poses(world_at(end, 1), mates), poses(world_at(start, 1), mates))
    assert not end.bodies.awake[1, STRUCK].any()
    with pytest.raises(js.SimulationError, match="world 1 met NaN or infinity in body 8 at step 10"):
        js.check(end)
    assert same_bits(js.advance(js.where(end.status != 0, clean, end), 5), js.advance(clean, 5))


@pytest.mark.parametrize("name", ["velocity", "force", "torque", "friction", "linear_damping"])
def test_traced_nan_is_quarantined(name):
    start = js.advance(towers(), 10)
    value = np.full(() if name in ("friction", "linear_damping") else 3, np.nan, np.float32)
    end = js.advance(jax.jit(lambda state, x: js.set_body(state, 8, **{name: x}))(start, value), 5)
    assert end.status == js.Status.NON_FINITE
    assert same_bits(poses(end, STRUCK), poses(start, STRUCK))
    assert BALL in awake(end) and np.isfinite(end.bodies.position).all()


def test_overflow_within_a_step_leaves_finite_poses():
    end = js.advance(js.set_body(js.advance(towers(), 10), BALL, mass=1e-20, torque=(1e30, 0, 0)), 5)
    assert end.status == js.Status.NON_FINITE
    assert np.isfinite(end.bodies.position).all() and np.isfinite(end.bodies.orientation).all()


@pytest.mark.xdist_group("faults")
def test_full_contact_table_is_reported_and_resize_continues():
    def falling(contacts):
        world = World(contacts=contacts, slots=13, shapes=())
        world.cube([(0.5 * i, 0, 0.1 if i < 6 else 1) for i in range(12)])
        return world.build()

    before = js.advance(falling(8), 20)
    js.check(before)
    overflowed = js.advance(before, 90)
    assert overflowed.status == js.Status.CONTACT_OVERFLOW
    with pytest.raises(js.SimulationError, match=r"needs 12, has 8\).\s+Build with Capacity\(contacts=12\)"):
        js.check(overflowed)
    roomy = js.Capacity(contacts=12)
    end = run(js.resize(before, roomy), 1)
    assert end.status == 0
    assert same_bits(poses(end), poses(js.advance(falling(12), 260)))
    # Resizing too late still finds the pairs that were lost.
    assert position(run(js.resize(overflowed, roomy), 2), slice(1, 13))[:, 2] == approx(0.1, abs=1e-3)


def test_spawn_without_a_free_slot_sets_a_bit_and_resize_makes_room():
    world = World(slots=14, contacts=20)
    world.cube([(0.5 * i, 0, 0.1) for i in range(13)])
    full = world.build()
    state, handle = js.spawn(full, CUBE, (0, 0, 1))
    assert (state.status, handle.index) == (js.Status.BODY_OVERFLOW, -1)
    assert same_bits(state.bodies, full.bodies)
    with pytest.raises(js.SimulationError, match="spare_bodies"):
        js.check(state)
    state, handle = js.spawn(js.resize(state, js.Capacity(spare_bodies=10)), CUBE, (0, 0, 1))
    end = run(state, 2)
    assert end.status == 0
    assert js.get_body(end, handle).position == approx((0, 0, 0.3), abs=1e-3)


@pytest.mark.parametrize(
    "edit", [lambda s, b: js.set_body(s, b, mass=5), lambda s, b: js.apply_force(s, b, (1, 0, 0)), js.remove]
)
def test_stale_traced_handle_sets_a_bit_and_changes_nothing(edit):
    state, _ = js.spawn(js.remove(one_cube(), 1), CUBE, (0, 0, 1))
    after = jax.jit(edit)(state, js.Body(1, 0))
    assert after.status == js.Status.INVALID_HANDLE
    assert same_bits((after.bodies, after.colliders), (state.bodies, state.colliders))
    with pytest.raises(js.SimulationError, match="is_valid"):
        js.check(after)


@pytest.mark.parametrize(("name", "value"), [("mass", -1.0), ("friction", -1.0), ("shape", 7)])
def test_traced_value_out_of_range_sets_a_bit_and_changes_nothing(name, value):
    state = one_cube()
    after = jax.jit(lambda state, x: js.set_body(state, 1, **{name: x}))(state, value)
    assert after.status == js.Status.INVALID_VALUE
    assert same_bits((after.bodies, after.colliders), (state.bodies, state.colliders))


def test_impossible_values_written_with_replace_are_reported():
    for state in (one_cube().replace(dt=0), replaced(one_cube(), "mass", 1, 0)):
        end = js.advance(state, 2)
        assert end.status == js.Status.INVALID_VALUE
        assert same_bits(poses(end), poses(state))
