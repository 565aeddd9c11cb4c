"""Loads a script's text, and finds the files that it sources."""

import os
from collections.abc import Iterator
from pathlib import Path

from pipeline.ingest.text import detect_encoding, read_bytes
from pipeline.launch.shell.text import HOLE
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_SCRIPT_BYTES

_MOST_PATH_PARTS = 40


def load_code(path: Path) -> tuple[str, str]:
    """The text and its encoding. Encoding it again gives the same bytes, mark and line ends included."""
    data = read_bytes(path, MAX_SCRIPT_BYTES)
    encoding = detect_encoding(data[:4096]).removesuffix("-sig")
    if encoding in ("utf-16", "utf-32"):
        encoding += "-le" if data[0] == 0xFF else "-be"
    try:
        code = data.decode(encoding, "surrogateescape")
    except UnicodeError:
        code = "\0"
    if "\0" in code:
        raise InputError(f"{path} is not a text file, so it is no launch script.")
    if "\r" in code and "\n" not in code:
        raise InputError(f"{path} ends its lines with a bare carriage return. Save it with Unix line ends.")
    return code, encoding


def find_sourced(written: str, sourcing: Path, script: Path) -> Path | None:
    """The file that `sourcing`, which is the script or a file that it sourced, means by `written`.

    Only files in the script's folder or its git checkout are found: a script from someone else
    must not make us read, and quote, any file on the machine.
    """
    # os.path, since pathlib raises for a name that is too long or a loop of links.
    folder = Path(os.path.realpath(script.parent))
    root = next((each for each in (folder, *folder.parents) if os.path.exists(each / ".git")), folder)  # noqa: PTH110
    # The working directory is unknown. It is mostly the script's folder or the top of the checkout.
    bases = (sourcing.parent, folder, root)
    for candidate in (base / path for path in _readings(written) for base in bases):
        real = Path(os.path.realpath(candidate))
        if real.is_relative_to(root) and os.path.isfile(real):  # noqa: PTH113
            return real
    return None


def _readings(written: str) -> Iterator[str]:
    if HOLE in written:
        # As in "$(dirname "$0")/models/qwen.sh": the unknown part is taken for a folder.
        _, _, rest = written.rpartition(HOLE)
        if rest.startswith("/") and written.startswith(HOLE):
            yield rest.lstrip("/")
        return
    yield written
    # A path on the cluster, as /workspace/scripts/models/qwen.sh, of which the checkout has the end.
    parts = written.split("/")[-_MOST_PATH_PARTS:]
    yield from ("/".join(parts[start:]) for start in range(1, len(parts) - 1))
