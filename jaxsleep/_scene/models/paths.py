"""Finds the files that a model refers to."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote
from urllib.request import url2pathname
from xml.etree.ElementTree import Element

from jaxsleep._scene.models.xml import location, source

_PACKAGE = re.compile(r"(?:package|model)://+([^/]+)/+(.*)")


def slashed(name: str) -> str:
    """Strips a path of surrounding spaces and turns its backslashes into slashes."""
    return name.strip().replace("\\", "/")


def _search_path(variable: str) -> list[Path]:
    return [Path(entry) for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def _is_package(folder: Path, package: str) -> bool:
    manifest = folder / "package.xml"
    if folder.name == package or not os.path.isfile(manifest):
        return folder.name == package
    return re.search(rb"<name>\s*%b\s*</name>" % re.escape(package.encode()), manifest.read_bytes()) is not None


def _package_folders(package: str, file: Path) -> Iterator[Path]:
    """Yields the folders in which a ROS package may be, nearest first."""
    for folder in dict.fromkeys([*file.parents, *file.resolve().parents, *_search_path("ROS_PACKAGE_PATH")]):
        yield folder if _is_package(folder, package) else folder / package
        yield folder / package  # a repository often holds a package of its own name
    for folder in _search_path("ROS_PACKAGE_PATH"):
        for pattern in ("*", "*/*"):
            yield from (found for found in sorted(folder.glob(pattern)) if _is_package(found, package))
    yield from (prefix / "share" / package for prefix in _search_path("AMENT_PREFIX_PATH"))


def packages(names: list[str]) -> set[str]:
    """Returns the ROS packages that these `package://` or `model://` URIs refer to."""
    return {found[1] for name in names if (found := _PACKAGE.match(slashed(name)))}


def _candidates(name: str, file: Path, folders: list[Path], own_package: bool) -> Iterator[Path]:
    if found := _PACKAGE.match(name):
        endings = dict.fromkeys([found[2], unquote(found[2])])
        yield from (folder / ending for folder in _package_folders(found[1], file) for ending in endings)
        if own_package:
            yield from (folder / ending for folder in (*folders, file.parent.parent) for ending in endings)
    else:
        name = url2pathname(re.sub("^file://(localhost(?=/))?", "", name)) if name.startswith("file://") else name
        yield from (folder / os.path.expanduser(name) for folder in folders)


def locate(element: Element, name: str, folders: list[Path], own_package: bool = False) -> Path:
    """Finds the file that `element` calls `name`, which is relative to one of `folders` or is a URI.

    With `own_package`, a package that is found nowhere is taken to be the model's own folder under another name.
    """
    tried: dict[str, None] = {}
    for candidate in _candidates(slashed(name), source(element), folders, own_package):
        if os.path.isfile(candidate):
            return candidate
        tried[repr(str(candidate))] = None
    remedy = " Add the folder that holds the package to ROS_PACKAGE_PATH." if packages([name]) else ""
    raise FileNotFoundError(
        f"the {element.tag} file '{name}' in {location(element)} does not exist. Looked for {', '.join(tried)}.{remedy}"
    )
