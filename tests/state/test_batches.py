"""Batches, rollouts and compilation."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax
from pytest import approx

import jaxsleep as js
from jaxsleep._pipeline.rollout import _blocked_scan
from support.programs import WITH_XLA, python, stays_on_the_device
from support.worlds import (
    ALL_SHAPES,
    BALL,
    G,
    World,
    awake,
    crates,
    one_cube,
    poses,
    position,
    run,
    same_bits,
    stack,
    towers,
    world_at,
)


def heap(seed):
    random, world = np.random.default_rng(seed), World()
    for i in range(12):
        world.add(
            ALL_SHAPES[1 + i % 3], (*random.uniform(-0.1, 0.1, 2), 0.2 + 0.35 * i), orientation=random.normal(size=4)
        )
    return world.build()


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_world_keeps_its_bits_in_any_slot_beside_any_neighbours(seed):
    own = heap(seed)
    first = js.advance(stack([own, towers(), crates()]), 300)
    last = js.advance(stack([heap(seed + 1), heap(seed + 2), own]), 300)
    assert same_bits(world_at(first, 0), world_at(last, 2))


def test_world_alone_agrees_with_the_batch_to_rounding():
    batch = js.advance(stack([heap(0), towers(), crates()]), 100)
    for index, state in ((1, towers()), (2, crates())):
        assert poses(world_at(batch, index))[0] == approx(poses(js.advance(state, 100))[0], abs=1e-5)


@pytest.mark.xdist_group("batches")
@pytest.mark.slow
def test_every_one_of_1024_worlds_sleeps_within_a_second():
    batch = js.replicate(towers(shapes=(), slots=22), 1024)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(batch)) < 100e6
    end = js.advance(batch, 240)
    assert not end.bodies.awake.any() and not end.status.any()
    assert (end.counters.islands == 5).all()


def test_where_chooses_whole_worlds_from_either_side():
    one, batch, chosen = towers(), stack([heap(0), heap(1), crates()]), np.array([True, False, True])
    assert same_bits(js.where(chosen, one, batch), stack([one, heap(1), one]))
    assert same_bits(js.where(chosen, batch, one), stack([heap(0), one, crates()]))
    assert same_bits(jax.vmap(js.where, (0, None, 0))(chosen, one, batch), stack([one, heap(1), one]))
    assert same_bits(js.where(False, one, crates()), crates())


def test_clock_does_not_drift():
    end = js.advance(one_cube(), 24_000)
    assert (end.steps, float(end.time)) == (24_000, approx(100, rel=2e-7))


def small_fall(height=10.0):
    world = World(slots=2, shapes=())
    world.add(js.Sphere(0.1), (0, 0, height), mass=1)
    return world.build()


@pytest.mark.xdist_group("batches")
def test_rollout_feeds_inputs_and_stops_each_world_with_its_clock_under_one_bar(capsys):
    def push(state, force):
        key, _ = jax.random.split(state.user["key"])
        return js.apply_force(state.replace(user={"key": key, "calls": state.user["calls"] + 1}), 1, force)

    batch = stack([small_fall(height) for height in (1.0, 2.0, 100.0)])
    batch = batch.replace(user={"key": jax.random.split(jax.random.key(0), 3), "calls": jnp.zeros(3, "int32")})
    forces = np.tile(np.float32([2, 0, 0]), (240, 1))
    end, frames = js.rollout(
        batch,
        240,
        every=8,
        progress=True,
        before_step=push,
        inputs=forces,
        until=lambda s: s.bodies.position[1, 2] < 0.5,
    )
    stops = np.array([(2 * 0.5 / G) ** 0.5, (2 * 1.5 / G) ** 0.5, 1])
    assert end.time == approx(stops, abs=1 / 240)
    assert end.user["calls"].tolist() == end.steps.tolist()
    assert end.bodies.velocity[:, 1, 0] == approx(2 * np.asarray(end.time), rel=1e-4)
    assert frames.position.shape == (3, 30, 2, 3)
    assert frames.time == approx(np.minimum(np.arange(1, 31)[None] / 30, np.asarray(end.time)[:, None]), abs=1e-6)
    assert same_bits(frames.position[:, -1], end.bodies.position)
    jax.effects_barrier()
    assert re.fullmatch(r"[^\n]*240/240[^\n]*\n", capsys.readouterr().err)
    js.check(frames)
    with pytest.raises(js.SimulationError, match="world 2 ran out"):
        js.check(frames.replace(status=frames.status.at[2, 5:].set(1)))


@pytest.mark.xdist_group("batches")
def test_step_works_under_vmap_of_cond_and_compiles_once_across_edits():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def step_some(batch):
        return jax.vmap(lambda go, state: lax.cond(go, js.step, lambda s: s, state))(
            np.array([True, False, True]), batch
        )

    batch = step_some(js.replicate(small_fall(), 3))
    batch = js.set_body(batch, 1, velocity=np.array([1.0, 0, 0]), mass=2, friction=0.25)
    batch = batch.replace(gravity=np.array([0, 0, -4.0]), dt=0.01, sleep=js.Sleep(time=1))
    batch = step_some(batch.replace(bodies=batch.bodies.replace(mass=np.ones(2))))
    assert batch.bodies.velocity[:, 1] == approx(np.array([(1, 0, -0.04), (1, 0, 0), (1, 0, -0.04)]), abs=1e-6)


@pytest.mark.xdist_group("batches")
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.slow
def test_batched_step_lowers_for_accelerators_without_callbacks(platform):
    def kick_and_step(state):
        return js.step(js.where(state.status != 0, towers(), js.set_body(state, BALL, position=(0, 0, 1))))

    text = (
        jax.jit(jax.vmap(kick_and_step))
        .trace(js.replicate(towers(), 64))
        .lower(lowering_platforms=(platform,))
        .as_text()
    )
    assert "stablehlo.while" in text
    assert stays_on_the_device(text)
    assert "inlineable" not in text  # that is for the CPU, and would keep an accelerator from fusing


@pytest.mark.slow
def test_the_program_for_accelerators_moves_like_that_for_the_cpu(tmp_path):
    """It has wider chunks, plain kernels and fewer loops. Here the CPU runs both, through an impact on a sleeper."""
    start = js.advance(js.set_body(run(towers(), 2), BALL, velocity=(0, 4, 0)), 80)
    assert awake(start) == {BALL}
    js.save(start, path := tmp_path / "towers.jaxsleep")
    program = "import sys, jaxsleep as js; js.save(js.advance(js.load(sys.argv[1]), 40), sys.argv[1])"
    python("-c", program, path, **WITH_XLA)
    ours, theirs = js.advance(start, 40), js.load(path)
    assert awake(theirs) == awake(ours) != {BALL}
    assert np.asarray(theirs.bodies.position) == approx(np.asarray(ours.bodies.position), abs=1e-4)


@pytest.mark.slow
def test_trace_does_not_grow_with_the_bodies_and_holds_only_the_shapes_in_use():
    def lines(bodies, shapes=()):
        world = World(slots=bodies + 1, shapes=shapes)
        world.cube(np.zeros((bodies, 3)))
        return jax.jit(js.step).trace(world.build()).lower(lowering_platforms=("cuda",)).as_text().count("\n")

    assert lines(50_000) == approx(lines(5_000), rel=0.02)
    assert lines(500, ALL_SHAPES) > 1.05 * lines(500)  # with one solver, where a large scene has two


def test_state_keeps_its_user_data_through_a_step():
    end = run(one_cube().replace(user={"note": np.arange(3)}), 1)
    assert end.user["note"].tolist() == [0, 1, 2]
    assert not awake(end) and position(end, 1)[2] == approx(0.1, abs=1e-3)


@pytest.mark.parametrize("length", [1, 5, 24, 97, 131])
def test_blocked_scan_is_a_scan_for_any_length(length):
    inputs = jnp.arange(length, dtype="int32")
    total, sums = _blocked_scan(lambda carry, x: (carry + x, carry + x), jnp.int32(0), inputs, length)
    assert (total, sums.tolist()) == (length * (length - 1) // 2, np.cumsum(np.arange(length)).tolist())


@pytest.mark.xdist_group("batches")
@pytest.mark.slow
def test_float64_with_more_substeps_and_friction_mixed_by_maximum():
    with jax.enable_x64():
        world = World(0.25, slots=2, shapes=(), friction_mix="max", solver_substeps=8)
        world.cube((1e6, 0, 0.1), friction=0, velocity=(2, 0, 0))
        end = run(js.apply_force(js.set_body(world.build(), 1, mass=2), 1, (0, 0, 1)), 2)
        assert end.bodies.position.dtype == "float64" and not awake(end)
        assert position(end, 1)[0] - 1e6 == approx(2**2 / (2 * 0.25 * G), rel=0.002)
