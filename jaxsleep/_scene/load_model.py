"""Makes a scene from a model file."""

import os
from typing import Any

from jaxsleep._scene.models.file import compile_file
from jaxsleep._scene.scene import Scene


def load_model(path: str | os.PathLike[str], **scene_keywords: Any) -> Scene:
    """Makes a `Scene` with an MJCF or URDF file's time step and gravity, and MuJoCo's `friction_mix="max"`.

    Keywords of `Scene` override these. The model is `scene.models[0]`, and one warning lists what is not simulated.
    """
    file = compile_file(path)
    scene = Scene(**file.settings | scene_keywords)
    scene._add_file(file, (0, 0, 0), (1, 0, 0, 0), "")
    file.warn()
    return scene
