"""Saves and loads the parts of a state that model files add: their tables, their geoms' names and their looks."""

from typing import Any

import numpy as np

from jaxsleep._base.status import FormatError
from jaxsleep._scene.models.plan import GeomRow, actuation_table, geom_table
from jaxsleep._state.actuation import ACTUATION_TABLES
from jaxsleep._state.compliance import AxisCompliance, ContactModel
from jaxsleep._state.joints import Multibody
from jaxsleep._state.state import State
from jaxsleep._state.visuals import VISUAL, Visuals
from jaxsleep._storage.migrations import Header, Members

_COLUMNS: tuple[str, ...] = VISUAL.names or ()


def _mesh_members(number: int) -> list[str]:
    return [f"visuals/{number}.{name}.npy" for name in ("vertices", "faces")]


def describe_models(state: State, arrays: dict[str, np.ndarray]) -> Header:
    """Returns the header's entry, which lists the optional tables, and adds the visuals to `arrays`."""
    visuals, tables = state.static.visuals, [name for name in ("geoms", *ACTUATION_TABLES) if getattr(state, name)]
    arrays |= {f"visuals/{name}.npy": visuals.rows[name] for name in _COLUMNS if len(visuals.rows)}
    for i, mesh in enumerate(visuals.meshes):
        arrays |= dict(zip(_mesh_members(i), mesh, strict=True))
    tables += ["margins"] * bool(state.geoms and state.geoms.margins is not None)
    tables += ["compliance"] * bool(state.multibody and state.multibody.axes.compliance is not None)
    return {"tables": tables + ["visuals"] * bool(len(visuals.rows)), "meshes": len(visuals.meshes)}


def _visuals(header: Header, member: Members) -> Visuals:
    if "visuals" not in header["models"]["tables"]:
        return Visuals()
    rows = np.zeros(len(member("visuals/body.npy")), VISUAL)
    for name in _COLUMNS:
        rows[name] = member(f"visuals/{name}.npy")
    meshes: Any = [tuple(map(member, _mesh_members(i))) for i in range(header["models"]["meshes"])]
    sound = all(x.shape[1:] == faces.shape[1:] == (3,) and faces.max() < len(x) for x, faces in meshes)
    if not sound or rows["mesh"].max() >= len(meshes) or rows["body"].max() >= header["slots"]:
        raise FormatError("it is damaged: its visuals are out of range")
    return Visuals(rows, meshes)


def model_settings(header: Header, member: Members) -> dict[str, Any]:
    """Returns these fields of `Static`."""
    settings, tables = header["static"], header["models"]["tables"]
    flags = {name: bool(settings[name]) for name in ("elliptic", "damps_later", "stepped_actuators", "adhesion")}
    needs = {"geoms": settings["contacts"] != ContactModel.RIGID, "actuators": flags["stepped_actuators"]}
    needs |= {"segments": "routes" in tables, "compliance": flags["damps_later"]}
    if settings["contacts"] not in ContactModel.NAMES or any(x and name not in tables for name, x in needs.items()):
        raise FormatError("it is damaged: its settings are out of range")
    names = tuple((str(name), int(slot), int(number)) for name, slot, number in settings["geom_names"])
    return flags | {"contacts": settings["contacts"], "geom_names": names, "visuals": _visuals(header, member)}


def with_blank_compliance(header: Header, multibody: Multibody) -> Multibody:
    if "compliance" not in header["models"]["tables"]:
        return multibody
    blank = np.zeros((len(multibody.axes.drive), AxisCompliance.size()), multibody.axes.drive.dtype)
    return multibody.replace(axes=multibody.axes.replace(compliance=blank))


def blank_model_tables(header: Header, member: Members, dtype: Any) -> dict[str, Any]:
    """Makes the optional tables of one world, with as many rows as the file's arrays have."""

    def repeated(table: Any, column: str) -> Any:
        count = member(f"data/{column}.npy").shape[len(header["worlds"])]
        return type(table)(**{name: np.broadcast_to(x, (count, *x.shape[1:])) for name, x in table.tables().items()})

    names = header["models"]["tables"]
    tables = {
        name: repeated(actuation_table(name, [{}], dtype), f"{name}.body") for name in ACTUATION_TABLES if name in names
    }
    if "geoms" in names:
        lists = dict.fromkeys(
            ("partners", "pairs"), np.zeros((1, member("data/geoms.partners.npy").shape[-1]), "int32")
        )
        margins = np.zeros((1, 3), dtype) if "margins" in names else None
        tables["geoms"] = repeated(geom_table([GeomRow()], dtype).replace(**lists, margins=margins), "geoms.compliant")
    return tables
