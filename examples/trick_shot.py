"""Finds a throw that bounces off the floor and knocks a sleeping box onto a target, by descent. Needs optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxsleep as js

TARGET = np.array([0.5, 0.1], "float32")  # m, for the centre of the box
RADIUS, STEPS, ITERATIONS = 0.05, 300, 100
# Both in m/s, so that one learning rate serves them: the spin is the speed of the ball's surface. This throw misses.
FIRST_THROW = {"velocity": np.float32([2.5, -0.9, -2.5]), "spin": np.float32([0, 0, 0])}


def loss(throw: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
    scene = js.Scene()
    scene.add_ground(friction=0.3)
    box = scene.add_body(js.Box((0.15, 0.15, 0.15)), (0, 0, 0.15), mass=1, friction=0.3, awake=False)
    motion = {"velocity": throw["velocity"], "angular_velocity": throw["spin"] / RADIUS}
    ball = scene.add_body(js.Sphere(RADIUS), (-1.2, 0, 0.5), mass=0.6, friction=0.8, restitution=0.5, **motion)

    def observe(state: js.State) -> dict[str, jax.Array]:
        return {
            "time": state.time,
            "gap": js.distance(state, ball, box),
            "ball rises": state.bodies.velocity[ball.index, 2] > 0,
            "box awake": state.bodies.awake[box.index],
        }

    end, frames = js.rollout(scene.build(), STEPS, observe=observe)
    miss = jnp.linalg.norm(js.get_body(end, box).position[:2] - TARGET)
    # While the ball misses the box, the miss has no gradient. The closest approach has one at any range.
    approach = jnp.where(frames["box awake"].any(), 0, frames["gap"].min())
    return miss + approach, frames | {"miss": miss}


descend = jax.jit(jax.grad(loss, has_aux=True))
rate = optax.cosine_decay_schedule(0.1, ITERATIONS)
optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(rate, b1=0.7, b2=0.9))
throw, memory = FIRST_THROW, optimiser.init(FIRST_THROW)
tried = []
for iteration in range(ITERATIONS + 1):
    gradient, shot = descend(throw)
    tried.append((throw, shot))
    if iteration % 10 == 0:
        contact = "hits the box" if shot["box awake"].any() else f"passes {shot['gap'].min():.2f} m from the box"
        print(f"iteration {iteration:3}: the ball {contact}, which ends {shot['miss']:.3f} m off target")
    update, memory = optimiser.update(gradient, memory)
    throw = optax.apply_updates(throw, update)

# The ball catches up with the box again, and the miss jumps with whether it is in the air then. So keep the best throw.
throw, shot = min(tried, key=lambda attempt: attempt[1]["miss"])
print(f"The best throw ends {shot['miss']:.3f} m off target.")
with np.printoptions(precision=2, suppress=True):
    print(f"Throw with {np.asarray(throw['velocity'])} m/s and {np.asarray(throw['spin']) / RADIUS} rad/s.")
bounce, hit = (shot["time"][shot[event].argmax()] for event in ("ball rises", "box awake"))
print(f"The ball bounces at {bounce:.2f} s, and wakes the box at {hit:.2f} s.")
