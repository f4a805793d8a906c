"""Scenes of hundreds of bodies. They share one size."""

import dataclasses

import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
import workloads
from jaxsleep._state.flags import PairFlag
from support.worlds import World, awake, position, run

pytestmark = pytest.mark.xdist_group("large scenes")


def large_world(**settings):
    return World(slots=1001, shapes=(js.Plane(),), **settings)


def load(workload):
    world = large_world(ground=workload.friction, dt=workload.dt)
    world.add(
        js.Box(workload.half_extents),
        workload.position,
        orientation=workload.orientation,
        friction=workload.friction,
        can_sleep=workload.can_sleep,
    )
    for spot, half_extents in workload.walls:
        world.add(js.Box(half_extents), spot, kind="static")
    return world.build()


def test_pyramid_stands_for_ten_seconds():
    (pyramid,) = workloads.pyramid()
    end = run(load(pyramid), 10)
    assert position(end, slice(1, 211)) == approx(pyramid.position, abs=0.05)
    assert end.status == 0


def test_pile_sleeps_within_eight_seconds_without_overlap():
    (pile,) = workloads.pile()
    turns = [pile.orientation, *(np.random.default_rng(seed).normal(size=(200, 4)) for seed in range(1, 5))]
    ends = [run(load(dataclasses.replace(pile, orientation=orientation)), 8) for orientation in turns]
    assert sum(not awake(end) for end in ends) >= 4
    assert all(js.contacts(end).depth.max() < 0.005 and end.status == 0 for end in ends)


def test_row_of_a_thousand_cubes_in_shuffled_slots_is_one_island():
    places = np.random.default_rng(0).permutation(1000)
    world = large_world()
    row = world.cube(np.column_stack([0.2 * places, np.zeros(1000), np.full(1000, 0.1)]))
    state = js.advance(world.build(), 1)
    assert set(state.bodies.island[row].tolist()) == {1}
    cut = js.advance(js.remove(state, row[places == 400]), 1)
    for part in (row[places < 400], row[places > 400]):
        assert set(cut.bodies.island[part].tolist()) == {part.min()}


def test_solid_block_of_cubes_fits_the_default_capacity():
    world = large_world()
    world.cube(0.2 * np.indices((10, 10, 10)).reshape(3, -1).T + (0, 0, 0.1))
    assert js.advance(world.build(), 2).status == 0


def test_pair_table_holds_every_close_pair_once_while_bodies_fly_about():
    random, world = np.random.default_rng(1), large_world(ground=None, gravity=(0, 0, 0))
    world.add(js.Box((0.05, 0.05, 0.05)), random.uniform(-2, 2, (1001, 3)), velocity=random.normal(size=(1001, 3)))
    state = world.build()
    for _ in range(8):
        state = js.advance(state, 15)
        pairs = np.asarray(state.pairs.bodies)[np.asarray(state.pairs.flags) & PairFlag.LIVE != 0]
        spots = position(state, slice(None))
        close = np.argwhere(np.triu(np.linalg.norm(spots[:, None] - spots, axis=-1) < 0.102, 1))
        assert len(np.unique(pairs, axis=0)) == len(pairs) < 1001
        assert set(map(tuple, close)) <= set(map(tuple, pairs))
