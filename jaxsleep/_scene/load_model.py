"""Makes a scene from a model file."""

from typing import Any

from jaxsleep._scene.models.file import Source, compile_file
from jaxsleep._scene.scene import Scene


def load_model(source: Source, *, contacts: str = "file", ignore: Any = (), **scene_keywords: Any) -> Scene:
    """Makes a `Scene` with the time step, gravity and friction mixing of an MJCF or URDF model.

    The model is `scene.models[0]`. `Scene.add_model` explains the arguments, and keywords of `Scene` override the file.
    """
    file = compile_file(source, contacts, ignore)
    scene = Scene(**file.settings | scene_keywords)
    scene._add_file(file, (0, 0, 0), (1, 0, 0, 0), "")
    file.warn()
    return scene
