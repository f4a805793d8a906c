"""Saves and loads states. docs/guide/files.md describes the format."""

import functools
import io
import json
import math
import os
import secrets
import shutil
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsleep._base.config import Hooks, Sleep, read_hooks
from jaxsleep._base.status import FormatError
from jaxsleep._edits.body_rows import blank_colliders, blank_rows
from jaxsleep._edits.shape_rows import complete_parts
from jaxsleep._geometry.assets import Assets
from jaxsleep._geometry.kinds import ALL_KINDS, SHAPE_TYPES, has_asset
from jaxsleep._geometry.shapes.polytopes import checked_asset
from jaxsleep._runtime.math import wide_floats
from jaxsleep._scene.joints.layout import Sizes, blank_multibody
from jaxsleep._scene.make_state import assemble
from jaxsleep._scene.soft.layout import blank_soft
from jaxsleep._state.arguments import check_concrete
from jaxsleep._state.devices import gathered
from jaxsleep._state.joints import Sites
from jaxsleep._state.mixing import MIXES
from jaxsleep._state.soft import FEM_DIMENSIONS, SoftSizes, SoftStatic
from jaxsleep._state.state import State, Static, batch_shape, check_state, has_parts, pair_capacity, with_user
from jaxsleep._storage.migrations import Members, migrated
from jaxsleep._storage.models import blank_model_tables, describe_models, model_settings, with_blank_compliance
from jaxsleep._storage.user import NeedsExample, describe_user, restore_user

FORMAT = "jaxsleep state"
VERSION = 5
MOST_BYTES = 2**32  # of all arrays together, unpacked
_MOST_HEADER_BYTES = 2**26
_HEADER = "header.json"
# The libraries raise these when a file is not what it claims to be.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    SyntaxError,
    EOFError,
    OSError,
    LookupError,
    ValueError,
    TypeError,
    RuntimeError,
    AttributeError,
)

# A later version may drop these arrays, and let the first step rebuild them. All else is the user's data.
_CACHES = (
    "pairs.",
    "backlog",
    "bvh.",
    "bodies.snapshot",
    "bodies.pending",
    "ledger.pairs",
    "ledger.backlog",
    "ledger.pair_reach",
    "ledger.bvh_moves",
)


# These arrays must have the sizes in the header. They are checked before memory is allocated for those sizes.
_SIZED_ARRAYS = {
    "data/bodies.alive.npy": "slots",
    "data/colliders.kind.npy": "colliders",
    "cache/pairs.flags.npy": "pairs",
    "data/shapes.kind.npy": "shapes shape_parts",
}
_MULTIBODY_SIZED_ARRAYS = {
    "data/multibody.joints.kind.npy": "joints",
    "data/multibody.articulations.ancestry.npy": "articulations nodes nodes",
    "data/multibody.articulations.coupling.npy": "articulations derived dofs",
    "data/multibody.chains.joints.npy": "chains places",
    "data/multibody.links.exclusions.npy": "slots exclusions",
}


class _NeedsHooks(Exception):
    """Signals that the saved state had hooks, and that `load` was given none."""

    pass


def _member(path: Any) -> str:
    """Returns the name in the archive of the leaf at this pytree path."""
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    is_cache = any(name == cache or (cache.endswith(".") and name.startswith(cache)) for cache in _CACHES)
    return f"{'cache' if is_cache else 'data'}/{name}.npy"


def _asset_members(number: int) -> list[str]:
    return [f"assets/{number}.{name}.npy" for name in ("vertices", "faces")]


# Writing


def _write(file: IO[bytes], header: str, arrays: dict[str, np.ndarray]) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_HEADER, header)
        for member, array in arrays.items():
            with archive.open(member, "w", force_zip64=True) as stream:
                np.lib.format.write_array(stream, array, version=(1, 0), allow_pickle=False)


