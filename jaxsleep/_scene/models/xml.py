"""Reads XML files into trees whose elements remember where they were written, and writes them out for MuJoCo."""

import json
import re
from pathlib import Path
from typing import NoReturn, cast
from xml.etree import ElementTree
from xml.parsers import expat

_SIZE_LIMIT = 64 * 2**20  # bytes in one XML file, whose tree takes many times as much memory
_DECLARED = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["'](?!utf-?(?:16|32))([\w.-]+)""", re.IGNORECASE)


class SourceElement(ElementTree.Element):
    """Records the file and the line in which an element was written."""

    file: Path
    line: int


def location(element: ElementTree.Element) -> str:
    """Describes where an element was written, for use in a message."""
    return f"line {element.line} of {element.file.name!r}" if isinstance(element, SourceElement) else "an added element"


def source(element: ElementTree.Element) -> Path:
    """Returns the file in which a parsed element was written."""
    return cast(SourceElement, element).file


def _text(file: Path) -> str:
    with file.open("rb") as stream:
        data = stream.read(_SIZE_LIMIT + 1)
    if len(data) > _SIZE_LIMIT:
        raise ValueError(
            f"{file.name!r} is larger than {_SIZE_LIMIT // 2**20} MiB, the limit for an MJCF or URDF file. Check that "
            "it is the right file, or move its inline meshes into STL or OBJ files."
        )
    # A declaration that reads as ASCII is not in UTF-16, whatever it says. JSON marks the wide encodings as XML does.
    encoding = declared[1].decode() if (declared := _DECLARED.match(data)) else json.detect_encoding(data)
    try:
        text = data.decode(encoding, "surrogateescape")  # a stray byte does no harm in a comment
    except (LookupError, UnicodeError):
        raise ValueError(f"{file.name!r} cannot be read as {encoding} text. Save it as UTF-8.") from None
    if text.lstrip()[:1] not in ("<", ""):
        raise ValueError(f"{file.name!r} is not XML text, so it is neither MJCF nor URDF")
    # MuJoCo and ROS accept what strict XML does not, so models are full of it: dashes within a comment, something
    # before the declaration, a bare ampersand, no space between attributes.
    text = re.sub(r"\r\n?", "\n", text).rstrip("\x1a\0")
    text = re.sub(r"<!--.*?-->|<\?.*?\?>", lambda found: "\n" * found[0].count("\n"), text, flags=re.DOTALL)
    text = re.sub(r'(="[^"<]*")(?=[\w:]+=)', r"\1 ", re.sub(r"&(?!#?\w+;)", "&amp;", text))
    if not text.strip():
        raise ValueError(f"{file.name!r} is empty")
    if stray := re.search("[\udc80-\udcff]", text):
        line = text.count("\n", 0, stray.start()) + 1
        raise ValueError(
            f"line {line} of {file.name!r} is not {encoding} text. Save it as UTF-8, or declare its encoding."
        )
    return text


def _check_root(file: Path, tag: str) -> None:
    if tag not in ("mujoco", "robot"):
        remedy = " Load the file that includes it." if tag == "mujocoinclude" else ""
        raise ValueError(f"{file.name!r} starts with <{tag}>, not with <mujoco> for MJCF or <robot> for URDF.{remedy}")


def parse(file: Path, included: bool = False) -> ElementTree.Element:
    """Reads a model file into a tree. Only an included file may have a root other than <mujoco> or <robot>."""
    # Namespaces are off, because URDF files use prefixes that they never declare.
    parser, builder = expat.ParserCreate(), ElementTree.TreeBuilder(element_factory=SourceElement)

    def start(tag: str, attributes: dict[str, str]) -> None:
        element = cast(SourceElement, builder.start(tag, attributes))
        element.file, element.line = file, parser.CurrentLineNumber

    def start_root(tag: str, attributes: dict[str, str]) -> None:
        _check_root(file, tag)  # before a large file of another format is built into a tree
        parser.StartElementHandler = start
        start(tag, attributes)

    def refuse_entity(*_: object) -> NoReturn:
        raise ValueError(
            f"line {parser.CurrentLineNumber} of {file.name!r} uses an entity from another file, which is never read. "
            "Write its text in place, or use <include> in MJCF."
        )

    parser.StartElementHandler = start if included else start_root
    parser.EndElementHandler, parser.CharacterDataHandler = builder.end, builder.data
    # Expat opens no other file, and would leave these entities out without an error.
    parser.ExternalEntityRefHandler = parser.SkippedEntityHandler = refuse_entity
    try:
        parser.Parse(_text(file), True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code).replace("no element found", "the file ends too early")
        raise ValueError(
            f"broken XML in line {error.lineno} of {file.name!r}: {cause}. Correct that line, or get a complete copy."
        ) from None
    return builder.close()


def serialised(root: ElementTree.Element, locations: list[str]) -> str:
    """Writes the tree with one element to a line, and extends `locations` so that line n is `locations[n - 1]`.

    Line numbers continue from the trees written before, because MuJoCo's errors give a line but no file.
    """
    before = "\n" * len(locations)
    for element in root.iter():
        locations.append(location(element))
        if element.tag == "text" and (element.text or "").strip():  # MJCF's only element with content
            element.set("data", element.text or "")
        element.text = "\n" if len(element) else None
        for child in element:
            child.tail = None if child is element[-1] else "\n"
    return before + ElementTree.tostring(root, "unicode")
