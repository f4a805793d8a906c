"""What the native back end promises of whole programs: few compilations, safe memory, threads, and its fallback."""

import hashlib
import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from pytest import approx

import jaxsleep as js
from jaxsleep._runtime.codegen import programs, toolchain
from jaxsleep._runtime.primitives import make
from support.full_scenes import CUBE, everything, warehouse
from support.programs import ROOT, WITH_XLA, python
from support.worlds import G, World, one_cube, same_bits, towers, world_at

pytestmark = pytest.mark.xdist_group("native programs")


def compilations(work):
    """How many programs it takes that this process has not loaded yet."""
    before = len(programs._loaded)
    jax.block_until_ready(work())
    return len(programs._loaded) - before


def test_sizes_names_and_the_number_of_steps_need_no_other_program():
    def fall(bodies, worlds, steps, contacts=None):
        world = World(slots=bodies + 1, contacts=contacts)
        world.cube([(k, 0, 5) for k in range(bodies - 1)] or np.zeros((0, 3)))
        world.cube((0, 3, 5), name=f"cube {bodies}")
        end = js.advance(js.replicate(world.build(), worlds), steps)
        assert np.asarray(end.bodies.velocity)[:, 1:, 2] == approx(-G * steps / 240, rel=1e-4)

    js.step(one_cube())
    assert compilations(lambda: [fall(2, 1, 3), fall(300, 5, 7, contacts=11), fall(17, 70, 1)]) == 0


@pytest.mark.slow
def test_other_hulls_and_meshes_need_no_other_program():
    def height(level, corners, cells):
        scene = js.Scene()
        scene.add_body(js.HeightField(np.full((cells, cells), level), (2, 2)), kind="static")
        angles = 2 * np.pi * np.arange(corners) / corners
        prism = [(0.1 * np.cos(a), 0.1 * np.sin(a), z) for a in angles for z in (0, 0.05)]
        scene.add_body(js.ConvexHull(prism), (0, 0, level + 0.05))
        assert js.advance(scene.build(), 120).bodies.position[1, 2] == approx(level, abs=1e-3)

    height(0.0, 3, 2)
    assert compilations(lambda: height(0.4, 7, 30)) == 0


@pytest.mark.slow
def test_hooks_are_known_by_what_they_compute():
    def slide(friction):
        hooks = js.Hooks(modify_contact=lambda contact, _: contact.replace(friction=jnp.asarray(table)[1]))
        world, table = World(shapes=(), hooks=hooks), np.float32([0, friction])
        world.cube(velocity=(1, 0, 0))
        assert js.advance(world.build(), 240).bodies.position[1, 0] == approx(1 / (2 * friction * G), rel=0.02)

    assert [compilations(lambda: slide(friction)) for friction in (0.25, 0.25, 0.5)] == [1, 0, 1]  # noqa: B023


@pytest.mark.slow
def test_hook_with_an_unknown_primitive_gets_xla_and_one_warning():
    def filter_pair(pair, _):
        return jax.lax.top_k(pair.position_b, 1)[0][0] > 100

    make._warn_once.cache_clear()
    world = World(slots=2, shapes=(), hooks=js.Hooks(filter_pair=filter_pair))
    world.add(js.Sphere(0.1), (0, 0, 0.1))
    with pytest.warns(UserWarning, match="no native code for the primitive top_k") as caught:
        end = js.advance(world.build(), 48)
        jax.jit(js.step).lower(js.replicate(end, 2))
    assert len(caught) == 1 and end.bodies.position[1, 2] == approx(0.1 - G * 0.2**2 / 2, abs=2e-3)


def test_unsupported_platform_gets_xla_and_a_warning(monkeypatch):
    def copy():
        return jax.jit(lambda a, b: js.where(np.array([True, False]), a, b))

    a, b = one_cube(position=(0, 0, 7)), js.replicate(one_cube(), 2)
    monkeypatch.setattr(toolchain.platform, "machine", lambda: "s390x")
    monkeypatch.setattr(toolchain, "_llvm", toolchain._llvm.__wrapped__)
    with pytest.warns(UserWarning, match="no native code for .* on s390x"):
        compiled = copy().lower(a, b).compile()
    assert "jaxsleep_" not in compiled.as_text() and compiled(a, b).bodies.position[:, 1, 2] == approx([7, 0.1])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [("JAXSLEEP_BACKEND", "cuda", "native or xla, got 'cuda'"), ("JAXSLEEP_THREADS", "0", "1 or more, got '0'")],
)
def test_bad_setting_is_named(name, value, message, monkeypatch):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} must be .*{message}"):
        js.step(js.replicate(one_cube(), 13))


def test_tables_that_do_not_fit_together_are_refused():
    state = one_cube()
    short = jax.tree.map(lambda x: x[:-1] if x is state.pairs.manifold else x, state)
    with pytest.raises(ValueError, match="do not fit together.*resize"):
        js.step(short)


def kicked_towers(worlds):
    kicks = (
        np.random.default_rng(0).uniform((-1, 10, 0), (1, 30, 3), (worlds, 3)) * (np.arange(worlds) % 3 > 0)[:, None]
    )
    return jax.vmap(lambda kick: js.set_body(towers(), 21, velocity=kick))(kicks)