def _check_draft(draft: Path, state: State, path: str | os.PathLike[str]) -> None:
    """Loads a newly written file, and raises `ValueError` if that fails."""
    try:
        with zipfile.ZipFile(draft) as archive, jax.enable_x64(wide_floats() or state.dt.dtype == "float64"):
            _read(archive, state.static.hooks, state.user)
    except (*_CORRUPTION_ERRORS, NeedsExample) as error:
        raise ValueError(
            f"cannot save {os.fspath(path)!r}, because the file would not load again: {error}. Give the arrays of the "
            "state the shapes and types that they were built with, and keep only plain pytrees in state.user."
        ) from error


def save(state: State, path: str | os.PathLike[str]) -> None:
    """Writes a state or a batch to one file. An existing file is replaced only once the new one has loaded."""
    check_state(state)
    check_concrete("save", state)
    state, static, arrays = gathered(state), state.static, dict[str, np.ndarray]()
    for i, asset in enumerate(static.assets.items):
        arrays |= dict(zip(_asset_members(i), asset.source, strict=True))
    header = {
        "format": FORMAT,
        "version": VERSION,
        "dtype": state.dt.dtype.name,
        "worlds": batch_shape(state),
        "slots": state.bodies.alive.shape[-1],
        "pairs": pair_capacity(state),
        "colliders": state.colliders.kind.shape[-1],
        "parts": has_parts(state),
        "shapes": state.shapes["kind"].shape[-2],
        "shape_parts": state.shapes["kind"].shape[-1],
        "multibody": None if state.multibody is None else Sizes.of(state.multibody)._asdict(),
        "sites": 0 if state.sites is None else state.sites.body.shape[-1],
        "particles": state.particles.alive.shape[-1],
        "models": describe_models(state, arrays),
        "static": {name: x for name, x in vars(static).items() if name not in ("solitary", "visuals")}
        | {"assets": [asset.kind for asset in static.assets.items], "hooks": static.hooks.names},
        "user": describe_user(state.user, arrays),
    }
    arrays |= {_member(key): np.asarray(leaf) for key, leaf in jax.tree.leaves_with_path(with_user(state, None))}
    text = json.dumps(header)
    size = len(text) + sum(array.nbytes + 256 for array in arrays.values())
    if size > MOST_BYTES or len(text) > _MOST_HEADER_BYTES:
        raise ValueError(
            f"this state takes {size:,} bytes, and a file holds at most {MOST_BYTES:,}. Save the batch in slices."
        )
    target = Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save {os.fspath(path)!r}: the folder {str(target.parent)!r} does not exist")
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            _write(file, text, arrays)
            file.flush()
            os.fsync(file.fileno())
        _check_draft(draft, state, path)
        if target.is_file():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


# Reading


