"""Errors that a user can fix, and how a command shows them."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: "try again later"


class UserError(Exception):
    """A bad flag, file or model. The message names the cause and the fix; no traceback shows."""

    status = EXIT_BAD_INPUT


class RunFailed(UserError):
    """The input was fine, but the run can't go on."""

    status = EXIT_FAILED


class BadRow(UserError):
    """One row can't be used. Whoever catches it adds the file and the row."""


def is_out_of_memory(error: BaseException) -> bool:
    """By name, so that this file needs no torch."""
    is_named_so = type(error).__name__ in ("OutOfMemoryError", "MemoryError")
    return is_named_so or "can't allocate memory" in str(error)


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def named(error: BaseException) -> str:
    """Its type and its first line, as a traceback ends."""
    return f"{type(error).__name__}: {first_line(error)}"


@contextmanager
def one_line_errors() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(error.status) from None
    except KeyboardInterrupt:  # before any training, so there is nothing to save
        raise SystemExit(130) from None
