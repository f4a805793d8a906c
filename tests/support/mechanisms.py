"""Random damped mechanisms on random slopes, under random gravities."""

import jax
import numpy as np

import jaxsleep as js
from support.worlds import slope, stack


def _chain(scene, random, y, reduced):
    """Two hinged links that hang from a slider."""
    links = scene.add_body(
        js.Box((0.1, 0.02, 0.02)), [(x, y, 3) for x in (0, 0.2, 0.4)], mass=10 ** random.uniform(-1, 1)
    )
    damping = 10 ** random.uniform((1, -0.5, -0.5), (4, 2.5, 2.5))
    slider = js.SliderJoint(random.normal(size=3), damping=damping[0], limits=(-0.3, 0.3))
    scene.add_joint(slider, None, links[0], anchor=(0, y, 3), reduced=reduced)
    for i in (1, 2):
        axis, spring = random.normal(size=3) * 0.3 + (0, 1, 0), random.choice([0, 10 ** random.uniform(-1, 1)])
        hinge = js.HingeJoint(axis, damping=damping[i], stiffness=spring, limits=(-2, 2))
        scene.add_joint(hinge, links[i - 1], links[i], anchor=(0.2 * i - 0.1, y, 3), reduced=reduced)


def mechanism(seed):
    random = np.random.default_rng(seed)
    scene, (normal, uphill, lying) = (
        js.Scene(gravity=(0, 0, -(10 ** random.uniform(-2, 1.3)))),
        slope(10 ** random.uniform(-2, 1.3)),
    )
    scene.add_body(js.Plane(normal), friction=1)
    drag = {"linear_damping": 10 ** random.uniform(-1, 1.5), "angular_damping": 10 ** random.uniform(-1, 1.5)}
    for y, shape in ((-2, js.Sphere(0.1)), (-4, js.Box((0.1, 0.1, 0.1)))):
        motion = {"velocity": uphill * random.normal() * 10 ** random.uniform(-3, 0), "orientation": lying}
        scene.add_body(shape, 0.1 * normal + (0, y, 0), friction=random.choice([0, 0.01, 0.5]), **motion, **drag)
    _chain(scene, random, 0, False)
    _chain(scene, random, 2, True)
    return scene.build()


def survey(seeds, seconds=20):
    """For each: the furthest that a body ends from its place in a run without sleep, and the share that sleeps."""
    batch = stack([jax.device_get(mechanism(seed)) for seed in seeds])
    ends = [js.advance(x, 240 * seconds) for x in (batch, batch.replace(sleep=js.Sleep(enabled=False)))]
    assert not any(end.status.any() for end in ends)
    apart = np.linalg.norm(ends[0].bodies.position - ends[1].bodies.position, axis=-1)
    return apart.max(1), 1 - np.asarray(ends[0].bodies.awake)[:, 1:].mean(1)
