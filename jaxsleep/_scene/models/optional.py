"""Imports MuJoCo, which is an optional dependency."""

import importlib
from types import ModuleType


def require_mujoco() -> ModuleType:
    """Returns the `mujoco` module, or raises an error that says how to install it."""
    try:
        return importlib.import_module("mujoco")
    except ModuleNotFoundError as error:
        if error.name != "mujoco":
            raise  # it is installed, and its own error says more
        raise ModuleNotFoundError(
            "loading a model needs mujoco, which is part of the optional models extra. Install it with "
            '`pip install mujoco-core beautifulsoup4 trimesh pycollada`, or with `pip install ".[models]"` in a clone '
            "of jaxsleep.",
            name="mujoco",
        ) from None
