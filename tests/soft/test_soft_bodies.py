"""Ropes, cloths and solids against mechanics."""

import numpy as np
import pytest
from pytest import approx
from scipy.optimize import brentq

import jaxsleep as js
from support.soft_scenes import SHAPES, G, after, awake, laundry, place, points, run, settled, slot

pytestmark = pytest.mark.xdist_group("laundry")


@pytest.mark.slow
def test_everything_comes_to_rest_and_sleeps():
    assert "swing" in awake(after(2)) and awake(settled()) == set()
    assert not settled().particles.awake.any() and not settled().particles.velocity.any()


@pytest.mark.parametrize("vertices", [13, 61])
def test_rope_hangs_in_a_catenary(vertices):
    a = brentq(lambda a: 2 * a * np.sinh(0.5 / a) - 1.2, 0.1, 10)
    assert a * (np.cosh(0.5 / a) - 1) == approx(0.292, abs=1e-3)
    assert 2 - points(settled(), f"rope {vertices}").position[:, 2].min() == approx(0.292, rel=0.03)


def test_swinging_rope_hardly_stretches_and_ends_straight_down():
    for seconds in (0.5, 1, 1.5):
        assert np.linalg.norm(np.diff(points(after(seconds), "swing").position, axis=0), axis=1).sum() < 1.005
    assert points(settled(), "swing").position[-1, [0, 2]] == approx([0, 1], abs=0.005)


def test_attached_load_stretches_its_rope_by_hookes_law_and_the_pin_carries_both():
    view = js.get_soft_body(settled(), "hoist")
    assert 0.95 - place(settled(), "bob")[2] == approx(10.1 * G / 5000, rel=0.03)
    assert view.reaction[np.array([0, -1]), 2] == approx([10.2 * G, -10 * G], rel=0.01)
    assert settled().bodies.island[slot("bob")] == slot("hoist") and view.attached_to[-1] == slot("bob")


def test_stiff_rope_bends_like_a_cantilever():
    """It is clamped in the middle of its first segment."""
    assert 2 - points(settled(), "beam").position[-1, 2] == approx(G / 1.025 * 1.0125**4 / (8 * 50), rel=0.03)


@pytest.mark.parametrize("dt", [1 / 240, 1 / 60])
def test_stiffness_depends_on_neither_the_mesh_nor_the_step(dt):
    state = js.advance(settled().replace(dt=dt), 120)
    for count in (4, 9):
        assert 1.5 - points(state, f"curtain {count}").position[::count, 2].mean() == approx(G / 2 / 200, rel=0.03)


def test_cloth_drapes_over_a_box_and_nothing_passes_through():
    for seconds in (0.5, 1, 15):
        own = points(after(seconds), "tablecloth").position - place(after(seconds), "table")
        assert abs(own).max(1).min() > 0.2 and own[:, 2].min() > -0.2
    assert own[:, 2].max() < 0.22 and own[:, 2].min() < 0
    assert js.contact_force(settled(), "table", "tablecloth") == approx([0, 0, -G], abs=0.1)
    assert set(points(settled(), "tablecloth").island) == {slot("table")}


def test_pins_carry_a_net_and_the_cube_in_it_which_sleep_and_wake_as_one():
    state, net = settled(), points(settled(), "net")
    assert js.get_soft_body(state, "net").reaction.sum(0) == approx([0, 0, 2 * G], abs=0.1)
    assert 0.045 < place(state, "cube")[2] - net.position[:, 2].min() < 0.08
    assert set(net.island) == {int(state.bodies.island[slot("cube")])}
    pushed = js.apply_impulse(state, "cube", (0, 0, -0.5))
    assert awake(pushed) == awake(run(pushed, 0.1)) == {"net", "cube"} and points(pushed, "net").awake.all()


def test_small_ball_stays_on_a_coarse_cloth():
    assert place(settled(), "bead")[2] > points(settled(), "sieve").position[:, 2].min()
    assert js.contact_force(settled(), "bead")[2] == approx(0.03 * G, rel=0.02)


@pytest.mark.parametrize("name", SHAPES)
def test_cloth_covers_every_shape(name):
    state = settled()
    assert points(state, f"on {name}").position[:, 2].max() > 0.15 and js.contact_force(state, name)[2] < -0.1 * G
    assert js.contact_force(state, f"on {name}")[2] == approx(G, rel=0.02)


def test_rug_slides_as_far_as_coulomb_says():
    assert place(settled(), "rug")[0] == approx(2**2 / (2 * 0.5 * G), rel=0.02)


def test_block_under_a_load_keeps_its_volume_and_recovers_its_shape():
    cells, rest = js.SoftSolid.block(0.1, vertices=3).tetrahedra, points(laundry(), "sponge").position
    corners = points(settled(), "sponge").position[cells]
    assert np.linalg.det(corners[:, 1:] - corners[:, :1]).sum() / 6 == approx(0.2**3, rel=0.05)
    # Friction at both faces makes it stiffer than a free column, and less stiff than a confined one.
    squeeze, free = 1 - np.ptp(corners[..., 2]) / 0.2, 10.5 * G / 0.04 / 2e4
    assert free * 1.45 * 0.1 / 0.55 < squeeze < free
    freed = points(run(js.remove(settled(), "plate"), 2), "sponge").position
    assert np.ptp(freed, axis=0) == approx(np.ptp(rest, axis=0), rel=0.015)


