"""Edits wake the right sleepers: a pillar shrinks and slides away, a parked crate streams in, a stack is undermined."""

import numpy as np

import jaxsleep as js

CRATE = js.Box((0.5, 0.5, 0.5))

scene = js.Scene(dt=1 / 60, gravity=(0, -9.81, 0), capacity=js.Capacity(spare_bodies=12))
scene.add_body(js.Box((20, 0.5, 20)), (0, -0.5, 0), kind="static")
stacks = [scene.add_body(CRATE, [(x, 0.55 + 1.02 * i, 0) for i in range(3)], mass=1) for x in (-3, 0, 3)]
pillar = scene.add_body(js.Box((1, 2, 1)), (0, 2, -5), kind="static")
rider = scene.add_body(CRATE, (0, 4.55, -5), mass=1)
asleep = js.advance(scene.build(), 120)


def tell(story: str, state: js.State, watched: js.Body) -> js.State:
    """Reports who an edit woke, and where the watched crate is three seconds later."""
    later = js.advance(state, 180)
    js.check(later)
    before, after = (float(js.get_body(s, watched).position[1]) for s in (state, later))
    print(f"{story:44} awake: {np.count_nonzero(state.bodies.awake)}   height: {before:.2f} -> {after:.2f} m")
    return later


tell("Nothing happens.", asleep, rider)
tell("The pillar shrinks under its rider.", js.set_body(asleep, pillar, shape=js.Box((1, 0.5, 1))), rider)
tell("The pillar slides away.", js.set_body(asleep, pillar, position=(8, 2, -5)), rider)

hanging = tell("It slides away with wake=False.", js.set_body(asleep, pillar, position=(8, 2, -5), wake=False), rider)
tell("The hanging rider is woken.", js.wake_up(hanging, rider), rider)

streamed, crate = js.spawn(asleep, CRATE, (3, 7, 0), mass=1, awake=False)
streamed = tell("A parked crate streams in above a stack.", streamed, crate)
tell("It is woken.", js.wake_up(streamed, crate), crate)

bottom, _, top = stacks[1]
tell("The bottom crate of a stack is pulled out.", js.set_body(asleep, bottom, position=(0, 0.5, 6)), top)
