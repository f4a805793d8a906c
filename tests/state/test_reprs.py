"""Reprs are short, never fail, and keep names as text."""

import html.parser

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxsleep as js
from support.worlds import CUBE, replaced, run, stack, towers


def parsed(page):
    tags, texts, parser = set(), [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(page)
    return tags, texts


@example("<script>alert(1)</script><img src=x onerror='&amp;'>")
@given(st.text("<>&\"'/ab $;", min_size=1))
def test_name_stays_text(name):
    scene = js.Scene()
    scene.add_body(CUBE, name=name)
    for thing in (scene, scene.build()):
        tags, texts = parsed(thing._repr_html_())
        assert name in texts and tags == {"div", "b", "table", "thead", "tbody", "tr", "th", "td"}


def test_reprs_stay_short_for_ten_thousand_bodies():
    scene = js.Scene()
    scene.add_ground()
    boxes = scene.add_body(CUBE, np.zeros((10_000, 3)))
    scene.add_body(js.Sphere(0.5), (1, 2, 3), name="ball")
    state = scene.build()
    assert repr(scene) == "Scene(10,002 bodies, dt=0.004167, gravity=(0, 0, -9.81))"
    assert repr(state) == "State(10,002 bodies, 10,001 awake, time 0 s)"
    assert all(len(repr(x)) < 120 and len(x._repr_html_()) < 4000 for x in (scene, state, boxes, boxes[0]))
    assert {"ball", "Sphere(0.5)", "(1, 2, 3)", "and 9,994 more bodies"} <= set(parsed(state._repr_html_())[1])
    assert "1 to 10000" in parsed(scene._repr_html_())[1]


def test_batch_shows_its_faults():
    asleep = run(towers(), 1)
    batch = stack([asleep] * 20 + [js.advance(replaced(asleep, "mass", 1, np.nan), 1)])
    assert repr(batch) == "State(21 worlds, 462 bodies, 0 awake, time 1 to 1.004 s, NON_FINITE)"
    assert {"20", "NON_FINITE"} <= set(parsed(batch._repr_html_())[1])


@pytest.mark.parametrize(
    "make",
    [
        lambda state: jax.eval_shape(lambda: state),
        lambda state: jax.tree.map(lambda _: 0, state),
        lambda state: jax.tree.map(lambda _: None, state),
        lambda state: jax.grad(lambda s: s.dt, allow_int=True)(state),
        jax.device_get,
    ],
)
def test_state_of_placeholders_has_a_repr(make):
    assert repr(state := make(towers())).startswith("State(") and "State(" in state._repr_html_()


def test_traced_values_have_reprs():
    def describe(x, state, body):
        scene = js.Scene(dt=x)
        scene.add_body(js.Sphere(x))
        assert (repr(state), "traced" in scene._repr_html_()) == ("State(24 slots)", True)
        assert "Body(" in body._repr_html_()

    jax.jit(describe)(0.1, towers(), js.Body(1, 0))
