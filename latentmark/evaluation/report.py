"""A benchmark's result, as Markdown and as JSON."""

import json
import platform
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, is_dataclass
from importlib.metadata import version
from typing import Any

import torch

# Longer cells, such as error messages, overflow their column instead of widening every row.
MAX_COLUMN_WIDTH = 28


@dataclass(frozen=True)
class Report:
    """The same result for programs and for people.

    Attributes:
        metrics: The top-level entries of the JSON document. Dataclasses in it become objects.
        markdown_blocks: Paragraphs and tables.
    """

    metrics: dict[str, Any]
    markdown_blocks: list[str]

    def to_markdown(self) -> str:
        return "\n\n".join(self.markdown_blocks)

    def to_json(self, settings: Mapping[str, Any]) -> str:
        """Serialize the metrics with the command's `settings` and the software versions."""
        software = {"latentmark": version("latentmark"), "torch": torch.__version__, "platform": platform.platform()}
        document = {"settings": settings, "software": software, **self.metrics}
        return json.dumps(document, indent=2, default=_convert_to_json)


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Return an aligned Markdown table. Short rows are padded with empty cells, and cells are escaped."""
    lines = [[_escape_cell(cell) for cell in row] + [""] * (len(header) - len(row)) for row in (header, *rows)]
    widths = [min(max(map(len, column)), MAX_COLUMN_WIDTH) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _convert_to_json(value: object) -> object:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else str(value)


def _escape_cell(cell: object) -> str:
    text = "".join(character if character.isprintable() else " " for character in str(cell))
    return text.replace("|", r"\|").replace("<", "&lt;")
