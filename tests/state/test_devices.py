"""`distribute` against `vmap`. The number of devices is fixed at start-up, so this file also runs as a program."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from support.programs import IMPORT_PATH

pytestmark = pytest.mark.xdist_group("devices")

HEIGHTS = np.float32([0.1, 0.5, 2, 6, 20])  # two devices do not divide five worlds


def drop(state, height):
    """After a second the lowest ball sleeps, the next two have landed, and the others still fall."""
    lifted = state.bodies.replace(position=state.bodies.position.at[1, 2].set(height))
    return js.advance(state.replace(bodies=lifted), 240, progress=True)


def batch_of(worlds):
    scene = js.Scene()
    scene.add_ground()
    scene.add_body(js.Sphere(0.1), name="ball")
    return js.replicate(scene.build().replace(user=jax.random.key(0)), worlds)


def outcome(batch):
    return np.c_[batch.bodies.position[:, 1, 2], batch.bodies.awake[:, 1], batch.steps].tolist()


def main(folder, address=None, process=0):
    if address:
        jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
    assert jax.device_count() == 2
    odd = js.distribute(drop)(batch_of(5), height=HEIGHTS)
    even = js.distribute(drop)(batch_of(6), height=np.r_[HEIGHTS, np.float32("nan")])
    assert [shard.data.shape for shard in even.steps.addressable_shards] == [(3,)] * jax.local_device_count()
    assert js.get_body(even, "ball").mass.shape == (6,) and "6 worlds" in repr(even)
    with pytest.raises(js.SimulationError, match="world 5 met NaN"):
        js.check(even)
    js.save(even, path := Path(folder) / f"{process}.jaxsleep")
    assert js.load(path).user.shape == (6,)
    js.save(odd, path)
    print(json.dumps(outcome(js.load(path))))


@pytest.fixture(scope="module")
def expected():
    result = outcome(jax.vmap(drop)(batch_of(5), HEIGHTS))
    assert np.array(result)[:, 0] == approx(np.maximum(HEIGHTS - 9.81 / 2, 0.1), abs=0.01)
    return approx(np.array(result), abs=1e-6)


def results(devices, *commands):
    environment = os.environ | {"PYTHONPATH": IMPORT_PATH, "JAX_PLATFORMS": "cpu"}
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.PIPE,
        "env": environment | {"JAX_NUM_CPU_DEVICES": devices},
    }
    processes = [subprocess.Popen([sys.executable, __file__, *map(str, c)], **options) for c in commands]
    try:
        outputs = [[text.decode() for text in process.communicate(timeout=400)] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(errors[-1500:] for _, errors in outputs)
    bars = sum("240/240" in line for _, errors in outputs for line in errors.split("\n"))
    assert bars == 2  # one for each call, not for each device
    return [
        np.array(json.loads(next(line for line in out.splitlines() if line.startswith("[[")))) for out, _ in outputs
    ]


@pytest.mark.slow
def test_two_devices_agree_with_vmap(expected, tmp_path):
    assert results("2", [tmp_path]) == [expected]


@pytest.mark.slow
def test_two_processes_on_loopback_agree_with_vmap(expected, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    assert results("1", [tmp_path, address, 0], [tmp_path, address, 1]) == [expected] * 2


@pytest.mark.slow
def test_gradient_passes_through_a_given_mesh():
    def gap(state, height):
        return js.distance(js.set_body(state, "ball", position=height * np.float32([0, 0, 1])), "ground", "ball")

    distributed = js.distribute(gap, jax.make_mesh((1, 1), ("a", "b")))
    assert np.asarray(jax.grad(lambda h: distributed(batch_of(5), h).sum())(HEIGHTS)) == approx(np.ones(5))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: (jax.tree.map(lambda x: x[0], batch_of(2)), HEIGHTS), r"args\[0\] is a single world"),
        (lambda: (batch_of(2), 1.0), r"args\[1\] is a single value"),
        (lambda: (batch_of(2), HEIGHTS), r"args\[0\] has 2 and args\[1\] has 5"),
    ],
)
def test_arguments_without_the_same_worlds_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        js.distribute(drop)(*arguments())


if __name__ == "__main__":
    main(*sys.argv[1:])
