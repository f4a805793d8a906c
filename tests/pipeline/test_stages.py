"""The stages, one by one, and their profile."""

import functools

import jax
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.worlds import (
    BALL,
    PILLAR,
    RIDER,
    G,
    awake,
    crates,
    one_cube,
    poses,
    position,
    replaced,
    run,
    towers,
    velocity,
)

STAGES = js.stages.collide, js.stages.update_islands, js.stages.solve, js.stages.update_sleep


def staged(state, stages=STAGES):
    return functools.reduce(lambda state, stage: stage(state), stages, state)


SCENES = {
    "settling": lambda: towers(),
    "struck": lambda: js.set_body(run(towers(), 1), BALL, position=(-0.25, -0.3, 0.08), velocity=(0, 4, 0)),
    "written": lambda: replaced(js.advance(crates(), 400), "position", PILLAR, np.float32((8, 2, -5))),
    "broken": lambda: replaced(run(towers(), 0.1), "velocity", 8, np.nan),
}


@pytest.mark.parametrize("scene", SCENES)
def test_stages_in_order_do_what_step_does(scene):
    whole = parts = SCENES[scene]()
    for _ in range(150):
        whole, parts = js.advance(whole, 1), staged(parts)
        assert awake(parts) == awake(whole) and parts.bodies.island.tolist() == whole.bodies.island.tolist()
    for ours, expected in zip(poses(parts), poses(whole), strict=True):
        assert ours == approx(expected, abs=1e-6)
    assert jax.tree.leaves((parts.counters, parts.steps, parts.time, parts.status)) == jax.tree.leaves(
        (whole.counters, whole.steps, whole.time, whole.status)
    )


def test_collide_finds_contacts_and_moves_nothing():
    state = js.stages.collide(one_cube(velocity=(1, 0, 0)))
    assert js.contacts(state).valid.sum() == 4 and state.steps == 0
    assert position(state, 1) == approx((0, 0, 0.1))


def test_force_between_stages_acts_in_that_step():
    state = js.apply_force(staged(one_cube(position=(0, 0, 5)), STAGES[:2]), 1, (240, 0, 0))
    assert velocity(staged(state, STAGES[2:]), 1) == approx((1, 0, -G / 240), rel=1e-4)


@pytest.mark.parametrize("done", [1, 2, 3])
def test_new_shape_between_stages_is_not_lost(done):
    state = js.set_body(staged(js.advance(crates(), 400), STAGES[:done]), PILLAR, shape=js.Box((1, 0.5, 1)))
    assert position(run(staged(state, STAGES[done:]), 2), RIDER)[1] == approx(3, abs=0.02)


@pytest.mark.xdist_group("stages")
@pytest.mark.slow
def test_profile_times_each_stage_of_a_batch_and_leaves_the_state_usable():
    scene = js.Scene()
    scene.add_body(js.Sphere(0.1))
    batch = js.replicate(scene.build(), 2)
    report = js.profile(batch, repeats=1)
    assert list(report.milliseconds) == ["collide", "update_islands", "solve", "update_sleep"]
    assert all(name in str(report) and name in report._repr_html_() for name in report.milliseconds)
    assert "2 worlds" in str(report) and batch.steps.tolist() == [0, 0]
