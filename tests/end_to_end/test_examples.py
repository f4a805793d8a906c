"""The manual's code, the examples, the notebooks and the installed command, each from start to end.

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


def found(pattern, text):
    return np.array(re.findall(pattern, text), float).squeeze().tolist()


def test_code_in_the_manual_runs(tmp_path):
    pages = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)]
    assert python("-c", "\n".join([*blocks, "print('done')"]), cwd=tmp_path) == "done\n"


def test_towers_example_sleeps_and_wakes_six_bodies_in_every_tenth_world():
    shares = found(r"([\d.]+)% awake", python("examples/towers.py"))
    assert shares == approx([100, 0, 0, 10 / 21, 60 / 21, 0], abs=0.06)


def test_crates_example_drops_only_what_was_woken():
    heights = found(r"-> ([\d.]+) m", python("examples/sleeping_crates.py"))
    assert heights == approx([4.5, 3, 0.5, 4.5, 0.5, 7, 3.5, 1.5], abs=0.02)


def test_characters_push_with_the_impulse_of_a_plastic_collision_and_are_replayed(tmp_path):
    output, masses = python("examples/character_push.py", "--html", tmp_path / "push.html"), np.array([5, 70, 1000])
    assert found(r"([\d.]+) N s", output) == approx(3 * 70 * masses / (70 + masses), rel=0.01)
    assert (np.diff(found(r"went ([\d.]+) m", output)) < 0).all() and "3 characters stand" in output
    assert (tmp_path / "push.html").stat().st_size > 100_000


def test_lidar_sees_its_boulders_and_maps_the_hills_as_well_as_their_grid_allows():
    output = python("examples/lidar.py")
    assert found(r"sees ([\d.]+) of", output) > 7
    assert found(r"([\d.]+) mm", output) < 1e3 * 0.5 * (0.4 + 0.3) ** 2 * 0.5**2 / 8 + 0.1  # h f'' Δ² / 8


def test_bins_keep_their_objects_and_each_stops_when_it_sleeps(tmp_path):
    output = python("examples/fill_bins.py", "--html", tmp_path / "bin.html")
    first, last = found(r"from ([\d.]+) to ([\d.]+) s", output)
    assert found(r"(\d+) of 32 bins", output) >= 30 and 0.5 < first < last and "hold 100%" in output
    assert len(set(re.findall(r"with (.*)", output))) == 3 and (tmp_path / "bin.html").exists()


def test_robot_places_a_box_in_every_world_and_leaves_the_others_asleep(tmp_path):
    output = python("examples/warehouse_robot.py", "--worlds", "16", "--html", tmp_path / "robot.html")
    assert "16 of 16 boxes" in output and "and 0 bodies still are" in output and (tmp_path / "robot.html").exists()
    assert found(r"average ([\d.]+)", output) < 7  # two stacks and one box


def test_cloth_sleeps_wakes_and_tears_without_losing_mass(tmp_path):
    output = python("examples/cloth.py", "--html", tmp_path / "cloth.html")
    assert found(r"(\d+) of", output)[:2] == [0, 400] and found(r"([\d.]+) kg", output) == [0.5] * 4
    assert found(r"pieces: (\d+)", output)[2] > 1 and (tmp_path / "cloth.html").exists()


def test_trick_shot_misses_at_first_and_then_bounces_and_puts_the_box_on_its_target():
    output = python("examples/trick_shot.py")
    misses, (bounce, hit) = found(r"([\d.]+) m off target", output), found(r"at ([\d.]+) s", output)
    assert misses[0] == approx(np.hypot(0.5, 0.1), abs=1e-3) and misses[-1] < 0.01
    assert 0 < bounce < hit


def test_fit_recovers_the_surface_of_synthetic_tosses_and_says_that_they_are():
    output = python("examples/fit_friction.py")
    assert "synthetic, made with friction 0.200, restitution 0.150" in output
    assert found(r"Fitted: friction ([\d.]+), restitution ([\d.]+)", output) == approx([0.2, 0.15], abs=0.02)


@pytest.mark.skipif(not TOSSES.exists(), reason="the recorded tosses are not in ../shared/data")
def test_fit_to_real_tosses_ends_near_the_friction_that_their_authors_found():
    output = python("examples/fit_friction.py", TOSSES)
    assert "iteration  0: friction 0.500" in output and 0.14 < found(r"Fitted: friction ([\d.]+)", output) < 0.26


def printed_by(name):
    notebook = nbformat.read(ROOT / "notebooks" / f"{name}.ipynb", 4)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    NotebookClient(notebook, timeout=900).execute(
        cwd=ROOT / "notebooks", env=os.environ | {"PYTHONPATH": str(ROOT), "PATH": path}
    )
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    return "".join(output.get("text", "") for output in outputs)


def test_tour_weighs_a_tower_and_hangs_one_in_the_air():
    output = printed_by("1_tour")
    assert found(r"([\d.]+) N", output) == approx(9.81 * np.arange(5, 0, -1), rel=0.02)
    assert found(r"lowest box is at ([\d.]+)", output) == approx([0.15, 0.05], abs=0.002)


def test_batch_notebook_resets_its_worlds():
    assert int(re.search(r"([\d,]+) episodes", printed_by("2_batches"))[1].replace(",", "")) > 2 * 1024


def test_gradient_notebook_hits_its_target_and_recovers_the_friction():
    output = printed_by("3_gradients")
    assert found(r"([\d.]+) mm from", output) < 10 and found(r"friction: ([\d.]+)", output) == approx(0.18, rel=0.05)


def test_policy_learns_to_push_the_box_to_its_goal():
    first, last = found(r"([\d.]+) cm", printed_by("4_learning"))
    assert first > 50 and last < first / 4


def test_robot_notebook_places_its_boxes():
    assert "16 of 16 boxes" in printed_by("5_robots")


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
