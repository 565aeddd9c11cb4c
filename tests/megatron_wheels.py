"""Releases of megatron-core beside the installed one.

From 0.17 the wheel holds Megatron-LM's argument parser, but asks for Python 3.12. Its Python runs on 3.11
too, so pip is told to fetch it for 3.12, and it is unzipped once into the virtual environment.
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

OLDEST_WITH_PARSER, NEWEST = "0.17.1", "0.21.0"
_CACHE = Path(sys.prefix) / "megatron-wheels"


def wheel_folder(version):
    """The folder to put first on the import path."""
    folder = _CACHE / version
    _CACHE.mkdir(exist_ok=True)
    with FileLock(_CACHE / "lock"):
        if not folder.is_dir():
            with tempfile.TemporaryDirectory(dir=_CACHE) as draft:
                download = ["download", "--quiet", "--no-deps", "--only-binary", ":all:", "--dest", draft]
                built_for = ["--python-version", "3.12", "--platform", "manylinux_2_28_x86_64"]
                pip = [sys.executable, "-m", "pip", *download, *built_for, f"megatron-core=={version}"]
                subprocess.run(pip, check=True)
                with zipfile.ZipFile(next(Path(draft).glob("*.whl"))) as wheel:
                    wheel.extractall(Path(draft) / version)
                (Path(draft) / version).rename(folder)
    return folder
