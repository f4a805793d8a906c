"""Checks the manual, the notebooks, the examples and the names in the package, without simulating."""

import ast
import collections
import importlib.util
import json
import re

import numpy as np
import pytest

import jaxsleep as js
from jaxsleep import envs
from support.programs import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))


def prose_of(path):
    """Returns the Markdown of a page or a notebook, without its blocks of code."""
    text = path.read_text("utf-8")
    if path.suffix == ".ipynb":
        text = "\n".join(
            "".join(cell["source"]) for cell in json.loads(text)["cells"] if cell["cell_type"] == "markdown"
        )
    return re.sub(r"(?ms)^```.*?^```", "", text)


def anchors_of(path):
    """Returns the anchors that GitHub gives to the headings of a page."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(path))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, page):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def test_every_relative_link_and_anchor_resolves():
    links = [
        (page, link) for page in PAGES + NOTEBOOKS for link in re.findall(r"\]\((?!\w+://)([^)]+)\)", prose_of(page))
    ]
    assert links and [f"{page.relative_to(ROOT)}: {link}" for page, link in links if not resolves(link, page)] == []


def test_no_two_classes_share_a_name():
    modules = collections.defaultdict(list)
    for path in sorted(ROOT.glob("jaxsleep/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ClassDef):
                modules[node.name.lstrip("_")].append(str(path.relative_to(ROOT)))
    assert "State" in modules and {name: paths for name, paths in modules.items() if len(paths) > 1} == {}


def test_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in js.__all__ + envs.__all__ if f"`{name}" not in reference] == []


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebook_is_stored_small_with_its_plots_and_no_errors(path):
    text = path.read_bytes()
    outputs = [output for cell in json.loads(text)["cells"] for output in cell.get("outputs", [])]
    assert len(text) < 500_000 and any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"velocity": None}, "no array 'velocity'"),
        ({"orientation": np.ones((2, 5, 3))}, r"orientation must have shape \(2, 5, 4\)"),
        ({"position": np.full((2, 5, 3), np.nan)}, "position is not finite in toss 0"),
        ({"length": np.array([5, 6])}, "2 to 5 frames"),
        (None, "does not open"),
    ],
)
def test_fit_example_names_what_is_wrong_with_a_file(change, message, tmp_path):
    spec = importlib.util.spec_from_file_location("fit_friction", ROOT / "examples" / "fit_friction.py")
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    arrays = {name: np.ones((2, 5, 3 + (name == "orientation"))) for name in example.Tosses._fields}
    arrays |= {"length": np.array([5, 4])} | (change or {})
    np.savez(path := tmp_path / "tosses.npz", **{name: x for name, x in arrays.items() if x is not None})
    if change is None:
        path.write_text("toss,frame\n")
    with pytest.raises(ValueError, match=message):
        example.read_tosses(str(path))
