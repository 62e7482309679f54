"""Reads a notebook that may be damaged, old or hostile, and writes one back."""

import json
import logging
import warnings
from typing import Any, NamedTuple

import nbformat

from pysb_kernel.batch.errors import BadInput

MAX_CELLS = 10_000
MAX_NESTING = 100
KERNELSPEC = {"name": "pysb", "display_name": "Python (sandboxed)", "language": "python"}

_FIRST_MINOR_WITH_IDS = 5
_nbformat: Any = nbformat  # It has no type annotations.


class Notebook(NamedTuple):
    document: Any  # format 4, with no outputs
    notes: list[str]

    def code_cells(self) -> list[tuple[int, Any]]:
        """The cells to run, each with its place in the notebook, counted from 1."""
        return [
            (number, cell)
            for number, cell in enumerate(self.document["cells"], 1)
            if cell["cell_type"] == "code"
            and cell["source"].strip()
            and not has_tag(cell, "skip-execution")
        ]

    def to_bytes(self) -> bytes:
        text: str = _nbformat.v4.writes(_nbformat.from_dict(self.document))
        # A lone surrogate can only be inside a string, where this spells JSON's own escape.
        return text.encode("utf-8", "backslashreplace") + b"\n"


def has_tag(cell: Any, tag: str) -> bool:
    tags = cell["metadata"].get("tags")
    return isinstance(tags, list) and tag in tags


def parse(content: bytes) -> Notebook:
    document, notes = _load_json(content), []
    version = document.get("nbformat") if isinstance(document, dict) else None
    if type(version) is not int:
        raise BadInput('It is JSON, but not a notebook: it has no "nbformat" number.')
    if not 1 <= version <= 4:
        raise BadInput(f"It has notebook format {version}. Save it in format 4.")
    _check_nesting(document)
    if version < 4:
        document = _upgraded(document, version)
        notes.append(f"Converted from notebook format {version}.")
    _clean(document)
    return Notebook(document, notes)


def _load_json(content: bytes) -> Any:
    if not content.strip():
        raise BadInput("The file is empty.")
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise BadInput(f"It is not valid JSON: {error.msg}, at {place}. Save it again.") from None
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise BadInput(f"It is not valid JSON: {error}. Save it again.") from None


def _too_deep() -> BadInput:
    return BadInput(f"Its JSON is nested more than {MAX_NESTING} levels deep.")


def _check_nesting(document: Any) -> None:
    level = [document]
    for _ in range(MAX_NESTING):
        members = (m for one in level for m in (one.values() if type(one) is dict else one))
        level = [member for member in members if type(member) in (dict, list)]
    if level:
        raise _too_deep()


def _upgraded(document: Any, version: int) -> Any:
    # nbformat would quote the notebook's text on the terminal.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            minor = document.get("nbformat_minor", 0)
            old = _nbformat.versions[version].to_notebook_json(document, minor=minor)
            return _nbformat.convert(old, 4)
    except Exception as error:  # The converters assume a sound notebook.
        raise BadInput(
            f"It has the old notebook format {version}, and cannot be converted "
            f"({type(error).__name__}: {str(error)[:200]}). Open and save it in Jupyter."
        ) from None
    finally:
        logging.disable(logging.NOTSET)


def _clean(document: Any) -> None:
    """Nothing that the file brought may pass for a result of this run."""
    cells, metadata = document.get("cells"), document.setdefault("metadata", {})
    if not isinstance(cells, list) or not isinstance(metadata, dict):
        raise BadInput('It needs a list of "cells" and an object of "metadata". Save it again.')
    if len(cells) > MAX_CELLS:
        raise BadInput(f"It has {len(cells):,} cells, and the limit is {MAX_CELLS:,}. Split it.")
    if type(document.get("nbformat_minor")) is not int:
        document["nbformat_minor"] = 0
    metadata.pop("widgets", None)
    metadata["kernelspec"] = dict(KERNELSPEC)
    for number, cell in enumerate(cells, 1):
        _clean_cell(cell, number)
        if document["nbformat_minor"] >= _FIRST_MINOR_WITH_IDS:
            cell.setdefault("id", f"pysb-{number}")


def _clean_cell(cell: Any, number: int) -> None:
    def damaged(what: str) -> BadInput:
        return BadInput(f"Cell {number} is damaged: {what}. Mend or remove it.")

    if not isinstance(cell, dict) or not isinstance(cell.get("cell_type"), str):
        raise damaged('it has no "cell_type"')
    source = cell.get("source", "")
    lines = source if isinstance(source, list) else [source]
    if not all(isinstance(line, str) for line in lines):
        raise damaged('its "source" is not text')
    if not isinstance(cell.setdefault("metadata", {}), dict):
        raise damaged('its "metadata" is not an object')
    attachments = cell.get("attachments", {})
    if not isinstance(attachments, dict) or any(
        not isinstance(bundle, dict) for bundle in attachments.values()
    ):
        raise damaged('its "attachments" are not objects')
    cell["source"] = "".join(lines)
    if cell["cell_type"] == "code":
        cell.update(outputs=[], execution_count=None)
        cell["metadata"].pop("execution", None)
