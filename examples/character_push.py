"""Three characters each climb a kerb and walk into a sleeping crate. The lighter the crate, the further it goes."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jaxsleep as js

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--html", metavar="FILE", help="save a replay, which needs the viewer extra")
html = parser.parse_args().html

MASSES, LANES, SPEED, KERB = np.array([5, 70, 1000]), np.array([(0, -2, 0), (0, 0, 0), (0, 2, 0)]), 3.0, 0.2

scene = js.Scene(dt=1 / 60)
scene.add_ground()
scene.add_body(js.Box((6, 4, KERB / 2)), (7, 0, KERB / 2), kind="static")
crates = scene.add_body(js.Box((0.5, 0.5, 0.5)), LANES + (3, 0, KERB + 0.5), mass=MASSES, awake=False)
walkers = scene.add_character(js.Capsule(0.35, 0.55), LANES + (0, 0, 1.2), mass=70)
start = scene.build().replace(user={"rise": jnp.zeros(3), "on floor": jnp.zeros(3, bool), "push": jnp.zeros(3)})


def walk(state: js.State, _: jax.Array) -> js.State:
    rise = state.user["rise"] + state.gravity[2] * state.dt  # a character falls only if we say so
    state, move = js.move_and_slide(state, walkers, jnp.stack([jnp.full(3, SPEED), jnp.zeros(3), rise], 1))
    push = jnp.where(state.user["push"] > 0, state.user["push"], move.collisions.impulse[..., 0].sum(1))
    return state.replace(user={"rise": move.velocity[:, 2], "on floor": move.on_floor, "push": push})


end, frames = js.rollout(start, 120, every=2, before_step=walk)
js.check(end)

travel = js.get_body(end, crates).position[:, 0] - js.get_body(start, crates).position[:, 0]
for mass, push, way in zip(MASSES, end.user["push"], travel, strict=True):
    print(f"The crate of {mass:4} kg took a first push of {push:5.1f} N s, and went {way:.2f} m.")
print(f"{end.user['on floor'].sum()} characters stand on the kerb, at z = {end.bodies.position[walkers.index, 2]}.")
if html:
    js.show(end, frames).save(html)