@pytest.mark.parametrize("scene", [lambda: kicked_towers(150), warehouse])
def test_results_do_not_depend_on_the_number_of_threads(scene, monkeypatch):
    start, ends, texts = scene(), [], set()
    for threads in (1, 2, 5):
        monkeypatch.setenv("JAXSLEEP_THREADS", str(threads))
        compiled = jax.jit(lambda state: js.advance(js.step(state), 150)).lower(start)
        texts.add(compiled.as_text())
        ends.append(compiled.compile()(start))
    assert len(texts) == 3 and ends[0].bodies.awake.any()
    assert same_bits(ends[0], ends[1]) and same_bits(ends[0], ends[2])


def test_world_has_the_same_bits_alone_in_a_batch_and_step_by_step():
    batch = kicked_towers(150)
    alone = one_by_one = world_at(batch, 100)
    for _ in range(200):
        one_by_one = js.step(one_by_one)
    assert same_bits(js.advance(alone, 200), one_by_one)
    assert same_bits(world_at(js.advance(batch, 200), 100), one_by_one)


@pytest.mark.slow
def test_islands_that_threads_share_move_as_in_a_run_that_shares_nothing():
    """A differentiated run solves all bodies together."""
    start = warehouse().replace(sleep=js.Sleep(enabled=False))
    together = jax.jit(lambda dt: jax.jvp(lambda dt: js.advance(start.replace(dt=dt), 40), (dt,), (dt,))[0])(start.dt)
    assert np.asarray(js.advance(start, 40).bodies.position) == approx(np.asarray(together.bodies.position), abs=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
@pytest.mark.parametrize(
    "call",
    [
        lambda batch: js.advance(batch, 2, before_step=lambda state, _: state.replace(gravity=-state.gravity)),
        lambda batch: js.distribute(lambda state: 2 * state.gravity)(batch),
    ],
)
@pytest.mark.slow
def test_new_lambda_in_every_call_leaks_no_mappings(call):
    def mappings_after(calls):
        for _ in range(calls):
            call(batch)
        return len(Path("/proc/self/maps").read_text().splitlines())

    batch = js.replicate(one_cube(), 1)
    assert -mappings_after(20) + mappings_after(16) < 16


@pytest.mark.slow
def test_compiling_is_announced_once_on_a_terminal_and_a_later_process_traces_nothing(tmp_path):
    def announcements(bodies, forbidden):
        program = f"""import jaxsleep as js
from jaxsleep._runtime.codegen import programs
{"programs._trace = None" * forbidden}
scene = js.Scene()
scene.add_body(js.Sphere(1), [(3 * k, 0, 0) for k in range({bodies})])
assert js.advance(scene.build(), {bodies}).bodies.velocity[0, 2] < 0"""
        environment = os.environ | {"PYTHONPATH": str(ROOT), "JAXSLEEP_CACHE_DIR": str(tmp_path)}
        ours, theirs = pty.openpty()
        with open(ours, "rb", 0) as reader, open(theirs, "wb", 0) as terminal:
            status = subprocess.run([sys.executable, "-c", program], env=environment, stderr=terminal).returncode
            terminal.write(b"end\n")
            lines = list(iter(lambda: reader.readline().decode().strip(), "end"))
        assert status == 0, lines
        return [line for line in lines if "jaxsleep" in line]

    assert announcements(2, False) == ["jaxsleep: compiling the step, once for this set of features ..."]
    assert announcements(5, True) == []


@pytest.mark.slow
@pytest.mark.parametrize("scenes", [("everything", "everything gradient"), ("warehouse", "robots")])
def test_wild_states_make_no_code_touch_memory_outside_its_buffers(scenes):
    assert python("-m", "support.guarded", "24", *scenes, JAXSLEEP_THREADS="1") == "nothing was touched\n"


def random_scenes():
    """Where bodies of three shapes are, some time after they were thrown at each other."""
    random, worlds = np.random.default_rng(0), []
    for _ in range(12):
        scene = js.Scene()
        scene.add_ground(friction=random.uniform(0, 1))
        for k, shape in enumerate([CUBE, js.Sphere(0.05)] * 3):
            place = random.uniform(-0.02, 0.02, 3) + (0.16 * (k % 2), 0, 0.11 + 0.2 * (k // 2))
            motion = {"velocity": random.normal(size=3) - 6 * place, "angular_velocity": 3 * random.normal(size=3)}
            scene.add_body(
                shape, place, orientation=random.normal(size=4), restitution=random.uniform(0, 0.5), **motion
            )
        worlds.append(scene.build())
    end = js.advance(jax.tree.map(lambda *x: jnp.stack(x), *worlds), 30)
    assert (end.counters.contacts > 0).any()
    return np.asarray(end.bodies.position, float).tolist()


@pytest.mark.slow
def test_random_scenes_agree_between_the_back_ends():
    theirs = json.loads(python(__file__, "random_scenes", **WITH_XLA))
    errors = abs(np.array(random_scenes()) - theirs).max((1, 2))
    # Where rounding decides between two faces or two steps, an outcome jumps by a few millimetres.
    assert np.sort(errors)[-3] < 1e-5 and errors.max() < 5e-3


def bits_of_everything():
    return hashlib.sha256(np.asarray(js.advance(everything(), 60).bodies.position).tobytes()).hexdigest()


@pytest.mark.slow
@pytest.mark.skipif("+avx2" not in toolchain.processor().features, reason="this processor has no AVX2")
def test_code_for_avx2_alone_gives_the_same_bits():
    assert json.loads(python(__file__, "bits_of_everything", "avx2")) == bits_of_everything()


if __name__ == "__main__":
    if "avx2" in sys.argv:
        toolchain.processor = lambda own=toolchain.processor(): own._replace(name="haswell", features="+avx2")  # noqa: B008
    print(json.dumps(globals()[sys.argv[1]]()))
