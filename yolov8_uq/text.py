"""Keeping users' names as text wherever they are written."""

import re
from typing import Any

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def csv_text(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def from_csv_text(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell


def latex_text(text: object) -> str:
    return str(text).translate(str.maketrans(_LATEX))
