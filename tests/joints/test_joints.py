"""How joints move, and what they report."""

import jax
import numpy as np
import pytest
from scipy.special import ellipk

import jaxsleep as js
from support.joint_scenes import (
    DT,
    LINK_MASS,
    LINKS,
    LOAD,
    G,
    at,
    both_ways,
    history,
    joint,
    period,
    run,
    settled,
    workshop,
)

pytestmark = pytest.mark.xdist_group("workshop")


def angles(station, body=0, pivot=(0, 0, 2)):
    x, _, z = (station.place(history(), body) - pivot).T
    return np.arctan2(x, -z)


@both_ways
@pytest.mark.parametrize(("name", "degrees"), [("pendulum", 10), ("wide pendulum", 90)])
def test_pendulum_keeps_its_period_and_amplitude_and_stays_awake(name, degrees, reduced):
    station, gyration = at(name, reduced), 1 + 0.4 * 0.05**2
    exact = 4 * np.sqrt(gyration / G) * ellipk(np.sin(np.radians(degrees) / 2) ** 2)  # 2.011 s from 10°
    assert period(angles(station)) == pytest.approx(exact, rel=0.001)
    assert np.degrees(angles(station)[-600:].max()) == pytest.approx(degrees, rel=0.005)
    assert station.awake(history()).all() and joint(settled(), station).reduced == reduced


@both_ways
def test_conical_pendulum_stays_on_its_circle(reduced):
    way = at("cone", reduced).place(history())
    assert np.hypot(*way[:, :2].T) == pytest.approx(0.5, abs=0.005)
    assert period(way[:, 0]) == pytest.approx(2 * np.pi * np.sqrt(np.cos(np.pi / 6) / G), rel=0.005)


@both_ways
def test_reaction_is_the_centripetal_force_and_the_weight(reduced):
    station = at("wide pendulum", reduced)
    lowest = history().after(np.argmin(station.place(history())[:240, 2]) * DT)
    assert joint(lowest, station).reaction[2] == pytest.approx(3 * G, rel=0.01)


@both_ways
def test_sleeping_bracket_reports_its_force_and_torque(reduced):
    station = at("bracket", reduced)
    view = joint(settled(), station)
    assert not station.awake(settled()).any() and station.place(settled()) == pytest.approx((0.5, 0, 2), abs=1e-4)
    assert view.reaction == pytest.approx((0, 0, 2 * G), abs=0.02)
    assert view.reaction_torque == pytest.approx((0, -G, 0), abs=0.02)


@both_ways
@pytest.mark.parametrize(
    ("name", "limit", "allowed"), [("hinge limit", 0.3, 0.01), ("slider limit", -0.2, 0.002), ("ball limit", 0.4, 0.01)]
)
def test_limit_holds_a_load_and_lets_it_sleep(name, limit, allowed, reduced):
    station = at(name, reduced)
    assert joint(settled(), station).position == pytest.approx(limit, abs=allowed)
    assert not station.awake(settled()).any()


@both_ways
def test_limit_stops_a_fall_without_overshoot_or_bounce(reduced):
    heights = at("slider limit", reduced).place(history())[:, 2]
    assert heights[np.argmax(heights < 1.801) :] == pytest.approx(1.8, abs=0.002)


@both_ways
@pytest.mark.parametrize(("name", "inertia"), [("spring", 1), ("armature", 4)])
def test_spring_rings_at_its_frequency_and_keeps_its_energy(name, inertia, reduced):
    offsets = at(name, reduced).place(history())[:, 2] - (2 - G / 100)
    assert period(offsets) == pytest.approx(2 * np.pi * np.sqrt(inertia / 100), rel=0.002)
    assert offsets[-400:].max() == pytest.approx(G / 100, rel=0.02)


@both_ways
def test_damper_gives_a_terminal_speed(reduced):
    assert joint(history().after(1), at("damper", reduced)).velocity == pytest.approx(-G / 100, rel=0.002)


@both_ways
def test_dry_friction_holds_a_smaller_load_without_creep(reduced):
    station = at("holding", reduced)
    assert station.place(settled())[2] == pytest.approx(2, abs=1e-5) and not station.awake(settled()).any()


@both_ways
@pytest.mark.parametrize("name", ["slipping", "weak motor"])
def test_load_beyond_the_greatest_force_accelerates_by_the_difference(name, reduced):
    assert joint(history().after(1), at(name, reduced)).velocity == pytest.approx(9 - G, rel=0.02)


@both_ways
def test_motor_spins_up_at_its_greatest_torque_and_counts_turns(reduced):
    station, rate = at("wheel", reduced), 0.1 / (0.2**2 / 6)
    state = run(js.set_joint(settled(), station.joints[0], target_velocity=20), 1)
    view = joint(state, station)
    assert (view.velocity, view.position, view.motor_force) == pytest.approx((rate, rate / 2, 0.1), rel=0.01)
    assert js.get_body(state, station.bodies[0]).angular_velocity == pytest.approx(
        rate * np.array([-1, 2, 2]) / 3, rel=0.01
    )
    assert joint(run(state, 0.5), station).velocity == pytest.approx(20, rel=1e-3)


@both_ways
def test_ball_motor_turns_to_its_target(reduced):
    station, target = at("gimbal", reduced), np.array([0.8, 0.36, -0.48, 0])
    state = run(js.set_joint(settled(), station.joints[0], target_rotation=target), 2)
    assert js.get_body(state, station.bodies[0]).orientation == pytest.approx(target, abs=1e-3)
    assert joint(state, station).rotation == pytest.approx(target, abs=1e-3) and not station.awake(state).any()


