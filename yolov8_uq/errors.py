"""The one exception that means "the input is wrong", as opposed to "the program is"."""


class InputError(ValueError):
    """A mistake that the user can mend. The message names the file or setting and the remedy."""


def require(condition: object, message: str) -> None:
    """Raise `InputError` unless `condition` holds."""
    if not condition:
        raise InputError(message)
