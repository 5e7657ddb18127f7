"""Exception types, and formatting of exceptions for the user."""

import errno
import os
from pathlib import Path


class UserError(Exception):
    """An error that the user can fix. The message is shown without a traceback."""


def summarize_error(error: BaseException) -> str:
    """Return the message of `error` as one line, to quote inside another message.

    The result is the first line, plus the later lines that hold the cause: the line after a trailing colon, or all
    lines of a Hugging Face Hub error.
    """
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    if type(error).__module__.startswith("huggingface_hub."):
        return " ".join(lines)
    return " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]


class JobInterrupted(Exception):
    """A job was asked to stop, and has saved the state from which it can resume."""


def describe_full_disk_error(error: BaseException | None, directory: Path) -> str | None:
    """Return a message for the user if a full disk caused `error`, else None.

    Libraries wrap OSError in other exception types, so this searches the message of each exception in the chain.
    """
    while error:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)):
            return f"the disk that holds {directory} is full. Free some space and run again; finished work is kept."
        error = error.__cause__ or error.__context__
    return None
