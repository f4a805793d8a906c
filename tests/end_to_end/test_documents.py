"""What can be checked of the manual, the notebooks and the examples without simulating."""

import importlib.util
import json
import re

import numpy as np
import pytest

import jaxsleep as js
from support.programs import ROOT


def test_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in js.__all__ if f"`{name}" not in reference] == []


@pytest.mark.parametrize("name", ["1_tour", "2_batches", "3_gradients", "4_learning", "5_robots"])
def test_notebook_is_stored_small_with_its_plots_and_no_errors(name):
    text = (ROOT / "notebooks" / f"{name}.ipynb").read_bytes()
    outputs = [output for cell in json.loads(text)["cells"] for output in cell.get("outputs", [])]
    assert len(text) < 500_000 and any("image/png" in output.get("data", {}) for output in outputs)
    assert not [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"]


def test_every_example_and_notebook_is_run_by_a_test():
    tests = "".join(
        (ROOT / "tests" / "end_to_end" / name).read_text("utf-8") for name in ("test_examples.py", "test_command.py")
    )
    stories = [*ROOT.glob("examples/*.py"), *ROOT.glob("notebooks/*.ipynb")]
    assert [path.name for path in stories if not re.search(rf'["/]{path.stem}(\.py)?"', tests)] == []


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
