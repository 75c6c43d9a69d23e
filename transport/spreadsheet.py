"""Escapes text for CSV files that users open in a spreadsheet."""

_FORMULA_PREFIXES = ("=", "+", "-", "@", "＝", "＋", "－", "＠")


def escape_formula(cell: str) -> str:
    """Prevent CSV injection: prefix `cell` with an apostrophe if a spreadsheet would evaluate it."""
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_PREFIXES) else cell
