"""Compiles an MJCF or URDF file with MuJoCo.

MuJoCo reads only UTF-8, knows no ROS packages and cannot tell in which file an error lies. So it is handed one text,
with the includes expanded and every path absolute.
"""

import contextlib
import copy
import os
import re
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from jaxsleep._scene.models import urdf
from jaxsleep._scene.models.meshes import as_obj
from jaxsleep._scene.models.optional import require_mujoco
from jaxsleep._scene.models.paths import locate, packages, slashed
from jaxsleep._scene.models.unsupported import named
from jaxsleep._scene.models.xml import location, parse, parse_text, serialised, source

_MESH_SUFFIXES = (".stl", ".obj", ".msh")
_STL_FACE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attribute", "<u2")])
# These compiler attributes give the folder of each element's files.
_FOLDERS = {"mesh": "meshdir", "hfield": "meshdir", "skin": "meshdir", "flexcomp": "meshdir", "texture": "texturedir"}
_HANDLER_LOCK = threading.Lock()  # MuJoCo has one warning handler for the process


@contextlib.contextmanager
def _collected_warnings(mujoco: Any) -> Iterator[list[str]]:
    """Keeps MuJoCo's warnings from the console and its log file. The parser and the compiler warn in different ways."""
    messages: list[str] = []
    with _HANDLER_LOCK, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(messages.append)
        try:
            yield messages
        finally:
            mujoco.set_mju_user_warning(handler)
        messages += [str(warning.message) for warning in caught if warning.category is UserWarning]


def _expand_includes(root: Element, folder: Path) -> None:
    """Replaces each <include>, nested ones too, by the children of its file's root element."""
    pending: list[tuple[Element, Element, tuple[Path, ...]]] = [
        (parent, include, (source(root).resolve(),)) for parent in root.iter() for include in parent.findall("include")
    ]
    while pending:
        parent, include, chain = pending.pop()
        file = locate(include, include.get("file", ""), [folder, source(include).parent])
        if file.resolve() in chain:
            raise ValueError(f"{file.name!r} includes itself, through {location(include)}")
        part, index = parse(file, included=True), list(parent).index(include)
        parent[index : index + 1] = list(part)
        pending += [
            (parent if holder is part else holder, nested, (*chain, file.resolve()))
            for holder in part.iter()
            for nested in holder.findall("include")
        ]


def _settings(compilers: list[Element]) -> dict[str, str]:
    """Removes and returns the compiler's path settings, which MuJoCo would otherwise apply a second time."""
    settings: dict[str, str] = {}
    for compiler in compilers:
        if "assetdir" in compiler.attrib:
            settings |= dict.fromkeys(("meshdir", "texturedir"), compiler.attrib.pop("assetdir"))
        settings |= {
            key: compiler.attrib.pop(key) for key in ("meshdir", "texturedir", "strippath") if key in compiler.attrib
        }
    return settings


def _find(element: Element, name: str, folder: Path, settings: dict[str, str], own_package: bool = False) -> Path:
    inner, beside = slashed(settings.get(_FOLDERS.get(element.tag, ""), "")), source(element).parent
    folders = [folder / inner, folder / inner / os.path.relpath(beside, folder), beside / inner, beside]
    if settings.get("strippath") == "true":
        with contextlib.suppress(FileNotFoundError):
            return locate(element, slashed(name).rpartition("/")[2], folders)
    return locate(element, name, folders, own_package)


