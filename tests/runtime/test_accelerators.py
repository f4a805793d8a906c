"""Runs the accelerators' program on the CPU, beside native code and closed forms, and counts what it asks for."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
import workloads
from counting import counted
from jaxsleep._runtime.access import NOWHERE, take
from jaxsleep._runtime.graph.union_find import components
from jaxsleep._runtime.lists import Rows, count_up, ranks_among_equals
from scenes import build, quadruped, trot
from soft.test_soft_states import yard
from support.programs import WITH_XLA, python
from waits import GO1, trotting_go1

G = 9.81


@pytest.fixture(autouse=True)
def garbage(monkeypatch):
    """On a CPU `lax.empty` gives zeros, which would hide a read of what a GPU leaves uninitialised."""

    def empty(shape, dtype):
        return jnp.full(shape, np.nan if jnp.issubdtype(dtype, jnp.floating) else 3, dtype)

    monkeypatch.setattr(jax.lax, "empty", empty)


def beside_native(step, state, steps, drive=lambda state: state, tolerance=1e-3):
    """Each step starts from the same state in both programs. Returns the counts of each, and the last state."""
    counts = []
    for _ in range(steps):
        ours, (state, found) = js.step(drive(state)), step(drive(state))
        assert np.asarray(state.bodies.velocity) == approx(np.asarray(ours.bodies.velocity), abs=tolerance)
        assert (state.bodies.awake == ours.bodies.awake).all() and (state.bodies.island == ours.bodies.island).all()
        counts.append(found)
    js.check(state)
    return counts, state


def test_a_loop_waits_once_more_than_it_makes_trips_unless_xla_knows_their_number():
    def loops(x):
        x = count_up(5, lambda _, x: x + 1, x)
        return count_up(x, lambda _, x: jax.lax.cond(x > 8, lambda: x, lambda: x + 1), x)

    result, counts = counted(loops)(jnp.int32(1))
    assert result == 9 and counts.waits.total() == 7 + 6
    fixed = jax.jit(lambda x: count_up(5, lambda _, x: jnp.sort(x @ x), x)).lower(jnp.eye(300)).compile().as_text()
    assert '"known_trip_count":{"n":"5"}' in fixed


@pytest.mark.parametrize("lanes", [16, 400])
def test_ranks_among_equals_count_the_earlier_lanes(lanes):
    keys = np.random.default_rng(lanes).choice(np.int32([0, 3, 4, 900, NOWHERE]), lanes)
    expected = np.array([(keys[:i] == key).sum() for i, key in enumerate(keys)])
    assert (ranks_among_equals(jnp.asarray(keys)) == expected)[keys != NOWHERE].all()


def test_union_find_on_dense_lists_finishes_paths_that_its_usual_rounds_leave_open():
    @jax.jit
    def roots(ends):
        nodes, edges = (Rows.of(jnp.ones(n, bool), 64).replace(dense=True) for n in (300, len(ends)))
        return components(jnp.arange(300, dtype="int32"), nodes, [(edges, lambda rows: take(ends, rows).T)])

    for seed in range(5):
        paths = (np.random.default_rng(seed).permutation(300) if seed else np.arange(300)).reshape(3, 100)
        found = roots(np.stack([paths[:, :-1].ravel(), paths[:, 1:].ravel()], 1).astype("int32"))
        assert (found[paths] == paths.min(1, keepdims=True)).all()


@pytest.mark.slow
def test_towers_wait_20_times_at_most_and_sleep_saves_their_work():
    step, work = counted(js.step), {}
    for every in (1, 10):
        (_, counts), state = beside_native(step, js.advance(build(workloads.towers(256, every)), 400), 2)
        assert counts.waits.total() <= 20 and not counts.clashes
        work[every] = counts.work
    assert work[10].total() < work[1].total() / 3 and work[10]["accelerate"] < work[1]["accelerate"] / 5

    # A box drops on a sleeping tower in each of some worlds. The narrow solver has room for few such impacts.
    for worlds in (8, 256):
        position, velocity = state.bodies.position.at[:worlds, 10, 2], state.bodies.velocity.at[:worlds, 10, 2]
        start = state.replace(bodies=state.bodies.replace(position=position.add(0.006), velocity=velocity.set(-1)))
        counts, end = beside_native(step, start, 4, tolerance=0.01)
        assert max(found.waits.total() for found in counts) > 20 and end.bodies.awake[:worlds, 6].all()


@pytest.mark.slow
def test_a_pile_with_many_colours_clashes_only_in_sums_over_islands():
    (pile,) = workloads.pile()
    fewer = {name: getattr(pile, name)[:75] for name in ("half_extents", "position", "orientation", "can_sleep")}
    counts, _ = beside_native(
        counted(js.step), js.advance(build([dataclasses.replace(pile, **fewer)]), 110), 10, tolerance=0.01
    )
    places = {place for found in counts for place in found.clashes}
    assert places and places <= {"remove_gains", "sum_delay", "sum_work", "predict_next_wave", "lead_contact"}


@pytest.mark.slow
def test_bodies_land_on_terrain_as_in_native_code():
    scene = js.Scene()
    scene.add_body(js.HeightField(0.05 * np.random.default_rng(0).random((7, 7)), 0.25))
    scene.add_body(js.Box((0.1, 0.1, 0.1)), (0.2, 0, 0.17))
    scene.add_body(js.Sphere(0.1), (-0.2, 0.1, 0.17), velocity=(0.5, 0, 0))
    _, state = beside_native(counted(js.step), js.replicate(scene.build(), 2), 60, tolerance=0.01)
    assert np.asarray(state.bodies.position[:, 1:, 2]) == approx(0.125, abs=0.03)


@pytest.mark.slow
def test_a_trotting_quadruped_moves_as_in_native_code():
    state, drive = js.replicate(quadruped().build(), 3), jax.jit(jax.vmap(trot))
    counts, state = beside_native(counted(js.step), state, 60, drive)
    assert (state.bodies.position[:, 1, 2] > 0.25).all()


@pytest.mark.slow
@pytest.mark.skipif(not GO1.exists(), reason="the Go1's file is not part of the project")
def test_a_walking_robot_waits_25_times_at_most():
    state, drive = trotting_go1()
    for _ in range(500):
        state = js.step(drive(state))
    counts, state = beside_native(counted(js.step), state, 9, drive)
    assert np.median([found.waits.total() for found in counts]) <= 25 and not any(found.clashes for found in counts)
    assert (state.bodies.position[:, 1, 2] > 0.2).all()


@pytest.mark.slow
def test_a_cloth_drapes_as_in_native_code():
    scene = js.Scene()
    scene.add_ground()
    scene.add_body(js.Box((0.1, 0.1, 0.1)), (0, 0, 0.1))
    scene.add_soft_body(js.Cloth.sheet(0.5, (0.01, 0.02, 0.22), 6))
    state, step = js.replicate(scene.build(), 2), counted(js.step)
    ours = js.advance(state, 40)
    for _ in range(40):
        state, counts = step(state)
    assert np.asarray(state.particles.position) == approx(np.asarray(ours.particles.position), abs=1e-4)
    assert state.particles.position[0, :36, 2].max() > 0.2 > state.particles.position[0, :36, 2].min()


@pytest.mark.slow
def test_the_accelerator_benchmark_finds_the_closed_forms_of_boxes_and_their_gradient():
    output = python("examples/benchmarks/accelerator.py", "--worlds", "2", "--only", "boxes", "gradient", **WITH_XLA)
    assert "a slide's derivative" in output and "| towers, 10% awake |" in output and "FAILED" not in output


@pytest.mark.slow
def test_nothing_grows_with_the_square_of_the_batch_and_products_have_full_precision():
    def lowered(worlds):
        return jax.jit(js.step).trace(js.replicate(yard(), worlds)).lower(lowering_platforms=("cuda",)).as_text()

    def shapes(text):
        return [list(map(int, shape.split("x"))) for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", text))]

    few, many = lowered(64), lowered(1024)
    assert max(map(math.prod, shapes(many))) <= 16 * max(map(math.prod, shapes(few)))
    assert not [shape for shape in shapes(many) if sum(size > 2048 for size in shape) > 1]
    products = [line for line in many.splitlines() if "dot_general" in line]
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
