"""Tests the `jaxsleep` command as a user meets it."""

import re
import sys

import pytest

from jaxsleep.__main__ import main
from support.programs import ROOT, python

pytestmark = pytest.mark.xdist_group("command")

# One process serves both runs, so that the step is compiled once. None in sys.modules makes an import fail.
DEMO_TWICE = """
import runpy, sys
sys.modules.update(viser=None, matplotlib=None)
sys.argv[1:] = ["demo"]
main = runpy.run_module("jaxsleep", run_name="__main__")["main"]
del sys.modules["viser"]
print("---")
main(["demo", "--html", "towers.html"])
"""


@pytest.mark.slow
def test_demo_tells_its_story_with_no_extra_and_saves_a_replay_with_one(tmp_path):
    bare, saving = python("-c", DEMO_TWICE, cwd=tmp_path).split("---")
    counts = [int(count) for count in re.findall(r"(\d+) awake", bare)]
    asleep = counts.index(0)
    assert (counts[0], counts[asleep + 1], max(counts[asleep:]), counts[-1]) == (21, 1, 6, 1)
    assert "15 boxes slept through" in bare
    assert saving.lstrip("\n").splitlines()[:-1] == bare.splitlines()[:-1]
    assert "6 of 21 awake" in (tmp_path / "towers.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("file", "missing", "message"),
    [("a.html", "viser", "pip install viser"), ("no/a.html", None, "does not exist"), (".", None, "is a folder")],
)
def test_demo_refuses_a_replay_it_cannot_save_before_it_compiles(file, missing, message, tmp_path, monkeypatch, capsys):
    if missing:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(SystemExit, match=message):
        main(["demo", "--html", str(tmp_path / file)])
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.xml"], "missing.xml"),
        (["README.md"], "cannot load.*README.md"),
        (["examples/warehouse_arm.xml", "--keyframe", "home"], "no keyframe 'home'"),
    ],
)
def test_run_names_what_is_wrong_before_it_compiles(arguments, message, capsys):
    with pytest.raises(SystemExit, match=message):
        main(["run", str(ROOT / arguments[0]), *arguments[1:]])
    assert capsys.readouterr().out == ""


def test_command_alone_names_its_subcommands(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "demo" in capsys.readouterr().err