class _Preprocessor:
    """Prepares the texts and files that MuJoCo gets in place of the user's."""

    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.locations: list[str] = []  # where each line of the texts came from
        self.originals: dict[str, Path] = {}  # the user's file behind each copy in the scratch folder
        self.remarks: list[str] = []
        self.extras: urdf.UrdfExtras | None = None

    def _copy(self, original: Path, name: str, content: bytes) -> Path:
        path = self.scratch / str(len(self.originals)) / name  # MuJoCo names an asset after its file
        path.parent.mkdir()
        path.write_bytes(content)
        self.originals[path.as_posix()] = original
        return path

    def _mesh(self, element: Element, file: Path) -> Path:
        """Returns the path of the mesh in a form that MuJoCo reads, converting ASCII STL and other formats."""
        if file.suffix.lower() not in _MESH_SUFFIXES and "content_type" not in element.attrib:
            try:
                return self._copy(file, f"{file.stem}.obj", as_obj(file))
            except ValueError as error:
                raise ValueError(f"{error}. It is named in {location(element)}.") from None
        if file.suffix.lower() != ".stl":
            return file
        data = file.read_bytes()
        is_binary = len(data) == 84 + _STL_FACE.itemsize * int.from_bytes(data[80:84], "little")
        if is_binary or not (corners := re.findall(rb"vertex\s+(\S+)\s+(\S+)\s+(\S+)", data, re.IGNORECASE)):
            return file
        faces = np.zeros(len(corners) // 3, _STL_FACE)
        try:
            faces["corners"] = np.array(corners, float).reshape(-1, 3, 3)
        except ValueError:
            raise ValueError(f"the mesh {str(file)!r} in {location(element)} is damaged") from None
        return self._copy(file, file.name, bytes(80) + len(faces).to_bytes(4, "little") + faces.tobytes())

    def mjcf(self, root: Element, chain: tuple[Path, ...] = ()) -> str:
        folder, chain = source(root).parent, (*chain, source(root).resolve())
        _expand_includes(root, folder)
        settings = _settings(root.findall("compiler"))
        for element in root.iter():
            for key, name in element.items():
                if not (key.startswith("file") and name and element.tag in (*_FOLDERS, "model")):
                    continue
                file = _find(element, name, folder, settings)
                if element.tag == "mesh":
                    file = self._mesh(element, file)
                elif element.tag == "model":
                    if file.resolve() in chain:
                        raise ValueError(f"{file.name!r} attaches itself, through {location(element)}")
                    file = self._copy(file, f"{file.stem}.xml", self.text(parse(file), chain).encode())
                element.set(key, file.as_posix())
        return serialised(root, self.locations)

    def urdf(self, root: Element) -> str:
        urdf.check(root)
        folder, settings = source(root).parent, _settings(root.findall("mujoco/compiler"))
        # With several packages, a guess could take one's mesh for another's.
        own_package = len(packages([mesh.get("filename", "") for mesh in root.findall("link//mesh")])) == 1
        for mesh in root.findall("link/collision/geometry/mesh[@filename]"):
            file = _find(mesh, mesh.attrib["filename"], folder, settings, own_package)
            mesh.set("filename", self._mesh(mesh, file).as_posix())
        self.extras, remarks = urdf.adapt(
            root, lambda x: _find(x, x.get("filename", ""), folder, settings, own_package)
        )
        self.remarks += remarks
        return serialised(root, self.locations)

    def text(self, root: Element, chain: tuple[Path, ...] = ()) -> str:
        return self.urdf(root) if root.tag == "robot" else self.mjcf(root, chain)

    def reworded(self, message: str) -> str:
        """Puts a message of MuJoCo's on one line, and makes it refer to the user's files and lines."""
        for path, original in self.originals.items():
            message = message.replace(path, str(original))
        lines = {str(number): where for number, where in enumerate(self.locations, 1)}
        message = re.sub(r"(?<=, )line (\d+)", lambda found: lines.get(found[1], found[0]), message)
        message = re.sub(r"(XML )?Error: |WARNING: ", "", message)
        return "; ".join(line.strip(" .") for line in message.splitlines() if line.strip())


def _is_text(given: Any) -> bool:
    return isinstance(given, str) and given.lstrip("\ufeff \t\r\n").startswith("<")


def describe(given: Any) -> str:
    """Names a source of a model for a message."""
    if _is_text(given):
        return "the XML text"
    return repr(os.fspath(given)) if isinstance(given, str | os.PathLike) else f"the {type(given).__name__}"


def _tree(given: str | os.PathLike[str]) -> Element:
    if _is_text(given):
        return parse_text(str(given), Path.cwd() / "XML text")
    file = Path(os.path.expanduser(given)).absolute()
    if file.is_dir():
        raise ValueError("it is a folder. Pass the MJCF or URDF file in it.")
    if not file.exists():
        raise FileNotFoundError(f"the file {str(file)!r} does not exist")
    return parse(file)


def read_model(given: Any) -> tuple[Any, list[str], urdf.UrdfExtras | None]:
    """Returns a `mujoco.MjModel` of its own, phrases for what compiling it changed, and the rest of a URDF file."""
    mujoco, prefix = require_mujoco(), f"cannot load {describe(given)}:"
    if isinstance(given, mujoco.MjModel):
        return copy.copy(given), [], None
    if isinstance(given, mujoco.MjSpec):
        try:
            return given.copy().compile(), [], None
        except ValueError as error:
            raise ValueError(f"{prefix} {error}") from None
    if not isinstance(given, str | os.PathLike):
        raise TypeError(f"a model must be a path, XML text, an MjModel or an MjSpec, got {type(given).__name__}")
    with tempfile.TemporaryDirectory() as scratch, _collected_warnings(mujoco) as messages:
        preprocessor = _Preprocessor(Path(scratch))
        try:
            text = preprocessor.text(root := _tree(given))
        except FileNotFoundError as error:
            raise FileNotFoundError(f"{prefix} {error}") from None
        except ValueError as error:
            raise ValueError(f"{prefix} {error}") from None
        except RecursionError:
            raise ValueError(f"{prefix} its elements are nested more deeply than MuJoCo allows") from None
        try:
            spec = mujoco.MjSpec.from_string(text)
            model, changed = urdf.compiled(spec) if root.tag == "robot" else (spec.compile(), [])
        except (ValueError, mujoco.FatalError) as error:
            raise ValueError(f"{prefix} {preprocessor.reworded(str(error))}") from None
    # The empty ranges of a URDF are listed already, including those that MuJoCo does not warn of.
    messages = [message for message in messages if root.tag != "robot" or "equal lower and upper" not in message]
    remarks = named("what MuJoCo warns of", [preprocessor.reworded(message) for message in messages])
    return (
        model,
        list(dict.fromkeys([*preprocessor.remarks, *changed, *remarks])),
        preprocessor.extras if root.tag == "robot" else None,
    )
