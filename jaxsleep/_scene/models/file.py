"""A model file, compiled, with the settings that it asks for."""

import os
import warnings
from typing import Any, NamedTuple

from jaxsleep._scene.models.compile import read_model
from jaxsleep._scene.models.optional import require_mujoco
from jaxsleep._scene.models.unsupported import unsupported


class File(NamedTuple):
    path: str
    model: Any  # a `mujoco.MjModel`
    ignored: list[str]

    def has(self, *flags: str) -> bool:
        """Whether none of these is disabled."""
        bits = require_mujoco().mjtDisableBit
        return not any(self.model.opt.disableflags & int(getattr(bits, f"mjDSBL_{flag.upper()}")) for flag in flags)

    @property
    def settings(self) -> dict[str, Any]:
        """Keywords of `Scene`."""
        options = self.model.opt
        return {"dt": options.timestep, "gravity": options.gravity * self.has("gravity"), "friction_mix": "max"}

    def names(self, element: str, count: int, prefix: str) -> list[str | None]:
        return [prefix + name if (name := getattr(self.model, element)(i).name) else None for i in range(count)]

    def warn(self) -> None:
        """On behalf of the function that calls this."""
        if self.ignored:
            warnings.warn(
                f"{self.path!r} has what jaxsleep does not simulate: {'; '.join(self.ignored)}.", stacklevel=3
            )


def compile_file(path: str | os.PathLike[str]) -> File:
    model, dropped = read_model(path)
    return File(os.fspath(path), model, unsupported(model) + dropped)
