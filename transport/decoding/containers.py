"""Converts workbooks and Parquet files to CSV, which the table parser then reads like any other.

The workbook and Parquet libraries are extras. They are imported when a file needs them.
"""

import csv
import datetime
import io
import re
from collections.abc import Iterator
from itertools import batched
from typing import IO, Any
lazy import zipfile

lazy import pyarrow as pa
lazy import python_calamine
lazy from pyarrow import csv as arrow_csv
lazy from pyarrow import parquet

from transport.decoding.diagnostics import DecodeDiagnostics
from transport.decoding.fields.numbers import is_number
from transport.decoding.parameters import FILE_PARAMETERS
from transport.decoding.tabular.header import join_multiline_cells
from transport.errors import format_missing_extra

_ROWS_PER_CHUNK = 4096
_THREE_DECIMALS = re.compile(r"-?\d+\.\d{3}")


class ContainerError(Exception):
    """The file cannot be converted. The message completes a sentence that starts with the file's name."""


def convert_workbook(
    file: IO[bytes], sheet_name: str | None, diagnostics: DecodeDiagnostics
) -> Iterator[bytes]:
    """Yield one sheet of an Excel or OpenDocument workbook as chunks of CSV, or raise `ContainerError`."""
    try:
        workbook_class = python_calamine.CalamineWorkbook
    except ImportError as error:
        raise ContainerError(f"is a workbook, and {format_missing_extra('workbook')}") from error
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > FILE_PARAMETERS.max_workbook_bytes:
                    raise ContainerError("is too large a workbook; save the sheet as CSV")
        file.seek(0)
        sheet = _select_sheet(workbook_class.from_filelike(file), sheet_name, diagnostics)
        for rows in batched(sheet.iter_rows(), _ROWS_PER_CHUNK, strict=False):
            text = io.StringIO()
            if len(rows[0]) == 1:  # A CSV file that was opened with the wrong separator has a line per cell.
                text.writelines(f"{_format_cell(cell)}\n" for (cell,) in rows)
            else:
                csv.writer(text).writerows(map(_format_cell, row) for row in rows)
            yield text.getvalue().encode(errors="replace")
    except ContainerError, KeyboardInterrupt, SystemExit, GeneratorExit:
        raise
    except BaseException as error:  # A panic in the Rust library is not an Exception.
        raise ContainerError(f"is not a readable workbook ({error}); unpack a zip archive first") from error


def _select_sheet(workbook: Any, sheet_name: str | None, diagnostics: DecodeDiagnostics) -> Any:
    worksheets = [
        each for each in workbook.sheets_metadata if each.typ == python_calamine.SheetTypeEnum.WorkSheet
    ]
    names = [each.name for each in worksheets]
    if sheet_name is not None:
        if not (matches := [name for name in names if name.casefold() == sheet_name.casefold()]):
            raise ContainerError(f"has no sheet {sheet_name!r}. Give --sheet with one of {names}")
        return workbook.get_sheet_by_name(matches[0], load_merged_cells=False)
    names = [
        each.name for each in worksheets if each.visible == python_calamine.SheetVisibleEnum.Visible
    ] or names
    if len(names) > 1:
        row_counts = {
            name: _count_numeric_rows(workbook.get_sheet_by_name(name, load_merged_cells=False))
            for name in names
        }
        min_count = FILE_PARAMETERS.min_sheet_fraction * max(row_counts.values())
        names = [name for name in names if row_counts[name] > min_count] or names[:1]
        if len(names) > 1:
            raise ContainerError(f"has several sheets of numbers. Give --sheet with one of {names}")
        diagnostics.record_inference(names[0], "the sheet to read", "the others have few numbers", "sheet")
    sheet = workbook.get_sheet_by_name(names[0], load_merged_cells=False)
    if not sheet.height:
        raise ContainerError("is an empty workbook")
    return sheet


def _count_numeric_rows(sheet: Any) -> int:
    rows = sheet.iter_rows() if sheet.height else ()
    return sum(
        any(is_number(str(cell)) for cell in row if isinstance(cell, str | int | float)) for row in rows
    )


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        text = f"{cell:.15g}"  # A spreadsheet shows 15 digits; further ones are rounding noise.
        # A fourth decimal shows that the point in 1.234 is not a thousands separator.
        return f"{text}0" if _THREE_DECIMALS.fullmatch(text) else text
    if isinstance(cell, datetime.date | datetime.time):
        return cell.isoformat()
    return " ".join(str(cell).split())


def convert_parquet(file: IO[bytes], diagnostics: DecodeDiagnostics) -> Iterator[bytes]:
    """Yield a Parquet file as chunks of CSV, or raise `ContainerError`."""
    try:
        file_class = parquet.ParquetFile
    except ImportError as error:
        raise ContainerError(f"is a Parquet file, and {format_missing_extra('parquet')}") from error
    try:
        for index, batch in enumerate(file_class(file).iter_batches(_ROWS_PER_CHUNK, use_threads=False)):
            table = pa.Table.from_batches([batch])
            while any(pa.types.is_struct(field.type) for field in table.schema):
                table = table.flatten()
            columns = [
                column for column, field in enumerate(table.schema) if _is_scalar_field(field, diagnostics)
            ]
            output = io.BytesIO()
            arrow_csv.write_csv(
                table.select(columns), output, arrow_csv.WriteOptions(include_header=index == 0)
            )
            yield join_multiline_cells(output.getvalue().decode(errors="replace")).encode()
    except (pa.ArrowException, OSError, ValueError) as error:
        raise ContainerError(f"is not a readable Parquet file ({' '.join(str(error).split())})") from error


def _is_scalar_field(field: Any, diagnostics: DecodeDiagnostics) -> bool:
    if field.name.startswith("__index_level_") and pa.types.is_integer(field.type):
        return False  # The row numbers of a pandas frame.
    if pa.types.is_nested(field.type) or "binary" in str(field.type):
        diagnostics.record_inference(field.name, "not a channel", "it holds lists or bytes")
        return False
    return True
