"""Who is recorded as the author of a stored result."""

import getpass
import os


def current_author() -> str:
    try:
        return os.environ.get("STAGEWISE_AUTHOR") or getpass.getuser()
    except (KeyError, OSError):
        return "unknown"