@pytest.mark.parametrize(("lower", "upper", "mass"), [("hammock", "jelly", 0.3), ("line", "sock", 0.2)])
def test_soft_bodies_carry_each_other(lower, upper, mass):
    assert js.contact_force(settled(), upper, lower)[2] == approx(mass * G, rel=0.03)
    assert settled().bodies.island[slot(upper)] == slot(lower)


def test_folded_cloth_lies_on_itself():
    heights = points(settled(), "towel").position[:, 2].reshape(3, 11)
    radius = 0.005 * np.sqrt(0.4)
    assert heights[:2, -2] - heights[:2, 1] == approx(2 * radius, rel=0.3)


def pulled(name, vertices, steps):
    state, torn = js.set_soft_body(settled(), name, vertices=vertices, velocity=(0, 0, -0.5)), []
    for _ in range(steps):
        state = js.advance(state, 1)
        torn += [state] * bool((np.asarray(state.soft.materials.torn) >= 0).any())
    return state, torn


def test_pulled_cloth_tears_keeps_its_mass_and_parts_into_islands():
    state, torn = pulled("paper", np.arange(0, 36, 6), 300)
    js.check(state)
    event = js.events(torn[0]).torn
    assert event.valid.sum() == 1 and event.body.max() == slot("paper") and not js.events(state).torn.valid.any()
    assert 0.05 < (torn[0].time - settled().time) * 0.5 < 0.21
    assert state.particles.mass.sum() == approx(float(settled().particles.mass.sum()), rel=1e-5)
    assert state.particles.alive.sum() == settled().particles.alive.sum() + len(torn)
    islands = points(state, "paper").island.reshape(6, 6)
    assert not set(islands[:, 0]) & set(islands[:, -1])
    later = points(run(state, 6), "paper").awake.reshape(6, 6)
    assert later[:, 0].all() and not later[:, -1].any()


def test_thread_snaps_once_at_its_strain():
    state, (torn,) = pulled("thread", [-1], 120)
    assert (torn.time - settled().time) * 0.5 == approx(0.1, abs=0.01)
    assert state.bodies.alive.sum() == settled().bodies.alive.sum() + 1
    assert js.remove(state, "thread").particles.alive.sum() == settled().particles.alive.sum() - 6


def test_tear_without_a_spare_particle_is_reported():
    state = js.set_soft_body(settled(), "net", tear_strain=1e-4)
    with pytest.raises(js.SimulationError, match="no spare particle.*\n.*spare_particles"):
        js.check(state := run(state, 0.5))
    assert state.particles.alive.all()
    larger = js.resize(state, js.Capacity(spare_particles=5, spare_bodies=1))
    assert larger.status == 0 and (~larger.particles.alive).sum() == 5
    assert (larger.particles.position[:-5] == state.particles.position).all()


def test_removals_drop_what_lay_or_hung_there():
    state = run(js.remove(js.remove(js.remove(settled(), "net"), "table"), "hoist"), 2)
    js.check(state)
    assert [place(state, name)[2] for name in ("cube", "bob")] == approx([0.05, 0.05], abs=0.003)
    assert points(state, "tablecloth").position[:, 2].max() < 0.25 and not points(state, "net").alive.any()
    with pytest.raises(js.InvalidHandle, match="'net' was removed"):
        js.get_soft_body(state, "net")


def test_attachment_is_undone_and_made_again():
    falling = run(js.set_soft_body(settled(), "hoist", vertices=[-1], attached_to=None), 0.1)
    assert falling.bodies.velocity[slot("bob"), 2] == approx(-0.1 * G, rel=0.02)
    caught = run(js.set_soft_body(falling, "hoist", vertices=[-1], attached_to="bob"), 6)
    assert js.get_soft_body(caught, "hoist").reaction[0, 2] == approx(10.2 * G, rel=0.02)


def test_writing_the_same_values_wakes_nothing_and_a_new_stiffness_wakes_one_island():
    assert awake(js.advance(js.set_soft_body(settled(), "hoist", stiffness=5000), 1)) == set()
    softer = js.set_soft_body(settled(), "hoist", stiffness=2500)
    assert awake(softer) == {"hoist", "bob"}
    assert 0.95 - place(run(softer, 5), "bob")[2] == approx(10.1 * G / 2500, rel=0.03)


def test_falling_body_wakes_a_cloth_and_is_caught():
    state = js.set_body(settled(), "bead", position=place(settled(), "net") + (0.25, 0.2, 0.5))
    state = run(state, 0.6)
    assert {"net", "cube"} <= awake(state) and place(state, "bead")[2] > 0.7


def test_impulse_moves_a_soft_body_as_a_whole_and_parking_stops_it():
    state = js.apply_impulse(settled(), "rug", (0, 0, 2))
    assert points(state, "rug").velocity[:, 2] == approx(2)
    assert place(state := run(state, 0.2), "rug")[2] == approx(0.003 + 0.4 - G * 0.02, abs=0.003)
    assert not points(run(js.put_to_sleep(state, "rug"), 0.1), "rug").velocity.any()


def test_saved_soft_bodies_go_on_with_the_same_bits(tmp_path):
    js.save(after(0.5), tmp_path / "state")
    assert (run(js.load(tmp_path / "state"), 0.5).particles.position == after(1).particles.position).all()