def _read_array(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    # Reads what the archive really holds, whatever the shape claims, and verifies its checksum before parsing it.
    stream = io.BytesIO(content := archive.read(member))
    np.lib.format.read_magic(stream)
    shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    data = memoryview(content)[stream.tell() :]
    if dtype.kind not in "biufc" or len(data) != math.prod(shape) * dtype.itemsize:
        raise FormatError(f"it is damaged: {member} does not hold the numbers that it declares")
    return (
        np.frombuffer(data, dtype)
        .reshape(shape, order="F" if fortran else "C")
        .astype(dtype.newbyteorder("="), copy=False)
    )


def _read_header(archive: zipfile.ZipFile) -> dict[str, Any]:
    if _HEADER not in archive.namelist():
        raise FormatError("it is a zip archive, but not a jaxsleep state")
    size = sum(info.file_size for info in archive.infolist())
    if size > MOST_BYTES or archive.getinfo(_HEADER).file_size > _MOST_HEADER_BYTES:
        raise FormatError(
            f"it unpacks to {size:,} bytes, beyond the limit of {MOST_BYTES:,} ({_MOST_HEADER_BYTES:,} for a header)"
        )
    header = json.loads(archive.read(_HEADER))
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise FormatError("it is a zip archive, but not a jaxsleep state")
    if header["version"] > VERSION:
        raise FormatError(f"it has the newer format version {header['version']}, not {VERSION}. Upgrade jaxsleep.")
    if header["dtype"] == "float64" and not wide_floats():
        raise FormatError('it holds float64 numbers. Call jax.config.update("jax_enable_x64", True) first.')
    return header


def _soft_static(header: dict[str, Any]) -> SoftStatic:
    bodies, tears, meets = header["static"]["soft"]
    return SoftStatic(tuple(SoftSizes(*map(int, body)) for body in bodies), bool(tears), bool(meets))


def _check_soft(header: dict[str, Any], member: Any) -> None:
    """Checks the sizes that follow from the header's soft bodies against the arrays, like `_SIZED_ARRAYS`."""
    soft, count = _soft_static(header), header["particles"]
    spare = count - sum(body.vertices for body in soft.bodies)
    sizes: dict[str, tuple[int, ...]] = {"facets.cell": (soft.faces + count,)}
    for name, dimension in FEM_DIMENSIONS.items():
        if own := [body for body in soft.bodies if body.dimension == dimension]:
            _, _, vertices, cells, hinges, _ = np.max(own, 0).tolist()
            sizes |= {
                f"fem_meshes.{name}.members": (len(own), vertices + spare),
                f"fem_meshes.{name}.measure": (len(own), cells),
            }
            sizes |= {f"fem_meshes.{name}.hinge_cells": (len(own), 2, hinges)}
    sound = spare >= 0 and all(min(x) >= 0 and x.slot < header["slots"] and 1 <= x.dimension <= 3 for x in soft.bodies)
    if not sound or any(member(f"data/soft.{name}.npy").shape[-len(shape) :] != shape for name, shape in sizes.items()):
        raise FormatError("it is damaged: its soft bodies do not match its header")


def _template(header: dict[str, Any], member: Members, assets: Assets, hooks: Hooks) -> State:
    """Makes one blank world with the shapes and types that the file's arrays must have."""
    dtype, settings = {"float32": np.float32, "float64": np.float64}[header["dtype"]], header["static"]
    parts, sizes, sites = bool(header["parts"]), header["multibody"] and Sizes(**header["multibody"]), header["sites"]
    counts = {"names": header["slots"], "joint_names": sizes.joints if sizes else 0, "site_names": sites}
    names: Any = {key: tuple((str(name), int(row)) for name, row in settings[key]) for key in counts}
    geometries = tuple(settings["geometries"])
    static = Static(
        geometries=geometries,
        substeps=int(settings["substeps"]),
        friction_mix=settings["friction_mix"],
        assets=assets,
        hooks=hooks,
        soft=_soft_static(header),
        **names,
        **model_settings(header, member),
    )
    if not set(geometries) <= set(ALL_KINDS):
        raise FormatError("it is damaged, or has a kind of shape that this version lacks. Upgrade jaxsleep.")
    if (
        static.friction_mix not in MIXES
        or static.substeps < 1
        or header["version"] < 1
        or not all(0 <= row < count for key, count in counts.items() for _, row in names[key])
        or set(filter(has_asset, geometries)) != {asset.kind for asset in assets.items}
        or not (header["colliders"] >= header["slots"] if parts else header["colliders"] == header["slots"])
    ):
        raise FormatError("it is damaged: its settings are out of range")
    zero, table = np.zeros((), dtype), (header["shapes"], header["shape_parts"])
    shapes = {"kind": np.zeros(table, "int8"), "size": np.zeros((*table, 3), dtype)}
    return assemble(
        blank_rows(header["slots"], dtype, parts),
        blank_colliders(header["colliders"], dtype, parts),
        header["pairs"],
        False,
        gravity=np.zeros(3, dtype),
        dt=zero,
        sleep=Sleep(enabled=np.True_, linear=zero, angular=zero, time=zero),
        shapes=complete_parts(shapes) if parts else shapes,
        static=static,
        multibody=with_blank_compliance(header, blank_multibody(sizes, header["slots"], dtype)) if sizes else None,
        soft=blank_soft(static.soft, header["particles"], header["slots"], dtype) if static.soft.bodies else None,
        sites=Sites(*(np.zeros(*x) for x in ((sites, "int32"), ((sites, 7), dtype)))) if sites else None,  # type: ignore[arg-type]
        **blank_model_tables(header, member, dtype),
    )


def _read(archive: zipfile.ZipFile, hooks: Hooks | None, user_like: Any) -> State:
    header, member = migrated(_read_header(archive), functools.partial(_read_array, archive))
    sized_arrays = _SIZED_ARRAYS | ({"data/sites.body.npy": "sites"} if header["sites"] else {})
    for name, counts in (sized_arrays | (_MULTIBODY_SIZED_ARRAYS if header["multibody"] else {})).items():
        shape = tuple((header | (header["multibody"] or {}))[count] for count in counts.split())
        if member(name).shape[-len(shape) :] != shape or math.prod(shape) > min(member(name).size, MOST_BYTES // 128):
            raise FormatError(f"it is damaged: {name} does not match its header")
    if _soft_static(header).bodies:
        _check_soft(header, member)
    if hooks is None and (lacking := header["static"]["hooks"]):
        raise _NeedsHooks(" and ".join(map(str, lacking)))
    kinds = enumerate(header["static"]["assets"])
    assets = Assets(tuple(checked_asset(SHAPE_TYPES[kind], *map(member, _asset_members(i))) for i, kind in kinds))

    def read(path: Any, like: Any) -> Any:
        name, shape = _member(path), (*header["worlds"], *like.shape)
        gains_hooks = name == "cache/pairs.material.npy" and name not in archive.namelist()
        if gains_hooks or name.removesuffix(".npy") in header["blank"]:
            return jnp.broadcast_to(like, shape)
        array = member(name)
        if array.shape != shape or array.dtype != like.dtype:
            raise FormatError(f"it is damaged: {name} has shape {array.shape} and type {array.dtype}")
        return jnp.asarray(array)

    state = jax.tree.map_with_path(read, _template(header, member, assets, read_hooks(hooks)))
    return with_user(state, restore_user(header["user"], member, user_like))


def load(path: str | os.PathLike[str], *, hooks: Hooks | None = None, user_like: Any = None) -> State:
    """Reads a file written by `save`. It needs no scene, and runs no code from the file.

    So a state that had `hooks` must be given them again, or `Hooks()` to go on without. Dicts, lists, tuples, arrays
    and random keys in `state.user` come back by themselves. If it holds instances of other pytree classes, pass a value
    of the same structure as `user_like`.
    """
    read_hooks(hooks)
    prefix = f"cannot load {os.fspath(path)!r}:"
    with Path(path).expanduser().open("rb") as file:
        try:
            if (size := os.fstat(file.fileno()).st_size) > MOST_BYTES * 1.01:
                raise FormatError(f"it has {size:,} bytes, beyond the limit of {MOST_BYTES:,}")
            if file.read(2) != b"PK":
                raise FormatError("it is not a jaxsleep state" if size else "it is empty")
            with zipfile.ZipFile(file) as archive:
                return _read(archive, hooks, user_like)
        except _NeedsHooks as error:
            raise TypeError(
                f"{prefix} it had the hooks {error}, and a file holds no code. "
                "Pass hooks=Hooks(...) with them, or hooks=Hooks() to go on without."
            ) from None
        except NeedsExample as error:
            raise TypeError(f"{prefix} {error}. Pass a value of the same structure as user_like.") from None
        except FormatError as error:
            raise FormatError(f"{prefix} {error}") from None
        except _CORRUPTION_ERRORS as error:
            raise FormatError(f"{prefix} it is truncated or damaged ({type(error).__name__}: {error})") from error
