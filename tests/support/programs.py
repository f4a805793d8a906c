"""Runs a program in a process of its own, as a user does."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
IMPORT_PATH = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
# The program for accelerators. With fusion, XLA's CPU compiler repeats a kernel's work for each of its results.
WITH_XLA = {
    "JAXSLEEP_BACKEND": "xla",
    "XLA_FLAGS": "--xla_disable_hlo_passes=fusion --xla_backend_optimization_level=0",
}


def python(*arguments, cwd=ROOT, **variables):
    environment = os.environ | {"PYTHONPATH": IMPORT_PATH} | variables
    result = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def stays_on_the_device(text):
    """Of a lowered program. Its only custom call may be XLA's own, for `lax.empty`."""
    return text.count("custom_call") == text.count("custom_call @AllocateBuffer") and "callback" not in text
