"""Replays and figures. A replay is judged by the file that it saves: unpacked here, and played in Chromium."""

import dataclasses
import html.parser
import io
import shutil
import socket
import sys
import threading

import jax
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import viser
from pytest import approx
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import jaxsleep as js
from jaxsleep._pipeline.frames import default_frame
from jaxsleep._viewer.keyframes import rewrites
from jaxsleep._viewer.meshes import MESHES
from support.replays import Player, frames_of, stacked
from support.worlds import BALL, CRATE, PILLAR, STRUCK, World, crates, one_cube, slope, towers, turn

matplotlib.use("agg")

MARKUP = "</script><img src=x onerror=\"window.ran=1\"> **bold** 'a' &amp; $\\no$ a/b"


def record(state, count, every):
    return [state := js.advance(state, every) for _ in range(count)]


def named(state, *names):
    """Names are static, so a state that was built with them would need its own compilation."""
    return dataclasses.replace(state, static=dataclasses.replace(state.static, names=names))


@pytest.fixture(scope="module")
def crash():
    """The towers, 30 times a second for 2 s. They sleep by 0.7 s; the ball is kicked at 1 s, and hits by 1.5 s."""
    states = [towers(), *record(towers(), 30, 8)]
    states += record(js.set_body(states[-1], BALL, velocity=(0, 4, 0)), 30, 8)
    return [named(state, (MARKUP, BALL)) for state in states]


@pytest.fixture
def saved(tmp_path):
    def page(*arguments, **keywords):
        js.show(*arguments, **keywords).save(tmp_path / "replay.html")
        return (tmp_path / "replay.html").read_bytes().decode()

    return page


def assert_draws_boxes(player, time, state, slots):
    """A replay moves and scales the whole scene, which the largest box and the mean position give away."""
    drawn = player.instances(time, "box")
    position, size = np.asarray(state.bodies.position)[slots], np.asarray(state.colliders.size)[slots]
    assert len(drawn) == len(position)
    scale = drawn[:, 3:6].max() / size.max()
    expected = np.c_[position - position.mean(0), size, np.asarray(state.bodies.orientation)[slots]]
    found = np.c_[(drawn[:, :3] - drawn[:, :3].mean(0)) / scale, drawn[:, 3:6] / scale, drawn[:, 6:10]]
    assert np.abs(found[:, None] - expected).max(-1).min(0).max() < 1e-4


@pytest.mark.slow
def test_replay_draws_moves_and_changes_tint_in_chromium_with_no_network(crash, tmp_path):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None:
        pytest.skip("no chromium on PATH, so no replay was opened in a browser")
    playwright = pytest.importorskip("playwright.sync_api")
    js.show(crash[0], frames_of(crash[1:])).save(tmp_path / "replay.html")
    errors, requests = [], []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=["--enable-unsafe-swiftshader"])
        page = browser.new_page(offline=True, viewport={"width": 560, "height": 360})
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "replay.html").as_uri())
        page.add_style_tag(content="[role=alert] { display: none }")  # the notice that there is no GPU
        page.wait_for_function("document.querySelector('[role=slider]')?.ariaValueNow > 0")  # it plays by itself
        page.keyboard.press("Space")

        def scrub(time, awake, looks_right):
            page.locator("input[inputmode=decimal]").fill(str(time))
            page.get_by_text(f"{awake} of 21 awake", exact=True).wait_for()
            for _ in range(60):  # the picture follows the slider some frames later
                picture = page.screenshot(clip={"x": 0, "y": 55, "width": 560, "height": 255})
                red, _, blue = np.moveaxis(plt.imread(io.BytesIO(picture))[..., :3], -1, 0)
                orange, blue = red > blue + 0.2, blue > red + 0.2
                if looks_right(orange, blue):
                    return orange
                page.wait_for_timeout(250)
            pytest.fail(f"at {time} s the replay has {orange.sum()} orange and {blue.sum()} blue pixels")

        scrub(0.9, 0, lambda orange, blue: not orange.any() and blue.sum() > 1000)
        ball = scrub(1.1, 1, lambda orange, blue: orange.sum() > 100 and blue.sum() > 1000)
        scrub(1.3, 1, lambda orange, _: orange.sum() > 100 and not (orange & ball).any())
        scrub(0.1, 21, lambda orange, blue: orange.sum() > 1000 and not blue.any())
        assert page.evaluate("[window.ran, document.querySelector('img[src=x]')]") == [None, None]
    assert errors == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [(tmp_path / "replay.html").as_uri()]


