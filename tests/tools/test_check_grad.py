"""`check_grad` passes right gradients, and explains wrong ones."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsleep as js
from support.worlds import one_cube


def scaled_derivative(factor):
    return lambda x: x + (factor - 1) * (x - jax.lax.stop_gradient(x))


@settings(max_examples=12)
@given(st.sampled_from([1e-3, 0.3, 40, 1e4]), st.sampled_from([0, -1, 0.9, 1.1]), st.booleans())
def test_right_gradient_passes_and_a_wrong_one_fails_at_any_scale(scale, factor, wide):
    def wave(x):
        return jnp.sin(x / scale).sum()

    with jax.enable_x64(wide):
        point = np.array([0.5, 1, 2]) * scale
        assert js.check_grad(wave, point).ok
        report = js.check_grad(lambda x: wave(scaled_derivative(factor)(x)), point)
    assert not report.ok and not report and "differs" in str(report)


def test_report_names_the_wrong_entry_among_pytrees_and_static_arguments():
    def loss(surface, power, x):
        return surface["friction"] ** power + jax.lax.stop_gradient(x[1]) * x[0]

    report = js.check_grad(loss, {"friction": 0.5}, 3, np.array([1.0, 2]))
    assert [(entry.name, entry.verdict) for entry in report.entries] == [
        ("args[0]['friction']", "agrees"),
        ("args[2][0]", "agrees"),
        ("args[2][1]", "differs"),
    ]
    assert [entry.difference for entry in report.entries] == pytest.approx([0.75, 2, 1], rel=0.02)
    assert "FAILED: 2 of 3" in repr(report)


@pytest.mark.parametrize(
    ("function", "ok", "words"),
    [
        (lambda x: jnp.floor(x) + x, False, "not smooth"),
        (lambda x: jnp.linalg.norm(jnp.stack([x - 1, x - 1])), False, "not finite"),
        (lambda x: jnp.maximum(x, 2), True, "The gradient is zero"),
        (lambda x: x * x if x > 0 else -x, True, "ok: 1 of 1"),
    ],
)
def test_report_tells_a_jump_a_nan_and_a_zero_apart(function, ok, words):
    report = js.check_grad(function, 1.0)
    assert report.ok == ok and words in str(report)


def test_large_argument_is_sampled_and_the_report_says_so():
    assert "12 of 12 checked entries agree, of 1000" in str(
        js.check_grad(lambda x: (x**3).mean(), np.linspace(1, 2, 1000))
    )


def test_state_is_checked_in_its_writable_fields():
    report = js.check_grad(lambda s: s.bodies.position[1, 2] * s.gravity[2], one_cube(), entries=2)
    fields = {entry.name.removeprefix("args[0].").partition("[")[0].removeprefix("bodies.") for entry in report.entries}
    assert report.ok
    assert fields == {"position", "orientation", "velocity", "angular_velocity", "mass", "gravity", "dt"}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: js.check_grad(jnp.sin, np.ones(2)), "one number"),
        (lambda: js.check_grad(jnp.sin, 1), "1.0 instead of 1"),
        (lambda: js.check_grad(1.0, jnp.sin), "callable"),
        (lambda: jax.jit(lambda x: js.check_grad(jnp.sin, x))(1.0), "outside jit"),
    ],
)
def test_wrong_call_says_what_to_do(call, message):
    with pytest.raises(TypeError, match=message):
        call()


@pytest.mark.parametrize("x", [2.02, 3.05, -3.97])
def test_sawtooth_whose_teeth_hide_its_trend_is_found(x):
    report = js.check_grad(lambda x: x * x + 0.3 * x * (x % 0.19 - 0.095), x)
    assert [entry.verdict for entry in report.entries] == ["jumps"] and "trend" in str(report)
    assert report.entries[0].difference == pytest.approx(2 * x, rel=0.03)
    assert js.check_grad(lambda x: 1 / x + x**5, x).ok
