"""Validation and writing of the commands' output files."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from transport.errors import UserError


def validate_output_paths(paths: Iterable[Path], *, input_path: Path) -> None:
    """Check `paths` before a long computation starts.

    Raises:
        UserError: If a path's parent directory does not exist, or a path is the same file as `input_path`.
    """
    for path in paths:
        if not path.parent.is_dir():
            raise UserError(
                f"Cannot write {path}: there is no directory {path.parent}. Create it, or use another path."
            )
        if path.exists() and input_path.exists() and path.samefile(input_path):
            raise UserError(f"{path} is the log itself, which would be overwritten. Use another path.")


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`. Raises UserError if that fails."""
    with open_output(path, "wb") as file:
        file.write(content)


@contextmanager
def open_output(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open `path` for writing, and convert an `OSError` while it is open to a `UserError`."""
    try:
        with path.open(mode, **options) as file:
            yield file
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Use another path.") from error
