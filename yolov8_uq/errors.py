"""The one exception that means "the input is wrong", as opposed to "the program is"."""

from collections.abc import Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """A mistake that the user can mend. The message names the file or setting and the remedy."""


def require(condition: object, message: str) -> None:
    """Raise `InputError` unless `condition` holds."""
    if not condition:
        raise InputError(message)


@contextmanager
def concerning(source: object) -> Iterator[None]:
    """Put `source`, such as a file, before the message of an `InputError` in the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
