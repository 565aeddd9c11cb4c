"""What a reader is given and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.spec.errors import InputError
from pipeline.spec.model import Model
from pipeline.spec.profile import LinkOp, LinkSample
from pipeline.spec.run import RunSetup


@dataclass(frozen=True)
class Hints:
    """Facts that the user gives. A reader takes one only where the files leave it open."""

    shape: Model | None = None
    device: str | None = None
    layers: int | None = None
    seq_len: int | None = None
    collective: LinkOp | None = None
    ranks: int | None = None
    nodes: int | None = None
    devices_per_node: int | None = None
    setup: RunSetup = RunSetup()  # noqa: RUF009
    """The job of a training log."""
    notify: Callable[[str], None] = field(default=lambda _: None, compare=False)
    """Told of whatever a reader assumes or leaves out."""

    @property
    def model_layers(self) -> int | None:
        return self.layers or (self.shape.layers if self.shape else None)


@dataclass(frozen=True)
class ClusterLinks:
    """A benchmark of a cluster's links, which belongs to no model."""

    samples: tuple[LinkSample, ...]


@dataclass(frozen=True)
class Reader:
    name: str
    recognises: Callable[[Path], bool]
    """Whether a file is in this format. It looks at the name and the first lines only."""
    read: Callable[[Path, Hints], Sequence[object]]
    """The values in what `source` gives."""
    source: Callable[[Path], Path] = lambda file: file
    """What to read for a recognised file. Files with one source, as those of a profile, are read once."""
    companion: Callable[[Path, Path], bool] | None = None
    """For a format of several files: whether a file that is not recognised by itself belongs to a source."""
    variant: Callable[[Path], str] | None = None
    """For a reader of several formats: the name of a source's."""


def files_in(folder: Path) -> dict[str, Path]:
    """A folder's files by their names in lower case, in order."""
    try:
        return {path.name.lower(): path for path in sorted(folder.iterdir()) if path.is_file()}
    except OSError as error:
        raise InputError(f"{folder} cannot be read: {error.strerror}.") from None
