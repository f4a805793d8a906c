"""Compiles a model, refuses what in it is not simulated, and gives access to the settings that it asks for."""

import os
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from jaxsleep._scene.models.compile import describe, read_model
from jaxsleep._scene.models.enums import has_flags, member
from jaxsleep._scene.models.unsupported import FEATURES, unsupported
from jaxsleep._scene.models.urdf import UrdfExtras
from jaxsleep._state.arguments import suggestion

Source = str | os.PathLike[str] | Any  # a path, XML text, a `mujoco.MjModel` or a `mujoco.MjSpec`


class ModelFile(NamedTuple):
    """Holds a compiled model, and how it is to be loaded."""

    title: str  # for messages
    model: Any  # a `mujoco.MjModel`
    urdf: UrdfExtras | None
    compliant: bool  # whether its contacts, limits and equalities give way as the file says
    remarks: list[str]  # what was repaired or left out, without changing the motion that the file specifies
    unread_sensors: str  # the phrase for those that are not simulated, unless they are ignored

    def has(self, *flags: str) -> bool:
        """Returns whether the file has all of these MuJoCo flags enabled."""
        return has_flags(self.model, *flags)

    @property
    def settings(self) -> dict[str, Any]:
        """Returns the keywords of `Scene` that reproduce the file's time step, gravity and friction mixing."""
        options = self.model.opt
        mix = member(options.fricmix, "mjtFricMix").lower()
        return {"dt": options.timestep, "gravity": options.gravity * self.has("gravity"), "friction_mix": mix}

    def names(self, element: str, count: int, prefix: str) -> list[str | None]:
        """Returns the prefixed name of each element of one type, or `None` for an unnamed one."""
        return [prefix + name if (name := getattr(self.model, element)(i).name) else None for i in range(count)]

    def warn(self) -> None:
        """Warns of the remarks, pointing at the line that called this method's caller."""
        if self.remarks:
            warnings.warn(f"{self.title} has {'; '.join(self.remarks)}.", stacklevel=3)


def _ignored(ignore: Any) -> list[str]:
    names = [ignore] if isinstance(ignore, str) else list(ignore) if isinstance(ignore, Iterable) else [ignore]
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f'ignore must hold names of features, such as ("flex",), got {name!r}')
        if name not in FEATURES:
            raise ValueError(f"ignore has the unknown feature {name!r}.{suggestion(name, FEATURES)}")
    return names


def compile_file(source: Source, contacts: str, ignore: Any) -> ModelFile:
    """Compiles a model. It raises if that has a feature which would change the motion, unless it is ignored."""
    if not isinstance(contacts, str) or contacts not in ("file", "rigid"):
        raise ValueError(f'contacts must be "file" or "rigid", got {contacts!r}')
    ignored, (model, remarks, urdf) = _ignored(ignore), read_model(source)
    compliant = contacts == "file" and urdf is None  # URDF says nothing of compliance
    lacking = {name: phrase for name, phrase in unsupported(model, compliant).items() if name not in ignored}
    sensors = lacking.pop("sensor_types", "")
    if lacking:
        raise ValueError(
            f"cannot load {describe(source)}: jaxsleep does not simulate {'; '.join(lacking.values())}. "
            f"To load it without them, pass ignore={(*ignored, *lacking)!r}."
        )
    remarks += [f"sensors that cannot be read: {sensors}"] * bool(sensors)
    return ModelFile(describe(source), model, urdf, compliant, remarks, sensors)
