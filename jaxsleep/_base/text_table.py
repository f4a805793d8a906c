"""Renders small tables as plain text, or as escaped HTML for notebooks."""

import html
from collections.abc import Sequence
from typing import NamedTuple


class TextTable(NamedTuple):
    """Holds a table of strings with a title and a footer. No cell is ever interpreted as markup."""

    title: str
    header: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    footer: str = ""

    def text(self) -> str:
        rows = [self.header, *self.rows] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(filter(None, [self.title, *lines, self.footer]))

    def html(self) -> str:
        def cells(tag: str, row: Sequence[str]) -> str:
            return f"<tr>{''.join(f'<{tag} {_LEFT}>{html.escape(cell)}</{tag}>' for cell in row)}</tr>"

        body = "".join(cells("td", row) for row in self.rows)
        table = f"<table><thead>{cells('th', self.header)}</thead><tbody>{body}</tbody></table>" if body else ""
        footer = f"<small>{html.escape(self.footer)}</small>" if self.footer else ""
        # These classes stop MathJax from typesetting text between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(self.title)}</b>{table}{footer}</div>'


_LEFT = 'style="text-align: left"'
