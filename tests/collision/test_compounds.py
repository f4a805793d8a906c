"""Bodies of several colliders, and edits of one part."""

import jax
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.shape_scenes import BRICK, CONE, SHAPES, TABLE, Yard, on
from support.worlds import CUBE, G, awake, one_cube, position, run, same_bits, turn, velocity

pytestmark = pytest.mark.xdist_group("yard")

HALVES = [
    js.Collider(js.Box((0.1, 0.2, 0.3)), (-0.1, 0, 0)),
    js.Collider(js.Box((0.2, 0.1, 0.3)), (0.1, 0, 0), turn("z", 90)),
]


def mass_of(state, body):
    found = js.get_body(state, body)
    return np.concatenate([np.ravel(x) for x in (found.mass, found.center_of_mass, found.inertia)])


def with_table(ground="plane"):
    yard = on(ground)
    yard.add(TABLE, (0, 0, 0.22))
    return run(yard.build(), 1)


def test_two_halves_weigh_and_tumble_like_the_whole():
    yard, motion = Yard(None, gravity=(0, 0, 0)), {"angular_velocity": (1, 2, 3), "orientation": turn("y", 30)}
    yard.add(HALVES, (0, 0, 0), **motion)
    yard.add(js.Box((0.2, 0.2, 0.3)), (5, 0, 0), **motion)
    state = run(yard.build(), 1)
    assert mass_of(state, 0) == approx(mass_of(state, 1), abs=1e-4)
    assert np.asarray(state.bodies.orientation[0]) == approx(np.asarray(state.bodies.orientation[1]), abs=1e-4)


def test_densities_of_parts_place_the_centre_of_mass_and_a_sensor_weighs_nothing():
    parts = [js.Collider(CUBE, density=3000), js.Collider(CUBE, (1, 0, 0)), js.Collider(CUBE, (0, 9, 0), sensor=True)]
    yard = Yard(None)
    yard.add(parts, (0, 0, 0))
    yard.add(parts, (0, 0, 5), mass=2)
    assert mass_of(yard.build(), 0)[:4] == approx([32, 0.25, 0, 0], abs=1e-4)
    assert mass_of(yard.build(), 1)[:4] == approx([2, 0.25, 0, 0], abs=1e-4)


def test_each_part_has_its_own_friction_until_the_body_is_given_one():
    yard = Yard(0.5)
    yard.add(
        [js.Collider(CUBE, (0, 0, 0.2)), js.Collider(js.Box((0.3, 0.3, 0.1)), friction=0)],
        (0, 0, 0.1),
        velocity=(2, 0, 0),
    )
    state = run(yard.build(), 0.5)
    assert velocity(state, 1)[0] == approx(2, rel=1e-3)
    assert position(run(js.set_body(state, 1, friction=0.5), 1), 1)[0] == approx(1 + 4 / G, rel=0.02)


@pytest.mark.parametrize("ground", ["plane", "box"])
def test_body_of_a_hundred_parts_rests_and_sleeps(ground):
    yard = on(ground)
    yard.add(
        [js.Collider(js.Box((0.05, 0.05, 0.05)), (0.1 * i, 0.1 * j, 0)) for i, j in np.ndindex(10, 10)], (0, 0, 0.2)
    )
    yard.add(CUBE, [(0.5 * i, -2, 0) for i in range(14)], kind="static")  # a spare body would bring a hundred parts
    state = run(yard.build(), 2)
    assert yard.scene(0, contacts=None).build().pairs.flags.size >= state.ledger.pair_reach
    assert position(state, 1) == approx([0, 0, 0.05], abs=1e-3)
    assert float(js.contact_force(state, 1)[2]) == approx(100 * G, rel=0.02)
    assert (awake(state), state.status) == (set(), 0)


def test_added_part_adds_its_mass_wakes_the_body_and_collides():
    state = with_table()
    heavier, part = js.add_collider(state, 1, js.Box((0.1, 0.1, 0.05)), (0, 0, 0.07))
    assert (awake(heavier), int(part.number)) == ({1}, 5)
    assert mass_of(heavier, 1)[0] == approx(mass_of(state, 1)[0] + 4, rel=1e-4)
    loaded, cube = js.spawn(heavier, CUBE, (0, 0, 0.5))
    assert position(run(loaded, 1), cube.index)[2] == approx(0.22 + 0.12 + 0.1, abs=1e-3)
    assert mass_of(js.remove_collider(heavier, part), 1) == approx(mass_of(state, 1), abs=1e-5)


def test_table_without_its_legs_drops_on_its_top():
    state = with_table("mesh")
    for number in range(1, 5):
        state = js.remove_collider(state, (1, number))
    assert mass_of(state, 1)[:4] == approx([6, 0, 0, 0], abs=1e-5)
    assert position(run(state, 2), 1)[2] == approx(0.02, abs=1e-3)
    with pytest.raises(js.InvalidHandle, match="part 2 of body 1 was removed"):
        js.set_collider(state, (1, 2), friction=1)


def test_removing_or_moving_a_static_part_wakes_what_it_carried():
    yard = Yard()
    yard.add([js.Collider(CUBE, (0, 0, 1))], (0, 0, 0), kind="static")
    yard.cube((0, 0, 1.2))
    state = run(yard.build(), 1)
    for edited in js.remove_collider(state, (1, 0)), js.set_collider(state, (1, 0), position=(1, 0, 1)):
        assert awake(edited) == {2}
        assert position(run(edited, 2), 2)[2] == approx(0.1, abs=1e-3)
    assert position(run(js.remove_collider(state, (1, 0), wake=False), 1), 2)[2] == approx(1.2, abs=1e-3)


