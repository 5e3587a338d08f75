"""CSV and TSV, read as text so that no id changes."""

import csv
from collections.abc import Iterable, Iterator
from itertools import chain, islice

import polars as pl

from slaterank import limits
from slaterank.errors import DataError
from slaterank.io.formats import raw
from slaterank.io.formats.raw import IsHeader, RawBatch, Wanted, fold, open_text
from slaterank.io.storage import Place

_HEADER_LINES = 50  # a title or notes may stand above the header
_SEPARATORS = ",;\t|"
_TOTALS = ("total", "totals", "grand_total", "sum", "合计", "总计")


def read_delimited(file: Place, wanted: Wanted, is_header: IsHeader) -> Iterator[RawBatch]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.CSV_CELL_BYTES))
    with open_text(file) as text:
        if not (head := list(islice(text, _HEADER_LINES))):
            return
        skipped, separator = _find_header(head, is_header)
        table = _Table(file, chain(head[skipped:], text), separator, skipped)
        chosen = {name: at for at, name in enumerate(table.names) if name and wanted(name)}
        if twice := [name for name in chosen if table.names.count(name) > 1]:
            raise DataError(f"{file} has two columns named '{twice[0]}'. Rename one, or add a header.")
        start = 0
        for rows in table.batches():
            cells = {name: [row[at] for row in rows.values()] for name, at in chosen.items()}
            columns = {name: pl.Series(texts, dtype=pl.String).str.strip_chars() for name, texts in cells.items()}
            yield RawBatch(str(file), table.names, columns, len(rows), start, list(rows))
            start += len(rows)


class _Table:
    """The checked rows under a header."""

    def __init__(self, file: Place, lines: Iterable[str], separator: str, skipped: int) -> None:
        self._file = file
        self._separator = separator
        self._skipped = skipped
        self._header: list[str] = []
        self._reader = csv.reader(self._lines_with_quote_check(lines), delimiter=separator, skipinitialspace=True)
        self._header = next(self._reader)
        self.names = [cell.strip() for cell in self._header]
        while self.names and not self.names[-1]:
            self.names.pop()

    def batches(self) -> Iterator[dict[int, list[str]]]:
        """Rows by their line number."""
        rows: dict[int, list[str]] = {}
        size = 0
        last_line = self._skipped + 1
        for row in self._reader:
            first_line = last_line + 1
            last_line = self._skipped + self._reader.line_num
            text = "".join(row).strip()
            if not text or row == self._header:  # files that were joined end to end repeat their header
                continue
            self._check(row, first_line, last_line)
            if size > raw.TEXT_BATCH_CHARACTERS or len(rows) == raw.BATCH_ROWS:
                yield rows
                rows = {}
                size = 0
            rows[first_line] = row
            size += len(text)
        if rows and fold(rows[max(rows)][0]) in _TOTALS:
            raise DataError(f"{self._file}, line {max(rows):,}: this row holds a spreadsheet's totals. Remove it.")
        yield rows

    def _check(self, row: list[str], first_line: int, last_line: int) -> None:
        width = len(self.names)
        if len(row) < width or "".join(row[width:]).strip():
            raise DataError(
                f"{self._file}, line {first_line:,}: {len(row)} cells under a header of {width}."
                f" Quote cells that hold {self._separator!r}, and give every row all its cells."
            )
        if last_line > first_line and any(map(self._has_swallowed_rows, row)):
            raise DataError(
                f"{self._file}, line {first_line:,}: a quote is opened and swallows the next rows. Close it."
            )

    def _has_swallowed_rows(self, cell: str) -> bool:
        breaks = cell.rstrip().count("\n")
        width = len(self.names)
        return width > 2 and breaks > 0 and cell.count(self._separator) == breaks * (width - 1)

    def _lines_with_quote_check(self, lines: Iterable[str]) -> Iterator[str]:
        """Spark escapes a quote with a backslash. Such a line is a whole row only when it is read that way."""
        for number, line in enumerate(lines, self._skipped + 1):
            if '\\"' in line and self._is_row(line, escape="\\") and not self._is_row(line, escape=None):
                raise DataError(
                    f'{self._file}, line {number:,}: a quote is escaped with a backslash (\\"), where CSV doubles it'
                    """ (""). In Spark, write the file with .option("escape", '"'), or as Parquet."""
                )
            yield line

    def _is_row(self, line: str, escape: str | None) -> bool:
        try:
            cells = next(csv.reader([line], delimiter=self._separator, escapechar=escape, strict=True))
        except csv.Error:
            return False
        return len(cells) == len(self._header)


def _find_header(lines: list[str], is_header: IsHeader) -> tuple[int, str]:
    """The first line and separator that show the known columns; else the wordiest, for the error to quote."""
    attempts = [
        (at, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True), []))
        for at, line in enumerate(lines)
        for separator in _SEPARATORS
    ]
    for at, separator, cells in sorted(attempts, key=lambda attempt: (attempt[0], -len(attempt[2]))):
        if is_header({fold(cell) for cell in cells}):
            return at, separator
    at, separator, _ = max(attempts, key=lambda attempt: sum(cell[:1].isalpha() for cell in attempt[2]))
    return at, separator
