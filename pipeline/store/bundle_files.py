"""A bundle's files: one Parquet file per table and a manifest of their hashes, in a folder or a zip file."""

import hashlib
import json
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pipeline.spec.errors import InputError
from pipeline.spec.units import MIB
from pipeline.store.failures import first_line, using_scratch
from pipeline.store.migrations import latest_version

BUNDLE_FORMAT = 1
"""Of the layout: a manifest and Parquet files. Their tables have the format of the store that wrote them."""
MANIFEST = "bundle.json"
_TABLE_FILE = re.compile(r"[a-z0-9_]+\.parquet")
# What reading a broken, encrypted or oddly compressed zip file raises.
_UNREADABLE = (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error)


def damaged_bundle(path: Path, detail: str) -> InputError:
    return InputError(
        f"The bundle {path} is damaged: {detail}. Nothing was imported. Copy or export it again."
    )


def _sha256(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def new_bundle(draft: Path, zipped: bool) -> Iterator[Path]:
    """A folder for Parquet files. Afterwards `draft` is their bundle, with its manifest."""
    folder = draft.with_name("tables") if zipped else draft
    folder.mkdir()
    yield folder
    files = {file.name: _sha256(file) for file in sorted(folder.iterdir())}
    manifest = {"format": BUNDLE_FORMAT, "store_format": latest_version(), "sha256": files}
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    if zipped:
        with zipfile.ZipFile(draft, "w") as archive:
            for name in (MANIFEST, *files):
                archive.write(folder / name, name)


def check_replaceable(target: Path, replace: bool) -> None:
    if not target.exists():
        return
    try:
        names = [entry.name for entry in target.iterdir()] if target.is_dir() else _zipped_names(target)
    except _UNREADABLE:
        names = [target.name]
    if names and not (
        MANIFEST in names and all(name == MANIFEST or _TABLE_FILE.fullmatch(name) for name in names)
    ):
        raise InputError(f"{target} exists, and holds more than a bundle. Give a new folder or .zip file.")
    if names and not replace:
        raise InputError(f"The bundle {target} exists. Add --force to replace it.")


def _zipped_names(path: Path) -> list[str]:
    with zipfile.ZipFile(path) as archive:
        return archive.namelist()


def unpack_bundle(path: Path, folder: Path) -> int:
    """Copy a bundle's Parquet files into `folder`, checking each. Returns their store format."""
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        with _opened(path) as root:
            with (root / MANIFEST).open("rb") as stream:
                manifest = _checked_manifest(path, json.loads(stream.read(MIB)))
            for name, digest in manifest["sha256"].items():
                if not (root / name).exists():
                    raise damaged_bundle(path, f"{name} is missing")
                with (root / name).open("rb") as source:
                    _copy(source, folder / name)
                if _sha256(folder / name) != digest:
                    raise damaged_bundle(path, f"{name} is not as it was exported")
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(
            f"The bundle {path} could not be unpacked ({first_line(error)}): it is damaged, or is not a "
            "bundle. Nothing was imported."
        ) from None
    return int(manifest["store_format"])


def _copy(source: IO[bytes], file: Path) -> None:
    """A failure to read is the bundle's fault, and a failure to write is not."""
    with using_scratch():
        file.touch()
    while chunk := source.read(16 * MIB):
        with using_scratch(), file.open("ab") as copy:
            copy.write(chunk)


@contextmanager
def _opened(path: Path) -> Iterator[Path | zipfile.Path]:
    if path.is_dir() or path.name == MANIFEST:
        yield _with_manifest(path, path if path.is_dir() else path.parent)
        return
    with zipfile.ZipFile(path) as archive:
        # Zipping a bundle's folder by hand puts its files one level down.
        root = zipfile.Path(archive)
        yield _with_manifest(path, root, *(entry for entry in root.iterdir() if entry.is_dir()))


def _with_manifest(path: Path, *roots: Path | zipfile.Path) -> Path | zipfile.Path:
    found = [root for root in roots if (root / MANIFEST).exists()]
    if len(found) != 1:
        problem = "it holds several" if found else f"it has no {MANIFEST}"
        raise InputError(f"{path} is not one bundle: {problem}. Make one with stagewise bundle export.")
    return found[0]


def _checked_manifest(path: Path, manifest: Any) -> dict[str, Any]:
    if not isinstance(manifest, dict):
        raise damaged_bundle(path, f"{MANIFEST} is not a manifest")
    for key, newest in (("format", BUNDLE_FORMAT), ("store_format", latest_version())):
        version = manifest.get(key)
        if type(version) is not int or version < 1:
            raise damaged_bundle(path, f"{MANIFEST} has no valid {key}")
        if version > newest:
            raise InputError(
                f"The bundle {path} was written by a newer release: its {key} is {version}, and this one "
                f"reads up to {newest}. Nothing was imported. Upgrade Stagewise."
            )
    files = manifest.get("sha256")
    if not isinstance(files, dict) or not all(map(_TABLE_FILE.fullmatch, files)):
        raise damaged_bundle(path, f"{MANIFEST} has no valid list of files")
    return manifest