def test_part_that_becomes_a_hull_keeps_its_pose_and_turns_about_it():
    yard = Yard(None)
    yard.add([js.Collider(CUBE, (0, 0, 1))], (0, 0, 0))
    state = js.set_collider(yard.build(), (0, 0), shape=BRICK)
    assert mass_of(state, 0)[:4] == approx([6, 1, 2, 4], abs=1e-4)
    assert mass_of(js.set_collider(state, (0, 0), orientation=turn("z", 90)), 0)[:4] == approx([6, -2, 1, 4], abs=1e-4)


def test_writing_the_shape_that_a_body_has_wakes_nothing():
    assert not awake(js.set_body(with_table(), 1, shape=TABLE))


def test_body_changes_between_registered_shapes_without_using_up_colliders():
    state, table, cone = with_table(), SHAPES.index(TABLE), SHAPES.index(CONE)
    for shape, height in [(cone, 0.1), (table, 0.22)] * 2:
        state = run(js.set_body(state, 1, shape=shape, position=(0, 0, 0.3)), 1.5)
        assert position(state, 1)[2] == approx(height, abs=1e-3)
    assert (int(state.colliders.used.sum()), state.status) == (6, 0)


def test_spawned_compound_inherits_nothing_from_the_one_removed():
    state, body = js.spawn(js.remove(with_table(), 1), TABLE, (0, 0, 2))
    assert (body.index, int(state.colliders.used.sum())) == (1, 6)
    assert position(run(state, 0.5), 1)[2] == approx(2 - G / 8, rel=0.01)


def test_without_a_spare_collider_nothing_changes_until_resize_makes_room():
    scene = js.Scene()
    scene.add_body(HALVES, name="pair")
    state = scene.build()
    full, part = js.add_collider(state, "pair", CUBE)
    assert (full.status, part.body.index) == (js.Status.BODY_OVERFLOW, -1)
    assert same_bits((full.colliders, full.bodies.mass), (state.colliders, state.bodies.mass))
    with pytest.raises(js.SimulationError, match="spare_colliders"):
        js.check(full)
    roomy, _ = js.add_collider(js.resize(full, js.Capacity(spare_bodies=1, spare_colliders=1)), "pair", CUBE)
    assert (roomy.status, mass_of(roomy, "pair")[0]) == (0, approx(96 + 8))


def test_resize_of_a_running_yard_keeps_its_contacts():
    yard = on("mesh")
    yard.add(TABLE, (0, 0, 0.22))
    yard.cube((0, 0, 0.34))
    state = run(yard.build(), 1)
    bigger = js.resize(state, js.Capacity(spare_bodies=20))
    assert same_bits(js.contact_force(bigger, [1, 2]), js.contact_force(state, [1, 2]))
    rows = np.asarray(bigger.pairs.flags) != 0
    owners = np.asarray(bigger.colliders.body)[np.asarray(bigger.pairs.colliders)[rows]]
    assert rows.any() and (owners == np.asarray(bigger.pairs.bodies)[rows]).all()


def test_scene_without_parts_says_how_to_get_them():
    with pytest.raises(ValueError, match="spare_colliders"):
        js.add_collider(one_cube(), 1, CUBE)
    with pytest.raises(ValueError, match="add_shape"):
        js.set_body(one_cube(), 1, shape=HALVES)
    state, _ = js.add_collider(js.resize(one_cube(), js.Capacity(spare_colliders=1)), 1, CUBE, (0.2, 0, 0))
    assert mass_of(state, 1)[:4] == approx([1, 0.1, 0, 0], abs=1e-6)


def test_traced_part_that_does_not_exist_or_a_traced_bad_size_sets_a_bit():
    state = with_table()
    edit = jax.jit(lambda number, radius: js.set_collider(state, (1, number), shape=js.Sphere(radius)))
    for arguments, bit in ((9, 0.1), js.Status.INVALID_HANDLE), ((1, -0.1), js.Status.INVALID_VALUE):
        after = edit(*arguments)
        assert after.status == bit and same_bits(after.colliders, state.colliders)


SLEDS = """<mujoco><worldbody><geom name="floor" type="plane" size="0 0 1" friction="0.01"/>
<body pos="0 0 0.1"><freejoint/><geom name="a" type="box" size="0.1 0.1 0.1"/></body>
<body pos="0 1 0.1"><freejoint/><geom size="0.1" contype="0" conaffinity="0"/>
<geom name="b" type="box" size="0.1 0.1 0.1"/></body></worldbody></mujoco>"""


def test_set_collider_takes_all_geoms_of_a_model_with_a_friction_for_each():
    scene = js.load_model(SLEDS, contacts="rigid")
    model, state = scene.models[0], scene.build()
    sleds = model.bodies[1:]
    state = js.set_body(state, sleds, velocity=(1, 0, 0))

    def reach(parts, friction):
        return js.get_body(js.advance(js.set_collider(state, parts, friction=friction), 400), sleds).position[:, 0]

    frictions = np.float32([[0, 0.2, 9, 0.4], [0.5, 0.3, 9, 0.6]])  # MuJoCo takes the greater of two
    slides = jax.vmap(lambda friction: reach(model.geoms, friction))(frictions)
    assert slides == approx(1 / (2 * 9.81 * np.array([[0.2, 0.4], [0.5, 0.6]])), rel=0.02)
    assert reach(("a", "b"), 0.25) == approx(1 / (2 * 9.81 * 0.25), rel=0.02)
    assert js.set_collider(state, [], friction=1) is state
    with pytest.raises(ValueError, match="one for each of the 2 parts"):
        js.set_collider(state, ["a", "b"], friction=[1, 2, 3])
    with pytest.raises(ValueError, match="position of one part at a time"):
        js.set_collider(state, ["a", "b"], position=(0, 0, 1))
