"""Read a matrix from a text file, as NumPy, MATLAB, ImageJ, pandas and spreadsheets save it."""

import codecs
import csv
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# A spreadsheet's error values, such as #N/A and #DIV/0!, are cells and not comments.
_COMMENT_PATTERN = r"^\s*(?:%|sep=).*|(?:^|\s)#(?!N/A|[A-Z/0]+[!?]|#+[,;\t]).*"
_BOOLEANS = {"true": 1.0, "false": 0.0}
# "1,234" has either a decimal comma or a thousands separator.
_AMBIGUOUS_NUMBER_PATTERN = r"[+-]?[1-9]\d{0,2},\d{3}"
# A shorter sequence 0, 1, ... is a plausible row of a mask.
_MIN_INDEX_LENGTH = 3


def _split_cells(text: str) -> dict[int, list[str]]:
    """Return the cells of each line that has any, by line number."""
    lines = [re.sub(_COMMENT_PATTERN, "", line) for line in text.splitlines()]
    # The last line is data, whereas the first may be a title. A comma comes last, because it may be a decimal mark.
    last_line = next((line.strip(" ;\t") for line in reversed(lines) if re.search(r"\w", line)), "")
    delimiter = next((character for character in ";\t|," if character in last_line), None)
    if delimiter == "," and re.search(r"\d\s+[-+\d]", last_line):
        delimiter = None
    rows = {}
    for line_number, line in enumerate(lines, start=1):
        unbracketed = re.sub(r"[][]", "", line)
        cells = (
            next(csv.reader([unbracketed], delimiter=delimiter, skipinitialspace=True))
            if delimiter
            else unbracketed.split()
        )
        cells = [cell.strip(" \t;\xa0") for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[line_number] = cells
    return rows


def _parse_number(cell: str) -> float | None:
    """Return the value of a number, a fraction or a Boolean, or None for any other text."""
    text = cell.lower().replace(",", ".").replace("\N{MINUS SIGN}", "-")
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    numerator, _, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator or 1)
    except (ValueError, ZeroDivisionError):
        return None


def _is_column_header(cells: list[str]) -> bool:
    """Return whether `cells` hold no number, or the column indices that pandas writes."""
    labels = cells if cells[0] else cells[1:]
    is_index = labels == [str(index) for index in range(len(labels))] and len(cells) >= _MIN_INDEX_LENGTH
    return is_index or all(_parse_number(cell) is None for cell in cells)


def read_text_matrix(path: Path) -> NDArray[np.float64]:
    """Read one row from each line, skipping comments, titles, column headers and the row labels below an empty header.

    Raises:
        ValueError: A cell is not a number or is ambiguous, or the rows differ in length.
    """
    content = path.read_bytes()
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    rows = _split_cells(content.decode(encoding, errors="replace"))
    has_row_labels = False
    for line_number, cells in list(rows.items()):
        if not _is_column_header(cells):
            break
        has_row_labels = not cells[0]
        del rows[line_number]
    if not rows:
        raise ValueError("the file contains no row of numbers.")
    if has_row_labels or not any(cells[0] for cells in rows.values()):
        rows = {line_number: cells[1:] for line_number, cells in rows.items()}

    comma_cells = [cell for cells in rows.values() for cell in cells if "," in cell]
    if comma_cells and all(re.fullmatch(_AMBIGUOUS_NUMBER_PATTERN, cell) for cell in comma_cells):
        raise ValueError(
            f"the comma in {comma_cells[0]!r} is ambiguous: use a decimal point and no thousands separator."
        )
    matrix: list[list[float | None]] = []
    for line_number, cells in rows.items():
        values = [_parse_number(cell) for cell in cells]
        if None in values:
            raise ValueError(f"line {line_number} contains {cells[values.index(None)]!r}; expected a number.")
        if matrix and len(values) != len(matrix[0]):
            raise ValueError(f"line {line_number} has {len(values)} values, but the first row has {len(matrix[0])}.")
        matrix.append(values)
    return np.array(matrix, float)
