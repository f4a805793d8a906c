"""Sleeping, waking, editing and removing joints, and their errors."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.spatial.transform import Rotation

import jaxsleep as js
from jaxsleep._runtime.graph.forests import paths, spanning
from support.joint_scenes import BALL, CUBE, DT, G, Y, at, both_ways, joint, run, settled, workshop
from support.worlds import same_bits

pytestmark = pytest.mark.xdist_group("workshop")


def woken(state):
    return set(np.flatnonzero(state.bodies.awake & ~settled().bodies.awake).tolist())


def slots(station):
    return {int(body.index) for body in station.bodies}


@both_ways
def test_hanging_cube_sleeps_and_falls_when_its_joint_is_removed(reduced):
    station = at("hanging", reduced)
    state = js.remove_joint(settled(), station.joints[0])
    assert not station.awake(settled()).any() and woken(state) == slots(station)
    assert station.place(run(state, 0.25))[2] == approx(1.5 - G * 0.25**2 / 2, abs=0.002)
    with pytest.raises(js.InvalidHandle, match="was removed"):
        js.get_joint(state, station.joints[0])
    assert station.place(run(js.remove_joint(settled(), station.joints[0], wake=False), 0.1))[2] == approx(1.5)


@both_ways
def test_push_at_one_end_wakes_all_that_is_joined_and_nothing_else(reduced):
    station = at("chain", reduced)
    assert woken(js.apply_impulse(settled(), station.bodies[0], (0.01, 0, 0))) == slots(station)


@both_ways
@pytest.mark.parametrize("cut", ["joint", "link"])
def test_cut_chain_drops_its_load_and_keeps_the_rest(cut, reduced):
    station = at("chain", reduced)
    state = js.remove_joint(settled(), station.joints[4]) if cut == "joint" else js.remove(settled(), station.bodies[4])
    state = run(state, 0.25)
    assert station.place(state, 3)[2] == approx(2.65, abs=0.001)
    assert station.place(state)[2] == approx(2.05 - G * 0.25**2 / 2, abs=0.002)
    assert np.linalg.norm(station.place(state, 5) - station.place(state)) == approx(0.4, abs=0.001)
    assert len(set(js.get_body(state, [station.bodies[0], station.bodies[-1]]).island.tolist())) == 2


@both_ways
def test_bodies_collide_once_their_joint_is_gone(reduced):
    station = at("pair", reduced)
    state = js.set_joint(settled(), station.joints[0], position=2.5)  # so far that they overlap
    assert np.linalg.norm(station.place(run(state, 0.2), 0) - station.place(state)) < 0.15
    state = run(js.remove_joint(run(state, DT), station.joints[0]), 0.3)
    assert np.linalg.norm(station.place(state, 0) - station.place(state)) > 0.195


@both_ways
def test_new_target_wakes_an_arm_that_reaches_it_and_sleeps_again(reduced):
    station = at("arm", reduced)
    assert woken(js.set_joint(settled(), station.joints, target=(0, 0))) == set()
    state = js.set_joint(settled(), station.joints, target=(-np.pi / 2, 0))
    assert woken(state) == slots(station)
    state = run(state, 1.5)
    assert station.place(state) == approx((0, 0, 1.75), abs=1e-3) and not station.awake(state).any()


@both_ways
def test_slow_motor_and_steady_force_never_sleep(reduced):
    wheel, slider = at("wheel", reduced), at("holding", reduced)
    state = js.set_joint(settled(), [*wheel.joints, *slider.joints], target_velocity=(0.01, 0), force=(0, 1))
    state = run(state, 1.5)
    assert wheel.awake(state).all() and slider.awake(state).all()
    assert joint(state, wheel).position == approx(0.015, rel=0.01)


@both_ways
def test_setting_coordinates_moves_the_links_at_once(reduced):
    station = at("arm", reduced)
    state = js.set_joint(settled(), station.joints, position=(-0.5, 1.2), velocity=(2, 0))
    elbow = np.array([0.5 * np.cos(0.5), 0, 0.5 * np.sin(0.5)])
    tip = elbow + (0.25 * np.cos(0.7), 0, -0.25 * np.sin(0.7))
    assert station.place(state) == approx(tip + (0, 0, 1), abs=1e-5) and woken(state) == slots(station)
    assert js.get_body(state, station.bodies[1]).velocity == approx(np.cross((0, 2, 0), tip), abs=1e-4)
    view = js.get_joint(state, station.joints)
    assert view.position == approx((-0.5, 1.2), abs=1e-5) and view.velocity == approx((2, 0), abs=1e-4)


@both_ways
def test_new_position_keeps_the_speeds_of_all_joints(reduced):
    joints = at("arm", reduced).joints
    state = js.set_joint(settled(), joints, position=(0.3, 0.2), velocity=(2, -3))
    view = js.get_joint(js.set_joint(state, joints, position=(-1, 1.5)), joints)
    assert view.velocity == approx((2, -3), abs=1e-4)


@both_ways
def test_state_that_jit_closes_over_takes_every_edit(reduced):
    state, station = workshop()[0], at("pair", reduced)

    def edits():
        moved = js.set_joint(state, station.joints, position=1), js.set_body(state, station.bodies[0], velocity=Y)
        return *moved, js.remove(state, station.bodies[1]), js.remove_joint(state, station.joints)

    assert [x.bodies.mass.shape for x in jax.eval_shape(edits)] == [state.bodies.mass.shape] * 4


@both_ways
@given(st.tuples(*[st.floats(-1.7, 1.7)] * 3))
def test_ball_joint_takes_any_rotation(reduced, vector):
    station, turn = at("hanging", reduced), Rotation.from_rotvec(vector)
    state = js.set_joint(settled(), station.joints[0], rotation=turn.as_quat(scalar_first=True))
    assert station.place(state) == approx(turn.apply((0, 0, -0.5)) + (0, 0, 2), abs=1e-5)
    assert joint(state, station).position == approx(turn.magnitude(), abs=1e-5)


@both_ways
def test_kinematic_base_wakes_and_carries_its_arm(reduced):
    station = at("carried arm", reduced)
    state = js.set_body(settled(), station.bodies[0], velocity=(0.02, 0, 0))
    assert not station.awake(settled()).any() and woken(state) == slots(station)
    state = run(state, 1)
    assert station.place(state) - station.place(settled()) == approx((0.02, 0, 0), abs=2e-4)
    assert station.awake(state).all()


def test_floating_root_takes_its_links_along_and_a_link_cannot_be_moved_alone():
    station = at("pair", True)
    state = js.set_body(settled(), station.bodies[0], position=station.origin + (0, 0, 3), velocity=(1, 0, 0))
    assert station.place(state) == approx((0.4, 0, 3), abs=1e-5)
    assert station.place(run(state, 0.1)) == approx((0.5, 0, 3), abs=1e-4)
    with pytest.raises(ValueError, match="link of a reduced.*set_joint"):
        js.set_body(state, station.bodies[1], position=(0, 0, 0), velocity=(0, 0, 0))


def test_new_gains_and_limits_hold_and_read_back():
    station = at("holding", True)
    state = js.set_joint(settled(), station.joints[0], friction=0, limits=(-0.1, np.inf), motor=js.Motor(damping=5))
    view = joint(run(state, 0.6), station)
    assert view.position == approx(-0.1, abs=1e-3) and view.limits.tolist() == [approx(-0.1), np.inf]
    assert (view.motor_damping, view.max_force, view.parent, view.child) == (5, np.inf, -1, station.bodies[0].index)


def test_traced_mistakes_set_status_bits_and_change_nothing():
    edit, hinge = jax.jit(lambda state, j, x: js.set_joint(state, j, target=x)), at("arm", True).joints[0].index
    for index, value, bit in [
        (hinge, np.nan, "VALUE"),
        (at("hanging", True).joints[0].index, 1, "VALUE"),
        (999, 1, "HANDLE"),
    ]:
        state = edit(settled(), np.int32(index), np.float32(value))
        assert state.status == js.Status[f"INVALID_{bit}"] and same_bits(state.multibody, settled().multibody)
    assert same_bits(edit(settled(), np.int32(-1), np.float32(1)), settled())


def test_each_world_of_a_batch_gets_its_own_target():
    arm = at("arm", True)
    batch = jax.vmap(lambda x: js.set_joint(settled(), arm.joints[0], target=x))(np.float32([0, 1]))
    assert arm.awake(batch)[:, 0].tolist() == [False, True]
    assert js.get_joint(batch, arm.joints[0]).target.tolist() == [0, 1]


def test_saved_joints_go_on_with_the_same_bits(tmp_path):
    js.save(state := js.remove_joint(settled(), at("chain", True).joints[4]), tmp_path / "state")
    assert same_bits(run(js.load(tmp_path / "state"), 0.05), run(state, 0.05))
    assert js.get_site(js.load(tmp_path / "state"), "rim").position.shape == (3,)


def test_nan_in_one_mechanism_freezes_it_alone():
    stations = [at("arm", reduced) for reduced in (False, True)]
    state = settled()
    for station in stations:
        state = state.replace(
            bodies=state.bodies.replace(velocity=state.bodies.velocity.at[station.bodies[1].index].set(np.nan))
        )
    for _ in range(3):
        state = js.step(state)
    assert state.status == js.Status.NON_FINITE and not any(station.awake(state).any() for station in stations)
    others = at("wide pendulum", True), at("swinging chain", False)
    assert all((station.place(state) == station.place(run(settled(), 3 * DT))).all() for station in others)


@pytest.mark.parametrize(
    ("name", "keywords", "error", "message"),
    [
        ("arm", {"targte": 1}, TypeError, "Did you mean 'target'"),
        ("arm", {"limits": (1, -1)}, ValueError, "lower one first"),
        ("arm", {"damping": -1}, ValueError, "not negative"),
        ("arm", {"torque": (0, 0, 1)}, ValueError, "HingeJoint.*Use force"),
        ("hanging", {"position": 1}, ValueError, "BallJoint.*Use rotation"),
        ("bracket", {"stiffness": 1}, ValueError, "FixedJoint"),
        ("parallelogram", {"position": 1}, ValueError, "held in another way"),
    ],
)
def test_wrong_edit_is_explained(name, keywords, error, message):
    with pytest.raises(error, match=message):
        js.set_joint(workshop()[0], at(name, False).joints[0], **keywords)


@pytest.mark.parametrize(
    ("joint", "bodies", "keywords", "error", "message"),
    [
        (js.HingeJoint((0, 0, 0)), (0, 1), {}, ValueError, "axis of joint 0 must be finite and not zero"),
        (js.HingeJoint(Y, motor=5), (0, 1), {"name": "knee"}, TypeError, "motor of joint 'knee'"),
        (js.BallJoint, (0, 1), {}, TypeError, "such as"),
        (js.BallJoint(), (1, 1), {}, ValueError, "not its parent"),
        (js.BallJoint(), (0, None), {}, ValueError, "needs a child"),
        (js.BallJoint(), (0, 7), {}, js.InvalidHandle, "has 2 bodies"),
        (js.BallJoint(), (0, "bal"), {}, ValueError, "Did you mean 'ball'"),
        (js.BallJoint(), (0, 1), {"child_anchor": (0, 0, 0)}, TypeError, "one anchor"),
        (js.DistanceJoint(), (0, 1), {}, ValueError, "child_anchor"),
    ],
)
def test_wrong_joint_is_explained_and_leaves_the_scene_as_it_was(joint, bodies, keywords, error, message):
    scene = js.Scene()
    scene.add_body(CUBE), scene.add_body(BALL, (0, 0, 1), name="ball")
    with pytest.raises(error, match=message):
        scene.add_joint(joint, *bodies, anchor=(0, 0, 1), **keywords)
    with pytest.raises(ValueError, match="no joints"):
        js.get_joint(scene.build(), 0)


def test_many_joints_in_one_call_and_only_a_tree_with_a_motor_is_reduced_by_default():
    scene, spots = js.Scene(), np.array([(x, 0, 0) for x in range(5)])
    bodies = scene.add_body(BALL, spots)
    plain = scene.add_joint(
        js.HingeJoint(Y), bodies[np.array([0, 2])], bodies[np.array([1, 3])], anchor=spots[[0, 2]], name=["a", "b"]
    )
    scene.add_joint(js.HingeJoint(Y, motor=js.Motor(damping=1)), bodies[3], bodies[4], anchor=spots[3])
    state = scene.build()
    assert js.get_joint(state, ["a", plain[1], 2]).reduced.tolist() == [False, True, True]
    assert state.bodies.island.tolist() == [0, 0, 2, 2, 2]


@given(st.lists(st.tuples(st.integers(-1, 6), st.integers(0, 6)).filter(lambda edge: edge[0] != edge[1]), max_size=12))
def test_any_graph_falls_into_connected_paths_and_a_forest(edges):
    found = paths(edges, range(len(edges)))
    assert sorted(edge for path in found for edge, _ in path) == list(range(len(edges)))
    for path in found:
        steps = [edges[edge][:: 1 if forward else -1] for edge, forward in path]
        nodes = [node for node in (steps[0][0], *(b for _, b in steps)) if node >= 0]
        assert all(a[1] == b[0] >= 0 for a, b in zip(steps, steps[1:], strict=False)) and len(set(nodes)) == len(nodes)
    kept = spanning(edges, range(len(edges)))
    parents = {edges[edge][1]: edges[edge][0] for edge in kept}
    assert len(parents) == len(kept)
    for node in parents:
        for _ in range(8):
            node = parents.get(node, node)
        assert node not in parents
