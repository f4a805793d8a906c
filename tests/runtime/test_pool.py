"""The pooled lists and the taped loop, against NumPy and plain JAX."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from pytest import approx

from jaxsleep._runtime.access import NOWHERE, only, take, used
from jaxsleep._runtime.codegen.call import WorldGroups
from jaxsleep._runtime.graph.colouring import BLANK, colour_edges
from jaxsleep._runtime.kernel import kernel
from jaxsleep._runtime.lanes import with_derivative
from jaxsleep._runtime.lists import Rows
from jaxsleep._runtime.loop import Pass, Rounds, Visit
from jaxsleep._runtime.math import ratio, vec
from jaxsleep._runtime.pool import Mode, Pool
from jaxsleep._runtime.primitives.pooled import pooled
from jaxsleep._runtime.primitives.template import Template

pytestmark = pytest.mark.xdist_group("pool")


@jax.jit
def list_and_sort(mask, keys):
    return Rows.of(mask, 16).sort(lambda rows: take(keys, rows), 3)


@given(st.integers(0, 2**31), st.floats(0, 1))
def test_sorted_rows_keep_their_order_and_each_bucket_starts_a_chunk(seed, share):
    random = np.random.default_rng(seed)
    mask, keys = random.random(101) < share, random.integers(3, size=101, dtype="int32")
    rows, ends = list_and_sort(mask, keys)
    for key, bucket in enumerate(np.split(np.asarray(rows.index), 16 * np.asarray(ends))[:3]):
        expected = np.flatnonzero(mask & (keys == key)).tolist()
        assert bucket.tolist() == expected + [NOWHERE] * (-len(expected) % 16)


@jax.jit
def colour(ends):
    edges = Rows.of(jnp.ones(60, bool), 16)
    return colour_edges(
        jnp.full(60, BLANK, "int8"), edges, edges, lambda rows: only(used(rows)[None], take(ends, rows).T), 30, 5, 60
    )


@given(st.integers(0, 2**31))
def test_edges_of_one_colour_share_no_node(seed):
    random = np.random.default_rng(seed)
    ends = np.array([random.choice(30, 2, replace=False) for _ in range(60)], "int32")
    colours = np.asarray(colour(ends))
    assert colours.min() == 0
    for own in range(4):
        assert len(np.unique(ends[colours == own])) == 2 * (colours == own).sum()
    for edge in ends[colours == 4]:  # the shared colour is only for those who found no other
        assert set(colours[np.isin(ends, edge).any(1)]) == set(range(5))


def squeeze(x, y, stiffness):
    return ratio(x * y, 2 + stiffness * stiffness), x + stiffness * y * y


@kernel(reads={"rows": "value stiffness"}, writes={"rows": "value"})
def squeeze_row(rows):
    return {"rows": {"value": vec(*squeeze(*rows.value, rows.stiffness))}}


def toy_step(state, notes, mode):
    """Three rounds over the awake rows."""
    pool, flat = Pool(mode, 1, *[state["awake"].size] * 2), jax.tree.map(jnp.ravel, state)
    rows = Rows.of(flat["awake"] | mode.derivative, pool.width)
    step = Pass(squeeze_row, lambda rows, k, _: Visit({"rows": rows.chunk(k)}), rows, rows.chunks, rows.limit)
    value = pool.for_each(Rounds(3, (step,)), rows=flat | {"value": flat["value"].reshape(-1, 2)})["rows"]["value"]
    return state | {"value": value.reshape(state["value"].shape)}, notes


def toy_template(state, notes, modes):
    shapes = [("rows", *x.shape[2:]) for x in jax.tree.leaves(state)]
    return Template(Path(__file__).read_text("utf-8"), shapes, WorldGroups(most=2))


def pooled_toy_step(state):
    return pooled(toy_step, toy_template, 0, state, None)[0]


def reference_step(state):
    x, y = state["value"].T
    for _ in range(3):
        x, y = squeeze(x, y, state["stiffness"])
    return state | {"value": jnp.stack([x, y], 1)}


RANDOM = np.random.default_rng(0)
VALUES, STIFFNESS = RANDOM.uniform(-1, 1, (3, 7, 2)).astype("float32"), RANDOM.uniform(0, 0.5, 7).astype("float32")
AWAKE = np.arange(7) % 3 == 0


@pytest.mark.parametrize("step", [pooled_toy_step, lambda state: toy_step(state, None, Mode(native=False))[0]])
def test_plain_run_touches_only_the_awake_rows(step):
    state = {"value": VALUES[0], "stiffness": STIFFNESS, "awake": AWAKE}
    expected = np.where(AWAKE[:, None], reference_step(state)["value"], VALUES[0])
    assert jax.jit(step)(state)["value"] == approx(expected, rel=1e-5)


def sleeping_reference_step(state):
    """Has the values of a run that sleeps, and the derivatives of a dense step."""
    dense = reference_step(state)["value"]
    return state | {"value": dense + lax.stop_gradient(jnp.where(AWAKE[:, None], 0, state["value"] - dense))}


def batched(loss):
    return lambda value, stiffness: jax.vmap(loss, (0, None))(value, stiffness).sum()


TRANSFORMATIONS = {
    "grad of vmap": lambda loss: jax.grad(batched(loss), (0, 1))(VALUES, STIFFNESS),
    "vmap of grad": lambda loss: jax.vmap(jax.grad(loss, (0, 1)), (0, None))(VALUES, STIFFNESS),
    "jacfwd": lambda loss: jax.jacfwd(loss, (0, 1))(VALUES[0], STIFFNESS),
    "hessian of vmap": lambda loss: jax.hessian(batched(loss), 1)(VALUES, STIFFNESS),
    "reverse over reverse": lambda loss: jax.jacrev(jax.grad(loss, 1), 1)(VALUES[0], STIFFNESS),
    "reverse over forward": lambda loss: jax.jacrev(jax.jacfwd(loss, 1), 1)(VALUES[0], STIFFNESS),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_derivatives_of_the_pooled_loop_are_those_of_the_dense_reference(name):
    def differentiate(step):
        def loss(value, stiffness):
            state = {"value": value, "stiffness": stiffness, "awake": AWAKE}
            state = lax.cond(value[0, 0] > 0, step, lambda s: s, state)
            return (lax.scan(lambda s, _: (jax.checkpoint(step)(s), None), state, length=2)[0]["value"] ** 2).sum()

        return jax.tree.leaves(jax.jit(lambda: TRANSFORMATIONS[name](loss))())

    for ours, expected in zip(differentiate(pooled_toy_step), differentiate(sleeping_reference_step), strict=True):
        assert np.asarray(ours) == approx(np.asarray(expected), rel=1e-3, abs=1e-5)


def squeezed(power, point, stiffness, flip):
    x, y = squeeze(*point, stiffness**power)
    return vec(jnp.where(flip, -x, x), y)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev, jax.hessian, lambda f: jax.jacrev(jax.jacrev(f))])
def test_attached_derivative_is_that_of_its_function_in_any_mode_and_order(derivative):
    def arguments(x):
        return vec(x[:3], x[3:6]), x[6], np.array([True, False, True])

    def attached(x):
        values = jax.lax.stop_gradient(squeezed(2, *arguments(x)))
        return jnp.stack(list(with_derivative(squeezed, (2,), values, *arguments(x))))

    points = np.random.default_rng(0).normal(size=(2, 7)).astype("float32")
    found, expected = (
        np.asarray(jax.jit(jax.vmap(derivative(function)))(points))
        for function in (attached, lambda x: jnp.stack(list(squeezed(2, *arguments(x)))))
    )
    assert found == approx(expected, abs=1e-5)