def test_every_frame_is_drawn_as_it_was_simulated(crash, saved):
    player = Player(saved(crash[0], frames_of(crash[1:])))
    for state in crash:
        assert_draws_boxes(player, float(state.time), state, slice(1, 21))
    assert player.duration == approx(61 / 30)
    assert [text for _, text in player.captions[-3:]] == ["0 of 21 awake", "1 of 21 awake", "6 of 21 awake"]


def test_state_after_the_rollout_serves_too_but_adds_no_frame(crash, saved):
    player = Player(saved(crash[-1], frames_of(crash[1:])))
    assert_draws_boxes(player, 0, crash[1], slice(1, 21))
    assert player.duration == approx(2)


def test_replay_follows_spawning_removing_and_resizing(saved):
    states = [js.advance(crates(), 1)]
    for edit in (
        lambda state: js.spawn(state, CRATE, (3, 7, 0), mass=1)[0],
        lambda state: js.set_body(state, PILLAR, shape=js.Box((1, 0.5, 1))),
        lambda state: js.remove(state, PILLAR),
        lambda state: js.spawn(state, CRATE, (-3, 7, 0), mass=1)[0],  # in the pillar's slot
    ):
        states.append(js.advance(edit(states[-1]), 1))
    states = [named(state, ("pillar", PILLAR)) for state in states]
    player = Player(saved(states[-1], frames_of(states)))
    for frame, state in enumerate(states):
        assert_draws_boxes(player, frame / 60, state, np.asarray(state.bodies.alive))
    assert [len(player.nodes("LabelMessage", frame / 60)) for frame in range(5)] == [1, 1, 1, 0, 0]


def test_frames_in_which_nothing_moves_take_no_room(crash, saved):
    settling = crash[1:31]
    rest = [named(state, (MARKUP, BALL)) for state in record(named(settling[-1]), 300, 8)]
    short, long = (saved(crash[0], frames_of(states)) for states in (settling, settling + rest))
    assert Player(long).duration == approx(Player(short).duration + 10)
    assert (Player(long).messages, Player(long).buffers) == (Player(short).messages, Player(short).buffers)
    assert abs(len(long) - len(short)) < 100


def test_a_body_at_rest_is_not_stored_again_because_another_moves():
    changed = np.zeros((1000, 3), bool)
    changed[0] = changed[:, 0] = changed[337, 1] = True  # always, once and never
    rows = sum(bodies.astype(int) for _, layers in rewrites(changed) for bodies in layers.values())
    assert rows[0] == 1000 and rows[1] <= 2 * np.log2(1000) and rows[2] == 1


def test_tints_tell_sleep_islands_or_the_bodies_own_colours(crash, saved):
    assert Player(saved(crash[47])).colors(mesh="box") == [5, 15]
    assert Player(saved(crash[30], tint="island")).colors(mesh="box") == [5, 5, 5, 5]
    world = World()
    world.cube([(0, 0, 1), (1, 0, 1)], color="#ff0000", can_sleep=[True, False])
    world.cube((2, 0, 1), awake=False)
    world.cube((3, 0, 1), kind="static")
    assert Player(saved(world.build())).colors() == [1, 1, 1, 1]
    assert Player(saved(world.build(), tint="color")).instances()[:2, 10:].tolist() == [[255, 0, 0]] * 2
    assert "never sleeps" in saved(towers(sleep=js.Sleep(enabled=False))) and "never sleeps" not in saved(towers())


@pytest.mark.parametrize("name", MESHES)
def test_meshes_are_wound_outwards_and_fill_their_hulls(name):
    vertices, faces, _ = MESHES[name]
    volumes = np.linalg.det(vertices[faces]) / 6
    ends = 1 / 3 if name == "tube" else 0  # a tube is open, and the cones to its ends are a third of a cylinder
    assert (volumes > 0).all() and volumes.sum() == approx((1 - ends) * ConvexHull(vertices).volume, rel=1e-3)


