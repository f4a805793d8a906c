"""Derivatives of the step through convex shapes, meshes, compounds, hooks and a character.

Their gradient takes long to compile, so they run with the stories. Most share that one compilation.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx
from scipy.integrate import cumulative_trapezoid

import jaxsleep as js
from support.programs import stays_on_the_device
from support.shape_scenes import CONE, CONVEX, CYLINDER, ELLIPSOID, PRISM, ROCK, SLOTS, TABLE, on
from support.worlds import CUBE, NO_SLEEP, G, awake, run, turn

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("shape gradients")]

STEPS = 120
SECONDS = STEPS / 240
HOOKS = js.Hooks(modify_contact=lambda contact, grip: contact.replace(friction=grip * contact.friction))


def built(yard):
    return yard.build().replace(user=np.ones((), "float32"))


def ground_of(kind, **settings):
    return on(kind, hooks=HOOKS, **settings)


@jax.jit
def gradient(state, weights, steps=STEPS):
    def measure(start):
        end = js.advance(start, STEPS, until=lambda now: now.steps >= start.steps + steps)
        return (end.bodies.position * weights).sum()

    return jax.grad(measure, allow_int=True)(state)


def along(state, body, direction, steps=STEPS):
    weights = np.zeros((SLOTS, 3), "float32")
    weights[body] = direction
    found = jax.device_get(gradient(state, weights, steps))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found) if leaf.dtype != jax.dtypes.float0)
    return found


@pytest.mark.parametrize("ground", ["plane", "mesh", "field"])
@pytest.mark.parametrize(("shape", "height"), [(CUBE, 0.1), (CONE, 0.1), (PRISM, 0.06), (TABLE, 0.22)])
def test_stopping_distance_follows_the_speed_and_the_friction_that_a_hook_scales(ground, shape, height):
    yard = ground_of(ground)
    yard.add(shape, (0.01, 0.02, height), velocity=(1.5, 0, 0))
    found = along(built(yard), 1, (1, 0, 0))
    assert found.bodies.velocity[1, 0] == approx(1.5 / (0.5 * G), rel=0.03)
    assert found.user == approx(-(1.5**2) / (2 * 0.5 * G), rel=0.03)


@pytest.mark.parametrize("ground", ["plane", "box", "mesh"])
def test_rolling_cylinder_follows_gravity_as_its_inertia_predicts(ground):
    yard = ground_of(ground, gravity=G * np.array([0.5, 0, -(0.75**0.5)]))
    yard.add(CYLINDER, (-1, 0.03, 0.1), orientation=turn("x", 90))
    assert along(built(yard), 1, (1, 0, 0)).gravity[0] == approx(SECONDS**2 / 2 / 1.5, rel=0.02)


@pytest.mark.parametrize("ground", ["plane", "mesh"])
@pytest.mark.parametrize(("shape", "height"), [(CYLINDER, 0.15), (CONE, 0.1), (ELLIPSOID, 0.06)])
def test_height_of_a_sleeper_follows_its_size_and_its_ground(ground, shape, height):
    yard = ground_of(ground)
    yard.add(shape, (0.01, 0.02, height))
    state = js.set_body(run(built(yard), 1), 1, shape=shape)  # sizes get their derivatives through an edit
    found = along(state, 1, (0, 0, 1))
    assert not awake(state)
    assert (*found.colliders.size[1], found.bodies.position[0, 2]) == approx((0, 0, 1, 1), abs=0.02)


@pytest.mark.parametrize("ground", ["box", "mesh"])
@pytest.mark.parametrize("shape", [js.Sphere(0.06), ELLIPSOID])
def test_bounce_mirrors_the_derivative(ground, shape):
    yard = ground_of(ground, friction=0, gravity=(0, 0, 0))
    yard.add(shape, (-0.5, 0.03, 0.503), velocity=(2, 0, -2), restitution=1)
    found = along(built(yard), 1, (0, 0, 1))
    assert (found.bodies.position[1, 2], found.bodies.velocity[1, 2]) == approx((-1, -SECONDS), rel=0.02)


def steps_before_second_blow(state, most=60):
    blows = []
    for number in range(most):
        state = js.advance(state, 1)
        blows += [number] * bool(js.events(state).impacts.valid.any())
    assert blows
    return blows[1] - 2 if len(blows) > 1 else most


@pytest.mark.parametrize("seed", range(len(CONVEX)))
def test_gradient_of_an_oblique_blow_between_convex_shapes_integrates_to_the_motion(seed):
    random = np.random.default_rng(seed)
    a, b = list(CONVEX.values())[seed], [ELLIPSOID, ROCK, CYLINDER, CONE][seed % 4]
    turns, weights, nudge = random.normal(size=(2, 4)), random.normal(size=(2, 3)), random.normal(size=3)

    def thrown(shift):
        yard = ground_of("plane", gravity=(0, 0, 0), sleep=NO_SLEEP)
        yard.add(a, (0, 0, 2), orientation=turns[0], restitution=0.8, friction=0.1)
        yard.add(b, (-0.5, 0.03, 2.02) + shift * nudge, orientation=turns[1], velocity=(2, 0, 0), friction=0.1)
        return built(yard)

    shifts = np.linspace(-0.01, 0.01, 41)
    steps = min(steps_before_second_blow(thrown(x)) for x in shifts[::20])
    ends = [(np.asarray(js.advance(thrown(x), steps).bodies.position)[1:3] * weights).sum() for x in shifts]
    found = [along(thrown(x), slice(1, 3), weights, steps).bodies.position[2] @ nudge for x in shifts]
    # What is left over jumps where the normal snaps to a face or another point is chosen, but has no trend.
    left_over = ends - cumulative_trapezoid(found, shifts, initial=0)
    trend = np.median((left_over[8:] - left_over[:-8]) / (shifts[8] - shifts[0]))
    assert abs(trend) < 0.03 * np.abs(found).mean() and np.ptp(left_over) < 3e-3 * np.linalg.norm(weights)


def test_character_on_a_ramp_has_the_derivative_of_its_slope_in_each_world():
    scene = js.Scene(1 / 60)
    scene.add_body(js.Plane((-0.5, 0, 1)))
    hero = scene.add_character(js.Capsule(0.35, 0.55), (0, 0, 0.95))

    def end(speed):
        state, _ = js.move_and_slide(scene.build(), hero, (speed, 0, -1))
        return state.bodies.position[1]

    slopes = jax.jit(jax.vmap(jax.jacrev(end)))(np.array([-2, 1, 4], "float32"))
    assert 60 * np.asarray(slopes) == approx(np.tile((1, 0, 0.5), (3, 1)), abs=1e-3)


def test_forward_mode_in_float64_follows_a_rolling_cylinder():
    def travel(pull):
        scene = js.Scene(1 / 240, jnp.stack([pull, 0, -G]))
        scene.add_ground()
        scene.add_body(CYLINDER, (0, 0, 0.1), orientation=turn("x", 90))
        return js.advance(scene.build(), STEPS).bodies.position[1, 0]

    with jax.enable_x64():
        slope = jax.jit(jax.jacfwd(travel))(2.0)
        assert slope.dtype == "float64" and float(slope) == approx(SECONDS**2 / 2 / 1.5, rel=0.02)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_all_shapes_and_questions_lower_for_accelerators_without_callbacks(platform):
    yard = ground_of("mesh")
    yard.character(js.Capsule(0.35, 0.55), (0, 0, 1))
    yard.add(TABLE, (1, 0, 1))

    def everything(state):
        state, move = js.move_and_slide(state, 1, (1, 0, -1))
        state, above, down = js.step(state), (0, 0, 3), (0, 0, -1)
        casts = js.cast_ray(state, above, down), js.cast_shape(state, CONE, above, down)
        return state, move, casts, js.events(state), js.overlap(state, CONE, above), js.distance(state, 1, 2)

    traced = jax.jit(jax.vmap(everything)).trace(js.replicate(built(yard), 4))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.while" in text and stays_on_the_device(text)
