"""Finds the format of each file under the paths given. A new format is one Reader in READERS."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pipeline.ingest import aceso, link_benchmarks, native, tinker
from pipeline.ingest.inference_runs import looks_like_inference_runs, read_inference_runs
from pipeline.ingest.logs.formats import log_format, log_format_name, read_any_log
from pipeline.ingest.reader import Hints, Reader, files_in
from pipeline.ingest.runs_csv import looks_like_runs, read_runs
from pipeline.ingest.table import cut_short_notices, find_header
from pipeline.ingest.text import open_bytes, read_head
from pipeline.ingest.traces.stream import is_trace
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_LOG_BYTES

_MOST_NAMED = 5
_MEASUREMENTS = ("status", "step_time_s", "peak_memory_gib")


def _notifying(
    read: Callable[[Path], tuple[Sequence[object], list[str]]],
) -> Callable[[Path, Hints], Sequence[object]]:
    def read_and_notify(path: Path, hints: Hints) -> Sequence[object]:
        runs, notices = read(path)
        for notice in notices:
            hints.notify(notice)
        return runs

    return read_and_notify


def _read_log(path: Path, hints: Hints) -> Sequence[object]:
    return _notifying(lambda file: read_any_log(file, hints.setup))(path, hints)


def _read_trace(path: Path, hints: Hints) -> Sequence[object]:
    from pipeline.ingest.traces.reader import read_trace

    return [read_trace(path, hints)]


_TRACE = Reader("PyTorch profiler trace", is_trace, _read_trace)
_LOG = Reader("training log", lambda file: log_format(file) is not None, _read_log, variant=log_format_name)
_RUNS = Reader("training runs", lambda file: looks_like_runs(read_head(file)), _notifying(read_runs))

READERS = (
    _TRACE,
    native.READER,
    tinker.READER,
    aceso.READER,
    link_benchmarks.READER,
    _LOG,
    Reader("inference runs", looks_like_inference_runs, _notifying(read_inference_runs)),
    _RUNS,
)
"""The first that recognises a file reads it."""

_ZIP_HEAD_BYTES = 256
_SCRIPT_SUFFIXES = (".sh", ".sbatch", ".slurm")
_FORMATS = (
    "Stagewise reads native, Tinker and Aceso profile folders, the output of nccl-tests, rccl-tests and "
    "hccl_test, training logs (Megatron, Megatron-Bridge, NeMo, torchtitan, trainer_state.json), PyTorch "
    "profiler traces, and CSV files of measured runs (see docs/formats.md)."
)


class Source(NamedTuple):
    reader: Reader
    path: Path

    @property
    def format(self) -> str:
        return self.reader.variant(self.path) if self.reader.variant else self.reader.name


def find_sources(paths: Iterable[Path], notify: Callable[[str], None]) -> list[Source]:
    """What there is to read, each thing once. A path that holds nothing is refused."""
    sources: dict[tuple[str, Path], Source] = {}
    for path in paths:
        found = list(_in_folder(path, notify)) if os.path.isdir(path) else [_of_named_file(path)]  # noqa: PTH112
        if not found:
            raise InputError(f"{path} holds nothing to ingest. {_FORMATS}")
        for source in found:
            sources.setdefault((source.reader.name, source.path.resolve()), source)
    for source in sources.values():
        if source.reader.companion and source.path.is_dir():
            for notice in _cut_short(source):
                notify(notice)
    return list(sources.values())


def _cut_short(source: Source) -> Iterator[str]:
    """Of the tables in a profile's folder. The readers of single tables say it themselves."""
    for name, file in files_in(source.path).items():
        with suppress(
            InputError
        ):  # A file that cannot be read is the reader's to refuse, or none of its own.
            if name.endswith(".csv") and (source.reader.recognises(file) or _owns(source, file)):
                yield from cut_short_notices(file)


def _of_file(file: Path) -> Source | None:
    return next((Source(reader, reader.source(file)) for reader in READERS if reader.recognises(file)), None)


def _of_named_file(file: Path) -> Source:
    if _is_bundle(file):
        raise InputError(f"{file} is a Stagewise bundle. Use stagewise bundle import.")
    if source := _of_file(file):
        return source
    if not read_head(file).strip():
        raise InputError(f"{file} is empty.")
    # A shell pattern such as profile/* also names the files that go with a profile's main table.
    if owners := {
        source for source in _in_files(list(files_in(file.parent).values()))[0] if _owns(source, file)
    }:
        return min(owners, key=lambda source: source.path)
    hint = " A launch script goes to search or simulate, as --script." * (file.suffix in _SCRIPT_SUFFIXES)
    raise InputError(f"{file} is in no known format.{hint} {_FORMATS}")


def _is_bundle(file: Path) -> bool:
    """A zip names its first file in plain text, and a bundle's first is its manifest."""
    with open_bytes(file, MAX_LOG_BYTES) as stream:
        head = stream.read(_ZIP_HEAD_BYTES)
    return head.startswith(b"PK") and b"bundle.json" in head


def _owns(source: Source, file: Path) -> bool:
    return source.reader.companion is not None and source.reader.companion(source.path, file)


def _in_folder(top: Path, notify: Callable[[str], None]) -> Iterator[Source]:
    unread: list[Path] = []
    seen = set()
    for folder, subfolders, names in os.walk(top, onerror=_refuse, followlinks=True):
        real = Path(folder).resolve()
        subfolders[:] = [] if real in seen else sorted(filter(_is_visible, subfolders))
        if real in seen:
            continue
        seen.add(real)
        sources, others = _in_files([Path(folder, name) for name in sorted(filter(_is_visible, names))])
        profiles = [source for source in sources if source.reader.companion]
        unread += [file for file in others if not any(_owns(source, file) for source in profiles)]
        for source in sources:
            if source.reader is _RUNS and not _holds_measurements(source.path):
                unread.append(source.path)  # Some other table of layouts. Naming the file still reads it.
            elif source.reader is _RUNS and profiles:
                # Such a table may lack the model's shape: the profile beside it stands in, if asked to.
                notify(f"To store the measured runs too: stagewise ingest {source.path} --profile PROFILE")
            else:
                yield source
    if unread:
        names = [str(file.relative_to(top)) for file in unread[:_MOST_NAMED]]
        more = f" and {len(unread) - _MOST_NAMED:,} more" if len(unread) > _MOST_NAMED else ""
        notify(f"Left out of {top}, as unreadable or in no known format: {', '.join(names)}{more}.")


def _holds_measurements(file: Path) -> bool:
    """Memory in another unit is too weak a sign: tables of other tools' predictions have that too."""
    header = find_header(read_head(file), _MEASUREMENTS)
    names = {*header.columns, *header.converted().keys() & {"step_time_s"}} if header else set()
    return not names.isdisjoint(_MEASUREMENTS)


def _in_files(files: Sequence[Path]) -> tuple[list[Source], list[Path]]:
    """The sources among a folder's files, and the files that no reader knows."""
    sources: dict[Source, None] = {}
    others = []
    for file in files:
        try:
            source = _of_file(file)
        except InputError:  # An archive, a checkpoint or a socket: not text that we could be meant to read.
            source = None
        if source:
            sources[source] = None
        else:
            others.append(file)
    return list(sources), others


def _is_visible(name: str) -> bool:
    return not name.startswith((".", "__MACOSX"))


def _refuse(error: OSError) -> None:
    raise InputError(f"{error.filename} cannot be read: {error.strerror}.")