def test_capsule_has_a_ball_at_each_end_of_its_axis(saved):
    world = World()
    world.add(js.Capsule(0.1, 0.3), (0, 0, 1), orientation=turn("y", 90))
    player = Player(saved(world.build()))
    (tube,), balls = player.instances(mesh="tube"), player.instances(mesh="ball")
    assert tube[3:6] / balls[0, 3] == approx([1, 1, 3])
    assert (balls[:, :3] - tube[:3]) / balls[0, 3] == approx(np.array([(3, 0, 0), (-3, 0, 0)]), abs=1e-5)


@pytest.mark.parametrize("up", [(0, 0, 1), (0, 1, 0), (0, 0, -1), slope(30)[0]])
@pytest.mark.parametrize("width", [1e-3, 1e3])
def test_opening_view_is_upright_and_filled_at_any_scale(up, width, saved):
    world = World(normal=up, gravity=-9.81 * np.array(up))
    world.add(js.Sphere(width), width * np.array(up))
    player = Player(saved(world.build()))
    (grid,), (ball,) = player.nodes("GridMessage").values(), player.instances(mesh="ball")
    upright = Rotation.from_quat(player.nodes("FrameMessage")["/world"]["wxyz"], scalar_first=True)
    assert upright.apply(up) == approx([0, 0, 1], abs=1e-6)
    assert Rotation.from_quat(grid["wxyz"], scalar_first=True).apply((0, 0, 1)) == approx(up, abs=1e-6)
    assert (ball[:3] - grid["position"]) @ up == approx(ball[3], rel=1e-5)
    last = {message["type"]: message for _, message in player.messages}
    distance = np.linalg.norm(last["SetCameraPositionMessage"]["position"])
    half_picture = distance * np.tan(last["SetCameraFovMessage"]["fov"] / 2)
    assert np.linalg.norm(ball[:3]) + ball[3] < half_picture < 4 * ball[3]


def test_only_the_walls_that_hide_the_bodies_are_glass(saved):
    world = World()
    world.cube()
    world.add(js.Box((2, 0.05, 1)), [(0, -0.5, 1), (0, 0.5, 1)], kind="static")
    player = Player(saved(world.build()))
    (glass,), (cube,) = player.instances(mesh="glass"), player.instances(mesh="bevelled")
    assert glass[1] < cube[1] and len(player.instances()) == 3


def test_broken_body_is_left_out_and_the_fault_is_named(saved):
    state = towers()
    position = np.array(state.bodies.position)
    position[20, 0] = np.nan
    state = js.advance(state.replace(bodies=state.bodies.replace(position=position)), 1)
    player = Player(saved(state))
    assert_draws_boxes(player, 0, state, slice(1, 20))
    assert "NON_FINITE" in player.captions[0][1] and player.duration == 0


def test_float64_keeps_its_detail_far_from_the_origin(crash, saved):
    frames = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, frames_of(crash[-1:]))
    player = Player(saved(crash[-1], frames.replace(position=frames.position + (1e9, 0, 0))))
    assert_draws_boxes(player, 0, crash[-1], slice(1, 21))


def test_replay_goes_on_where_the_clock_was_reset(crash, saved):
    player = Player(saved(crash[-1], frames_of(crash[50:] + crash[:10])))
    assert player.duration == approx(21 / 30)
    assert_draws_boxes(player, 11 / 30, crash[0], slice(1, 21))


def test_world_picks_one_of_a_batch(crash, saved):
    batch, frames = stacked([crash[9], crash[59]]), stacked([frames_of(crash[:10]), frames_of(crash[50:60])])
    assert_draws_boxes(Player(saved(batch, frames, world=1)), 0, crash[50], slice(1, 21))
    assert_draws_boxes(Player(saved(batch)), 0, crash[9], slice(1, 21))
    assert_draws_boxes(Player(saved(stacked([batch]), world=(0, 1))), 0, crash[59], slice(1, 21))


def test_name_with_markup_stays_text_in_the_file_and_in_a_notebook(crash, tmp_path):
    replay, tags = js.show(crash[0]), []
    replay.save(tmp_path / "replay.html")
    page = (tmp_path / "replay.html").read_bytes().decode()
    assert [label["text"] for label in Player(page).nodes("LabelMessage").values()] == [MARKUP]
    assert "window.ran" not in page
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes).get("srcdoc") == page))
    parser.feed(replay._repr_html_())
    assert tags == [("iframe", True)]


