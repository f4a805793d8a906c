"""Compiles a model file and gives access to the settings that it asks for."""

import os
import warnings
from typing import Any, NamedTuple

from jaxsleep._scene.models.compile import read_model
from jaxsleep._scene.models.optional import require_mujoco
from jaxsleep._scene.models.unsupported import unsupported


class ModelFile(NamedTuple):
    """Holds a compiled model file and the list of its features that are not simulated."""

    path: str
    model: Any  # a `mujoco.MjModel`
    ignored: list[str]

    def has(self, *flags: str) -> bool:
        """Returns whether the file leaves all of these MuJoCo flags enabled."""
        bits = require_mujoco().mjtDisableBit
        return not any(self.model.opt.disableflags & int(getattr(bits, f"mjDSBL_{flag.upper()}")) for flag in flags)

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the keywords of `Scene` that reproduce the file's time step, gravity and friction mixing."""
        options = self.model.opt
        return {"dt": options.timestep, "gravity": options.gravity * self.has("gravity"), "friction_mix": "max"}

    def names(self, element: str, count: int, prefix: str) -> list[str | None]:
        """Returns the prefixed name of each element of one type, or `None` for an unnamed one."""
        return [prefix + name if (name := getattr(self.model, element)(i).name) else None for i in range(count)]

    def warn(self) -> None:
        """Warns of the features that are not simulated, pointing at the line that called this method's caller."""
        if self.ignored:
            warnings.warn(
                f"{self.path!r} has what jaxsleep does not simulate: {'; '.join(self.ignored)}.", stacklevel=3
            )


def compile_file(path: str | os.PathLike[str]) -> ModelFile:
    """Compiles an MJCF or URDF file and lists what in it is not simulated."""
    model, dropped = read_model(path)
    return ModelFile(os.fspath(path), model, unsupported(model) + dropped)
