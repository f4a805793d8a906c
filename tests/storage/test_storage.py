"""A saved state opens whole, and a bad file says why it does not."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import jaxsleep as js
from jaxsleep._storage import files
from support.worlds import BALL, G, awake, one_cube, position, run, same_bits, towers

# Written by the release of each format version, and never again.
VERSIONS = Path(__file__).parents[1] / "formats"


@pytest.mark.slow
def test_run_continues_in_a_new_process_with_the_same_bits(tmp_path):
    middle = js.advance(js.set_body(js.advance(towers(), 20), BALL, velocity=(0, 4, 0)), 70)
    js.save(middle, tmp_path / "state")
    program = "import sys, jaxsleep as js; js.save(js.advance(js.load(sys.argv[1]), 100), sys.argv[1])"
    flags = {"JAX_NUMPY_RANK_PROMOTION": "raise", "JAX_NUMPY_DTYPE_PROMOTION": "strict"}
    subprocess.run(
        [sys.executable, "-c", program, tmp_path / "state"], check=True, env=os.environ | flags, cwd=VERSIONS.parents[1]
    )
    end = js.advance(middle, 100)
    assert len(awake(end)) == 6
    assert same_bits(js.load(tmp_path / "state"), end)


def test_batch_and_user_data_come_back(tmp_path):
    user = {"key": jax.random.key(3), "memory": (jnp.ones(2, "bfloat16"), [None, 1.5]), "näme": jnp.arange(3)}
    batch = js.replicate(one_cube().replace(user=user), 2)
    js.save(batch, tmp_path / "a batch.js")
    loaded = js.load(tmp_path / "a batch.js")
    assert (loaded.user["key"] == batch.user["key"]).all()
    assert same_bits(*(state.replace(user=(state.user["memory"], state.user["näme"])) for state in (loaded, batch)))


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2", ">u8", ">c8", ">c16", "c8", "c16", "longdouble", "clongdouble"])
def test_user_arrays_of_any_byte_order_and_width_keep_their_values(dtype, tmp_path):
    values = (np.array([1, 2, 300]) + (0.5j if np.dtype(dtype).kind == "c" else 0)).astype(dtype)
    js.save(one_cube().replace(user=(values, 1 + 2j)), tmp_path / "state")
    loaded, number = js.load(tmp_path / "state").user
    assert loaded.tolist() == values.tolist() and loaded.dtype.name == values.dtype.name and number == 1 + 2j


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda state: state.replace(user=np.ones(2, "timedelta64[s]")), "only arrays of numbers"),
        (lambda state: state.replace(user=np.ma.masked_equal([1, 2], 2)), "lose its mask"),
        (lambda state: jax.tree.map(lambda x: x.astype("int16") if x.dtype == "int32" else x, state), "not load again"),
    ],
)
def test_save_refuses_what_would_not_load_and_keeps_the_old_file(change, cause, tmp_path):
    js.save(one_cube(), tmp_path / "state")
    with pytest.raises((TypeError, ValueError), match=cause):
        js.save(change(one_cube()), tmp_path / "state")
    assert os.listdir(tmp_path) == ["state"] and same_bits(js.load(tmp_path / "state"), one_cube())


def test_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    js.save(one_cube(), "~/state")
    assert os.listdir(tmp_path) == ["state"] and same_bits(js.load("~/state"), one_cube())


class Memory(NamedTuple):
    reward: float


def test_own_pytree_class_needs_an_example(tmp_path):
    js.save(one_cube().replace(user={"memory": Memory(jnp.float32(2))}), tmp_path / "state")
    with pytest.raises(TypeError, match="Memory.*user_like"):
        js.load(tmp_path / "state")
    assert js.load(tmp_path / "state", user_like={"memory": Memory(0)}).user["memory"].reward == 2
    with pytest.raises(TypeError, match=r"state.user\['note'\] is a str"):
        js.save(one_cube().replace(user={"note": "text"}), tmp_path / "state")


def test_file_of_version_1_opens_and_goes_on():
    state = js.load(VERSIONS / "version_1.jaxsleep")
    assert (state.steps, state.user["score"], awake(state)) == (240, 7, {3})
    assert js.get_body(state, "top").user_data.tolist() == [5, 0, 0, 1]
    assert js.contact_force(state, "top")[2] == approx(2 * G, rel=0.02)
    assert js.get_body(state, 3).velocity[2] == approx(-G, rel=1e-3)
    assert not js.is_valid(state, js.Body(4, 0))
    unnamed = state.replace(static=one_cube().static, user=None)  # shares the compilation of the other tests
    assert position(run(js.remove(unnamed, 1), 1), 2)[2] == approx(0.1, abs=1e-3)


@pytest.mark.xdist_group("yard")
def test_file_of_version_2_opens_and_goes_on():
    """On a mesh, a table of 3 kg holds a prism of 1 kg inside a sensor. A cone falls, and a character stands by."""
    state, (table, prism, sensor, cone, character) = js.load(VERSIONS / "version_2.jaxsleep"), range(1, 6)
    assert (state.steps, awake(state)) == (240, {cone})
    assert js.contact_force(state, table)[2] == approx(3 * G, rel=0.02)
    assert js.get_body(state, cone).velocity[2] == approx(-G, rel=1e-3)
    assert js.get_body(state, cone).ccd and js.get_body(state, sensor).sensor
    assert js.get_body(state, prism).collision_layer == 4
    assert js.get_body(state, character).position[2] == approx(0.51)
    cleared = js.step(js.remove(state, table))
    ended = js.events(cleared).ended
    assert set(ended.body_b[ended.valid].tolist()) == {table, prism, sensor}
    assert position(run(cleared, 0.6), prism)[2] == approx(0.06, abs=1e-3)


def test_file_of_version_5_opens_and_goes_on():
    """A ball rolls from 1 m/s against a rolling friction of 5 mm. Beside it, sticks lie in a crowded heap."""
    state = js.load(VERSIONS / "version_5.jaxsleep")
    assert state.steps == 120 and state.ledger.backlog > 0 and state.ledger.chosen
    end = run(state, 4)
    assert js.get_body(end, "ball").position[0] == approx(0.7 * 0.1 / (0.005 * G), rel=0.02)
    assert not end.status and position(end, slice(2, 22))[:, 2].min() > 0.009


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "state"
    js.save(one_cube(), path)
    return path


def rewritten(path, header=None, members=None):
    result = io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(result, "w") as new:
        changes = {"header.json": json.dumps(json.loads(old.read("header.json")) | (header or {}))} | (members or {})
        for name in old.namelist():
            new.writestr(name, changes.get(name, old.read(name)))
    return result.getvalue()


def written_by(write):
    result = io.BytesIO()
    write(result)
    return result.getvalue()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: b"", "empty"),
        (lambda path: path.read_bytes()[:-200], "truncated"),
        (lambda path: b"<mujoco/>", "not a jaxsleep state"),
        (lambda path: written_by(lambda file: np.savez(file, a=1)), "not a jaxsleep state"),
        (lambda path: rewritten(path, {"version": 99}), "newer format version 99"),
        (lambda path: rewritten(path, {"slots": 10**12}), "damaged"),
        (lambda path: rewritten(path, {"dtype": "float64"}), "jax_enable_x64"),
        (
            lambda path: rewritten(path, members={"data/dt.npy": written_by(lambda file: np.save(file, [{}]))}),
            "damaged",
        ),
    ],
)
def test_bad_file_raises_with_its_cause(saved, tmp_path, damage, cause):
    (tmp_path / "bad").write_bytes(damage(saved))
    with pytest.raises(js.FormatError, match=cause):
        js.load(tmp_path / "bad")


@given(where=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_flipped_bit_is_refused_or_harmless(saved, where, bit):
    data = bytearray(saved.read_bytes())
    data[int(where * len(data))] ^= 1 << bit
    saved.with_name("flipped").write_bytes(data)
    try:
        assert same_bits(js.load(saved.with_name("flipped")), one_cube())
    except js.FormatError as error:
        assert "flipped" in str(error)


def test_size_limit_holds_for_both_directions(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_BYTES", 2 * saved.stat().st_size)
    with pytest.raises(js.FormatError, match="unpacks to .* beyond the limit"):
        js.load(saved)
    with pytest.raises(ValueError, match="in slices"):
        js.save(one_cube(), tmp_path / "state")


def test_crash_during_save_leaves_the_old_file(tmp_path, monkeypatch):
    js.save(one_cube(), tmp_path / "state")

    def crash(_):
        raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", crash)
    with pytest.raises(OSError, match="disk full"):
        js.save(towers(), tmp_path / "state")
    assert os.listdir(tmp_path) == ["state"]
    assert same_bits(js.load(tmp_path / "state"), one_cube())
