"""The exception for errors that a user can fix, and escaping of untrusted text in messages."""


class UserError(Exception):
    """An error whose message is one line with the cause and the fix. Commands print it with no traceback."""


def format_missing_extra(extra: str) -> str:
    """Return the clause that tells the user to install `extra`."""
    return f"the {extra} extra is not installed (in edgesketch's source directory: pip install '.[{extra}]')"


def escape_unprintable(text: str) -> str:
    r"""Return `text` with each unprintable character replaced by its Python escape sequence.

    Device names are untrusted, so this prevents log injection and terminal escape sequences.

    >>> print(escape_unprintable("°C\n\x1b[2J"))
    °C\n\x1b[2J
    """
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