def test_distance_joint_is_a_rod_a_rope_or_a_spring():
    rod, rope, bungee = (at(name, False) for name in ("rod", "rope", "bungee"))
    assert period(angles(rod)) == pytest.approx(2 * np.pi / np.sqrt(G) * 1.0019, rel=0.001)
    assert np.linalg.norm(rod.place(history()) - (0, 0, 2), axis=1) == pytest.approx(1, abs=1e-4)
    assert rope.place(history().after(0.25))[2] == pytest.approx(1.5 - G * 0.25**2 / 2, abs=0.002)
    assert joint(settled(), rope).position == pytest.approx(1, abs=1e-3)
    assert joint(settled(), bungee).position == pytest.approx(0.8 + G / 100, abs=1e-3)
    assert joint(settled(), rope).reaction == pytest.approx((0, 0, G), abs=0.02)


@both_ways
def test_light_chain_carries_a_thousand_times_a_links_mass_without_stretching(reduced):
    still, swinging = at("chain", reduced), at("swinging chain", reduced)
    assert still.place(history())[:, 2] == pytest.approx(3 - 0.95, abs=1e-3) and not still.awake(settled()).any()
    assert joint(settled(), still).reaction[2] == pytest.approx((LOAD + LINKS * LINK_MASS) * G, rel=0.005)
    way = swinging.place(history())
    assert np.linalg.norm(way - (0, 0, 3), axis=1).max() < 0.95 + 1e-3
    assert way[-600:, 2].max() == pytest.approx(way[0, 2], abs=0.02)


@both_ways
def test_closed_loop_swings_as_a_parallelogram(reduced):
    station = at("parallelogram", reduced)
    assert period(angles(station, 0, (0.25, 0, 2))) == pytest.approx(2 * np.pi / np.sqrt(G) * 1.0019, rel=0.005)
    assert np.linalg.norm(station.place(history(), 0) - (0.25, 0, 2), axis=1) == pytest.approx(1, abs=1e-3)
    assert js.get_body(settled(), station.bodies[0]).orientation == pytest.approx((1, 0, 0, 0), abs=2e-3)


@both_ways
def test_servos_sag_by_their_torque_over_their_stiffness(reduced):
    station = at("arm", reduced)
    view = js.get_joint(settled(), station.joints)
    assert view.position == pytest.approx(np.array([1, 0.25]) * G / 2000, rel=0.01)
    assert view.motor_force == pytest.approx(np.array([-1, -0.25]) * G, rel=0.01)


@both_ways
def test_free_pair_keeps_its_momentum_and_its_energy(reduced):
    station = at("pair", reduced)
    state = run(js.apply_impulse(settled(), station.bodies[1], (0.3, 1, 0.5)), DT)

    def totals(state):
        view = jax.device_get(js.get_body(state, station.bodies))
        spin = np.asarray(view.angular_velocity) * 0.2**2 / 6
        angular = np.cross(view.position - station.origin - np.array([0.4, 0, 2]), view.velocity) + spin
        return view.velocity.sum(0), angular.sum(0), (view.velocity**2 + spin * view.angular_velocity).sum() / 2

    momentum, angular, energy = totals(run(state, 3))
    assert momentum == pytest.approx((0.3, 1, 0.5), abs=0.002) and angular == pytest.approx((0, 0, 0), abs=0.005)
    assert energy == pytest.approx(totals(state)[2], rel=0.01)


@both_ways
def test_cart_rolls_at_the_speed_of_its_wheels(reduced):
    station = at("cart", reduced)
    assert not station.awake(settled()).any()
    assert js.contact_force(settled(), station.bodies).sum(0) == pytest.approx((0, 0, 8 * G), abs=0.3)
    state = run(js.set_joint(settled(), station.joints, target_velocity=10), 1)
    assert js.get_body(state, station.bodies[0]).velocity == pytest.approx((1, 0, 0), abs=0.01)


@both_ways
def test_link_carries_a_free_body_and_sleeps_with_it(reduced):
    station = at("scales", reduced)
    assert joint(settled(), station).position == pytest.approx(-2 * G / 500, rel=0.01)
    assert len(set(js.get_body(settled(), station.bodies).island.tolist())) == 1 and not station.awake(settled()).any()


@both_ways
def test_links_of_one_tree_stop_each_other(reduced):
    station = at("jaws", reduced)
    assert station.place(settled())[2] > 2.19 and not station.awake(settled()).any()
    assert js.contact_force(settled(), station.bodies[2], station.bodies[0])[2] > 0.8 * G


@both_ways
def test_elastic_blow_hands_its_speed_to_an_equal_pendulum(reduced):
    station = at("struck", reduced)
    assert station.place(history(), 0)[:200, 2].max() == pytest.approx(1 + 2**2 / (2 * G), abs=0.004)
    assert js.get_body(history().after(0.3), station.bodies[1]).velocity == pytest.approx((0, 0, 0), abs=0.03)


def test_site_moves_with_its_body():
    station, state = at("wide pendulum", True), history().after(0.4)
    site, spin = js.get_site(state, "rim"), js.get_body(state, station.bodies[0]).angular_velocity
    arm = (station.place(state) - (0, 0, 2)) * 1.1
    assert site.position == pytest.approx(station.origin + (0, 0, 2) + arm, abs=1e-4)
    assert site.velocity == pytest.approx(np.cross(spin, arm), abs=1e-4)
    assert js.get_site(workshop()[0], [-1, 0]).position[0].tolist() == [0, 0, 0]