@pytest.mark.parametrize("fails", [False, True])
def test_server_is_on_loopback_says_nothing_and_is_stopped(fails, monkeypatch, capfd):
    addresses = []

    class Watched(viser.ViserServer):
        def get_scene_serializer(self):
            addresses.append((self.get_host(), self.get_port()))
            if fails:
                raise KeyboardInterrupt
            return super().get_scene_serializer()

    monkeypatch.setattr(viser, "ViserServer", Watched)
    threads = set(threading.enumerate())
    if fails:
        pytest.raises(KeyboardInterrupt, js.show, one_cube())
    else:
        js.show(one_cube())
    assert [host for host, _ in addresses] == ["127.0.0.1"]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(addresses[0])
    assert set(threading.enumerate()) <= threads
    assert tuple(capfd.readouterr()) == ("", "")


def test_missing_extra_gives_the_install_command(crash, monkeypatch):
    for package, call in (
        ("viser", lambda: js.show(crash[0])),
        ("matplotlib", lambda: js.plot_sleep(frames_of(crash))),
    ):
        monkeypatch.setitem(sys.modules, package, None)
        with pytest.raises(ImportError, match=f"pip install {package}"):
            call()


def test_wrong_arguments_name_the_cause(crash):
    state, frames = crash[0], frames_of(crash[:3])
    for error, message, call in (
        (TypeError, "without `observe`", lambda: js.show(state, {"position": frames.position})),
        (TypeError, "without `observe`", lambda: js.plot_sleep(frames.awake)),
        (TypeError, "returns a pair", lambda: js.show(state, (state, frames))),
        (TypeError, "a state and then its frames", lambda: js.show(frames)),
        (TypeError, "scene.build", lambda: js.show(js.Scene())),
        (TypeError, "outside jit", lambda: jax.eval_shape(js.show, state)),
        (TypeError, "outside jit", lambda: jax.eval_shape(js.plot_sleep, frames)),
        (TypeError, "world must be an integer", lambda: js.show(state, world=0.5)),
        (ValueError, "not a batch", lambda: js.show(state, world=1)),
        (ValueError, "from 0 to 1", lambda: js.show(stacked(crash[:2]), world=2)),
        (ValueError, "from 0 to 1", lambda: js.plot_sleep(stacked([frames] * 2), world=2)),
        (ValueError, "the frames are of one world", lambda: js.show(stacked(crash[:2]), frames)),
        (ValueError, "24 body slots", lambda: js.show(state, frames.replace(alive=frames.alive[:, :5]))),
        (ValueError, "two scenes", lambda: js.show(towers(), frames)),
        (ValueError, "no frame axis", lambda: js.show(state, default_frame(state))),
        (ValueError, "no frames", lambda: js.plot_sleep(jax.tree.map(lambda x: x[:0], frames))),
        (ValueError, "tint must be", lambda: js.show(state, tint="islands")),
        (TypeError, "labels must be", lambda: js.show(state, labels="all")),
    ):
        with pytest.raises(error, match=message):
            call()


def test_figure_of_one_world_has_the_count_and_a_row_for_each_body(crash):
    frames = frames_of(crash)
    figure = js.plot_sleep(frames)
    figure.savefig(io.BytesIO())  # would raise if the name were read as a formula
    plt.close(figure)
    top, bottom = figure.axes
    assert top.patches[0].get_data().values.tolist() == frames.awake.sum(-1).tolist()
    image = np.asarray(bottom.images[0].get_array())
    assert np.array_equal(image[..., 0] > image[..., 2], frames.awake[:, 1 : BALL + 1].T)
    assert bottom.get_yticklabels()[-1].get_text() == MARKUP
    assert bottom.get_xlim() == approx((-1 / 60, 2 + 1 / 60), abs=1e-5)


def test_figure_of_a_batch_has_a_row_for_each_world(crash):
    frames = stacked([frames_of(crash[25:30]), frames_of(crash[47:52])])
    whole, one = js.plot_sleep(frames), js.plot_sleep(frames, world=1)
    plt.close("all")
    assert np.asarray(whole.axes[1].images[0].get_array())[:, 0] == approx([0, 100 * (len(STRUCK) + 1) / 21])
    assert one.axes[0].patches[0].get_data().values[0] == len(STRUCK) + 1


def test_figure_is_not_left_open_for_a_notebook_to_show_again(crash, monkeypatch):
    monkeypatch.setattr(plt, "get_backend", lambda: "module://matplotlib_inline.backend_inline")
    assert not plt.fignum_exists(js.plot_sleep(frames_of(crash[:1])).number)
