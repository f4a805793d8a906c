"""Reads XML files into trees whose elements remember where they were written, and writes them out for MuJoCo."""

import io
from html.parser import HTMLParser
from pathlib import Path
from typing import NoReturn, cast
from xml.etree import ElementTree

_SIZE_LIMIT = 64 * 2**20  # bytes in one XML file, whose tree takes many times as much memory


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


class _TreeReader(HTMLParser):
    """Builds a tree from the standard library's tolerant tokeniser, and refuses a file whose structure is broken.

    MuJoCo and ROS accept what a strict parser does not, so models are full of it: dashes within a comment, something
    before the declaration, a bare ampersand, no space between attributes. A recovering parser silently drops content.
    """

    CDATA_CONTENT_ELEMENTS = RCDATA_CONTENT_ELEMENTS = ()  # type: ignore[assignment, misc]

    def __init__(self, file: Path, included: bool) -> None:
        super().__init__()
        self._file, self._included = file, included
        self._open: list[ElementTree.Element] = []
        self._root: ElementTree.Element | None = None

    def read(self, text: str) -> ElementTree.Element:
        self.feed(io.StringIO(text, newline=None).read())
        if self._open:
            self._refuse("the file ends too early, or a quote or a comment is not closed")
        if self._root is None:
            raise ValueError(f"{self._file.name!r} is {'not XML text' if text.strip() else 'empty'}")
        return self._root

    def _refuse(self, cause: str) -> NoReturn:
        place = f"line {self.getpos()[0]} of {self._file.name!r}"
        raise ValueError(f"broken XML in {place}: {cause}. Correct that line, or get a complete copy.")

    def _check_root(self, tag: str) -> None:
        if self._root is not None:
            self._refuse("there is a second root element")
        if not self._included and tag not in ("mujoco", "robot"):
            remedy = " Load the file that includes it." if tag == "mujocoinclude" else ""
            wanted = "<mujoco> for MJCF or <robot> for URDF"
            raise ValueError(f"{self._file.name!r} starts with <{tag}>, not with {wanted}.{remedy}")

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if not self._open:
            self._check_root(tag)
        attributes = {name: value for name, value in attrs if value is not None}
        if len(attributes) != len(attrs):
            self._refuse(f"an attribute of <{tag}> is given twice, or has no value in quotes")
        element = SourceElement(tag, attributes)
        element.file, element.line = self._file, self.getpos()[0]
        if self._open:
            self._open[-1].append(element)
        else:
            self._root = element
        self._open.append(element)

    def handle_endtag(self, tag: str) -> None:
        if not self._open or self._open.pop().tag != tag:
            self._refuse("mismatched tag")

    def handle_data(self, data: str) -> None:
        if self._open and not len(self._open[-1]):
            self._open[-1].text = (self._open[-1].text or "") + data

    def unknown_decl(self, data: str) -> None:
        self.handle_data(data.removeprefix("CDATA["))

    def handle_decl(self, decl: str) -> None:
        if "<!ENTITY" in decl:
            self._refuse("it declares an entity, which MuJoCo does not read either; write its text in place")


def _check_size(file: Path, size: int) -> None:
    if size > _SIZE_LIMIT:
        raise ValueError(
            f"{file.name!r} is larger than {_SIZE_LIMIT // 2**20} MiB, the limit for an MJCF or URDF file. Check that "
            "it is the right file, or move its inline meshes into STL or OBJ files."
        )


def parse_text(text: str, file: Path) -> ElementTree.Element:
    """Reads a model as if it were the content of this file."""
    _check_size(file, len(text))
    return _TreeReader(file, False).read(text)


def parse(file: Path, included: bool = False) -> ElementTree.Element:
    """Reads a model file into a tree. Only an included file may have a root other than <mujoco> or <robot>."""
    from bs4 import UnicodeDammit  # part of the optional extra

    with file.open("rb") as stream:
        data = stream.read(_SIZE_LIMIT + 1)
    _check_size(file, len(data))
    return _TreeReader(file, included).read(UnicodeDammit(data, user_encodings=["utf-8"]).unicode_markup or "")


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
