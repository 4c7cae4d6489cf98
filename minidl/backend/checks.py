"""Checks on the values in an array, which on a GPU cannot always be read at once."""

from minidl.backend.device import Array


def refuse_where(bad: Array, values: Array, error: type[Exception], message: str) -> None:
    """Raise `error` if any of `bad` is true. "{value}" in `message` becomes the first offender in `values`."""
    if bad.any():
        raise error(message.replace("{value}", str(values[bad].ravel()[0].item())))
