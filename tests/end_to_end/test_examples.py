"""Runs the manual's code, the examples, the notebooks and the installed command, each from start to end.

Run them with `pytest -m slow`.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from pytest import approx

from support.programs import ROOT, python

pytestmark = pytest.mark.slow

TOSSES = ROOT.parent / "shared" / "data" / "cube_tosses" / "tosses.npz"
PROGRAMS = sorted([*ROOT.glob("examples/*.py"), *ROOT.glob("notebooks/*.ipynb")])
CHECKS = {}


def checks(name, *arguments, saves_replay=False):
    """Registers a function as the check of what an example or a notebook prints when it is run with these arguments."""

    def register(check):
        assert name not in CHECKS and name in [path.name for path in PROGRAMS], name
        CHECKS[name] = check, arguments, saves_replay
        return check

    return register


def found(pattern, text):
    return np.array(re.findall(pattern, text), float).squeeze().tolist()


def printed_by_notebook(path):
    notebook = nbformat.read(path, 4)
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    NotebookClient(notebook, timeout=900).execute(
        cwd=path.parent, env=os.environ | {"PYTHONPATH": str(ROOT), "PATH": search_path}
    )
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    return "".join(output.get("text", "") for output in outputs)


def test_code_in_the_manual_runs(tmp_path):
    """The pages share one namespace. The README comes first, because the others use its imports and its towers."""
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)]
    assert python("-c", "\n".join([*blocks, "print('done')"]), cwd=tmp_path) == "done\n"


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_program_runs_and_passes_its_check(path, tmp_path):
    assert path.name in CHECKS, f"{path.name} has no check. Write one in this file, with @checks."
    check, arguments, saves_replay = CHECKS[path.name]
    if path.suffix == ".ipynb":
        check(printed_by_notebook(path))
    elif saves_replay:
        check(python(path, *arguments, "--html", replay := tmp_path / "replay.html"))
        assert replay.stat().st_size > 100_000
    else:
        check(python(path, *arguments))


@checks("towers.py")
def towers_sleep_and_six_bodies_wake_in_every_tenth_world(output):
    assert found(r"([\d.]+)% awake", output) == approx([100, 0, 0, 10 / 21, 60 / 21, 0], abs=0.06)


@checks("sleeping_crates.py")
def only_the_crates_that_were_woken_drop(output):
    assert found(r"-> ([\d.]+) m", output) == approx([4.5, 3, 0.5, 4.5, 0.5, 7, 3.5, 1.5], abs=0.02)


@checks("playground.py", "--tour", "--port", "0")
def each_button_wakes_what_it_should(output):
    assert "http://127.0.0.1:" in output and "Move: the pillar is gone" in output
    lines = re.findall(r"wake=(\w+)  (.+): (\d+) awake at once. (\d+) after", output)
    assert [(wake == "True", label, int(at_once), int(later)) for wake, label, at_once, later in lines] == [
        (True, "Resize", 1, 1),
        (True, "Move", 1, 1),
        (True, "Remove", 1, 1),
        (True, "Spawn awake", 1, 1),
        (True, "Spawn parked", 0, 0),
        (True, "Impulse", 3, 3),
        (True, "Force for one step", 3, 3),
        (True, "Wake up all", 10, 10),
        (True, "Put all to sleep", 0, 0),
        (True, "Reverse gravity", 0, 10),  # a write with replace is noticed by the next step
        (True, "Reset", 0, 0),
        (False, "Resize", 0, 0),
        (False, "Move", 0, 0),
        (False, "Remove", 0, 0),
    ]


@checks("character_push.py", saves_replay=True)
def characters_push_with_the_impulse_of_a_plastic_collision(output):
    masses = np.array([5, 70, 1000])
    assert found(r"([\d.]+) N s", output) == approx(3 * 70 * masses / (70 + masses), rel=0.01)
    assert (np.diff(found(r"went ([\d.]+) m", output)) < 0).all() and "3 characters stand" in output


@checks("lidar.py")
def lidar_sees_its_boulders_and_maps_the_hills_as_well_as_their_grid_allows(output):
    assert found(r"sees ([\d.]+) of", output) > 7
    assert found(r"([\d.]+) mm", output) < 1e3 * 0.5 * (0.4 + 0.3) ** 2 * 0.5**2 / 8 + 0.1  # h f'' Δ² / 8


@checks("fill_bins.py", saves_replay=True)
def bins_keep_their_objects_and_each_stops_when_it_sleeps(output):
    first, last = found(r"from ([\d.]+) to ([\d.]+) s", output)
    assert found(r"(\d+) of 32 bins", output) >= 30 and 0.5 < first < last and "hold 100%" in output
    assert len(set(re.findall(r"with (.*)", output))) == 3


@checks("warehouse_robot.py", "--worlds", "16", saves_replay=True)
def robot_places_a_box_in_every_world_and_leaves_the_others_asleep(output):
    assert "16 of 16 boxes" in output and "and 0 bodies still are" in output
    assert found(r"average ([\d.]+)", output) < 7  # two stacks and one box


@checks("cloth.py", saves_replay=True)
def cloth_sleeps_wakes_and_tears_without_losing_mass(output):
    assert found(r"(\d+) of", output)[:2] == [0, 400] and found(r"([\d.]+) kg", output) == [0.5] * 4
    assert found(r"pieces: (\d+)", output)[2] > 1


@checks("trick_shot.py")
def shot_misses_at_first_and_then_bounces_and_puts_the_box_on_its_target(output):
    misses, (bounce, hit) = found(r"([\d.]+) m off target", output), found(r"at ([\d.]+) s", output)
    assert misses[0] == approx(np.hypot(0.5, 0.1), abs=1e-3) and misses[-1] < 0.01
    assert 0 < bounce < hit


@checks("fit_friction.py")
def fit_recovers_the_surface_of_synthetic_tosses_and_says_that_they_are(output):
    assert "synthetic, made with friction 0.200, restitution 0.150" in output
    assert found(r"Fitted: friction ([\d.]+), restitution ([\d.]+)", output) == approx([0.2, 0.15], abs=0.02)


@checks("train_ppo.py", "--samples", "1e5", saves_replay=True)
def hopper_stays_up_longer_after_a_few_updates_of_ppo(output):
    first, last = found(r"from (-?\d+) to (-?\d+)", output)
    assert last > 1.5 * first > 0


@checks("train_shac.py", "HalfCheetah", "--samples", "3e4")
def cheetah_moves_forward_after_a_few_updates_by_gradients(output):
    first, last = found(r"from (-?\d+) to (-?\d+)", output)
    assert abs(first) < 20 and last > 100  # 5 m in 50 s


@checks("1_tour.ipynb")
def tour_weighs_a_tower_and_hangs_one_in_the_air(output):
    assert found(r"([\d.]+) N", output) == approx(9.81 * np.arange(5, 0, -1), rel=0.02)
    assert found(r"lowest box is at ([\d.]+)", output) == approx([0.15, 0.05], abs=0.002)


@checks("2_batches.ipynb")
def batch_resets_its_worlds(output):
    assert int(re.search(r"([\d,]+) episodes", output)[1].replace(",", "")) > 2 * 1024


@checks("3_gradients.ipynb")
def descent_hits_its_target_and_recovers_the_friction(output):
    assert found(r"([\d.]+) mm from", output) < 10 and found(r"friction: ([\d.]+)", output) == approx(0.18, rel=0.05)
    assert found(r"slope ([\d.]+)", output) == approx([3 / (4 * 0.5 * 9.81)] * 2, rel=0.02)


@checks("4_learning.ipynb")
def policy_learns_to_push_the_box_to_its_goal(output):
    first, last = found(r"([\d.]+) cm", output)
    assert first > 50 and last < first / 4


@checks("5_robots.ipynb")
def robot_places_its_boxes(output):
    assert "16 of 16 boxes" in output


@checks("6_tasks.ipynb")
def tray_learns_to_roll_its_ball_to_the_goal(output):
    first, last = found(r"([\d.]+) cm", output)
    assert first > 10 and last < 3


@pytest.mark.skipif(not TOSSES.exists(), reason="the recorded tosses are not in ../shared/data")
def test_fit_to_real_tosses_ends_near_the_friction_that_their_authors_found():
    output = python("examples/fit_friction.py", TOSSES)
    assert "iteration  0: friction 0.500" in output and 0.14 < found(r"Fitted: friction ([\d.]+)", output) < 0.26


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_demo_runs_outside_the_checkout_from_a_wheel_and_from_a_git_url(tmp_path):
    run(sys.executable, "-m", "venv", "bare", cwd=tmp_path)
    pip, command = (tmp_path / "bare" / "bin" / name for name in ("pip", "jaxsleep"))
    run(pip, "wheel", "--no-deps", ROOT, cwd=tmp_path)
    for source in [*tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"]:
        run(pip, "install", "--no-compile", source, cwd=tmp_path)
        assert "15 boxes slept through" in run(command, "demo", cwd=tmp_path)
        run(pip, "uninstall", "--yes", "jaxsleep", cwd=tmp_path)
    assert "viser" not in run(pip, "list", cwd=tmp_path)
