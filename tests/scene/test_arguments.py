"""A wrong argument gets an error that names it, and a right one is taken as it is meant."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxsleep as js
from support.worlds import CUBE, one_cube

WRONG = [
    ({"shape": js.Box((0.1, -0.1, 0.1))}, "half_extents"),
    ({"shape": js.Box(0.1)}, "half_extents"),
    ({"shape": js.Sphere(0)}, "radius"),
    ({"shape": js.Capsule(0.1, -1)}, "half_height"),
    ({"shape": js.Plane((0, 0, 0))}, "normal"),
    ({"shape": js.Plane(), "kind": "dynamic"}, "Plane"),
    ({"shape": "box"}, "shape"),
    ({"shape": 9}, "shape"),
    ({"mass": 0}, "mass"),
    ({"mass": "heavy"}, "mass"),
    ({"mass": 1, "density": 1}, "mass or a density"),
    ({"position": (0, np.nan, 0)}, "position"),
    ({"position": (0, 0)}, "position"),
    ({"orientation": (0, 0, 0, 0)}, "orientation"),
    ({"velocity": (np.inf, 0, 0)}, "velocity"),
    ({"inertia": (1, 1, -1)}, "inertia"),
    ({"inertia": [(1, 0.5, 0), (0, 1, 0), (0, 0, 1)]}, "inertia"),
    ({"restitution": 1.5}, "restitution"),
    ({"kind": "rigid"}, "kind"),
    ({"can_sleep": 0.5}, "can_sleep"),
    ({"user_data": 2**128}, "user_data"),
    ({"user_data": 1.5}, "user_data"),
    ({"fricton": 0.3}, "Did you mean 'friction'"),
]


def named_scene():
    scene = js.Scene(capacity=js.Capacity(spare_bodies=1))
    scene.add_ground()
    scene.add_body(CUBE, (0, 0, 1), name="crate")
    return scene


@pytest.mark.parametrize(("keywords", "word"), WRONG)
def test_wrong_keyword_is_named_with_its_body(keywords, word):
    scene, defaults = named_scene(), {"shape": CUBE, "position": (0, 0, 0)}
    calls = {
        "'lid'": lambda: scene.add_body(**defaults | keywords, name="lid"),
        "'crate'": lambda: js.set_body(scene.build(), "crate", **keywords),
        "spawned": lambda: js.spawn(scene.build(), **defaults | keywords),
    }
    for body, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=word) as error:
            call()
        assert body in str(error.value)
    assert len(scene.build().bodies.mass) == 3


def test_error_names_the_one_wrong_body_among_many():
    with pytest.raises(ValueError, match="mass of body 4 must be positive"):
        named_scene().add_body(CUBE, np.zeros((4, 3)), mass=[1, 1, -1, 1])


@pytest.mark.parametrize(
    ("call", "word"),
    [
        (lambda: js.Scene(dt=0), "dt"),
        (lambda: js.Scene(gravity=-9.81), "gravity"),
        (lambda: js.Scene(sleep=False), "Sleep"),
        (lambda: js.Scene(sleep=js.Sleep(time=-1)), "Sleep.time"),
        (lambda: js.Scene(friction_mix="mean"), "friction_mix"),
        (lambda: js.Scene(solver_substeps=0), "solver_substeps"),
        (lambda: js.Scene().build(), "no bodies"),
        (lambda: js.Capacity(contacts=2.5), "Capacity.contacts"),
        (lambda: named_scene().add_body(CUBE, name="crate"), "'crate' is already taken"),
        (lambda: named_scene().add_body(CUBE, np.zeros((2, 3)), name="twins"), "one name for each"),
        (lambda: named_scene().add_body(CUBE, color="red"), "color"),
        (lambda: js.get_body(named_scene().build(), "crat"), "Did you mean 'crate'"),
        (lambda: js.get_body(one_cube(), 99), "slots 0 to 23"),
        (lambda: js.get_body(js.remove(named_scene().build(), "crate"), "crate"), "'crate' was removed"),
        (lambda: js.set_body(one_cube(), np.ones(3, bool), mass=1), "one entry per slot"),
        (lambda: js.spawn(named_scene().build(), js.Sphere(1), (0, 0, 0)), "add_shape"),
        (lambda: js.step(named_scene()), r"scene.build\(\)"),
        (lambda: js.step(one_cube().replace(gravity=np.zeros((5, 3)))), "state.gravity"),
        (lambda: one_cube().replace(gravity=(0, 1)), "gravity"),
        (lambda: js.advance(one_cube(), -1), "steps"),
        (lambda: js.advance(one_cube(), 2, before_step=lambda s, x: None), "before_step must return"),
        (lambda: js.advance(one_cube(), 2, before_step=lambda s, x: s, inputs=np.zeros(3)), "inputs"),
        (lambda: js.advance(one_cube(), 2, until=lambda s: s.bodies.awake), "until"),
        (lambda: js.rollout(one_cube(), 10, every=3), "every must divide steps"),
        (lambda: js.replicate(one_cube(), 0), "worlds"),
        (lambda: js.where(np.ones(2, bool), one_cube(), js.replicate(one_cube(), 3)), "same worlds"),
        (lambda: js.where(True, one_cube(), one_cube().replace(user=1.0)), "state.user"),
        (lambda: js.resize(one_cube(), js.Capacity(contacts=1)), "only adds room"),
    ],
)
def test_wrong_call_names_its_cause(call, word):
    with pytest.raises((TypeError, ValueError), match=word):
        call()


def test_handles_index_iterate_and_hash():
    bodies = named_scene().add_body(CUBE, np.zeros((3, 3)))
    assert len(bodies) == 3 and [int(body.index) for body in bodies] == [2, 3, 4]
    assert {bodies[0]: "found"}[js.Body(2, 0)] == "found"
    assert bodies[1:] == js.Body(np.array([3, 4]), np.zeros(2))


def test_names_handles_and_indices_mix_and_minus_one_reads_zeros():
    body = js.get_body(named_scene().build(), ["crate", js.Body(1, 0), 1, -1])
    assert body.position[:, 2].tolist() == [1, 1, 1, 0]
    assert body.mass == approx([8, 8, 8, 0], rel=1e-5)


@given(st.integers(0, 2**128 - 1))
def test_user_data_keeps_all_128_bits(number):
    words = js.get_body(js.set_body(named_scene().build(), "crate", user_data=number), "crate").user_data
    assert sum(int(word) << 32 * i for i, word in enumerate(words)) == number


def test_capsule_has_the_mass_and_inertia_of_its_volume():
    scene = js.Scene()
    scene.add_body(js.Capsule(0.2, 0.3), density=1)
    points = (np.indices((80, 80, 200)).reshape(3, -1).T + 0.5) * 0.005 - (0.2, 0.2, 0.5)
    inside = points[np.hypot(np.hypot(*points.T[:2]), np.maximum(abs(points[:, 2]) - 0.3, 0)) < 0.2]
    body = js.get_body(scene.build(), 0)
    assert body.mass == approx(len(inside) * 0.005**3, rel=0.005)
    assert np.diag(body.inertia) == approx(((inside**2).sum() - (inside**2).sum(0)) * 0.005**3, rel=0.005)


def test_scene_can_be_built_from_traced_numbers():
    def mass(radius):
        scene = js.Scene(gravity=(0, 0, -radius))
        scene.add_body(js.Sphere(radius), (0, 0, radius), density=1)
        return scene.build().bodies.mass[0]

    assert jax.vmap(jax.grad(mass))(np.float32([1, 2])) == approx(4 * np.pi * np.array([1, 4]), rel=1e-5)
