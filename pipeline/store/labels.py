"""What users type about a profile. It stays outside the id, so it can be corrected at any time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal

from duckdb import DuckDBPyConnection

from pipeline.spec.errors import InputError
from pipeline.spec.profile import ProfileInfo
from pipeline.store.rows import update_record, utc_now

if TYPE_CHECKING:
    from pipeline.spec.model import Model


@dataclass(frozen=True)
class Labels:
    """None leaves a value as it is, and an empty text clears it. Tags are added to those already there."""

    name: str | None = None
    model: str | None = None
    device: str | None = None
    cluster: str | None = None
    framework: str | None = None
    framework_version: str | None = None
    measured_at: str | None = None
    device_memory_bytes: int | None = None
    devices_per_node: int | None = None
    shape: Model | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    removed_tags: tuple[str, ...] = ()

    def typed(self) -> dict[str, Any]:
        """The values that were given, but for tags."""
        names = (label.name for label in fields(self) if not label.name.endswith("tags"))
        return {name: getattr(self, name) or None for name in names if getattr(self, name) is not None}

    def merged_tags(self, tags: Mapping[str, str]) -> dict[str, str]:
        return {key: value for key, value in {**tags, **self.tags}.items() if key not in self.removed_tags}

    def applied_to(self, info: ProfileInfo) -> ProfileInfo:
        typed = self.typed()
        for required in ("name", "model"):
            if required in typed and not (typed[required] or "").strip():
                raise InputError(f"A profile's {required} cannot be empty.")
        return replace(info, **typed, tags=self.merged_tags(info.tags))


@dataclass(frozen=True)
class Outcome:
    """What saving or labelling did. As text it completes "Profile x: ..."."""

    status: Literal["stored", "unchanged", "relabelled"]
    changes: tuple[str, ...] = ()

    def __str__(self) -> str:
        if self.status == "relabelled":
            return f"already stored; corrected {'; '.join(self.changes)}"
        return "stored" if self.status == "stored" else "already stored"


def relabel(
    connection: DuckDBPyConnection,
    table: str,
    before: Mapping[str, Any],
    after: Mapping[str, Any],
    **key: str,
) -> Outcome:
    """Write the labels that differ, and when: of two copies of an item, a merge keeps the later labels."""
    changed = {name: value for name, value in after.items() if value != before[name]}
    if not changed:
        return Outcome("unchanged")
    update_record(connection, table, changed | {"labelled_at": utc_now()}, **key)
    return Outcome("relabelled", describe_changes(before, after))


def describe_changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> tuple[str, ...]:
    """One phrase per label that differs between two records, as "cluster: 'a' -> 'b'"."""
    old, new = (
        {name: value for name, value in record.items() if name != "tags"}
        | {f"tag {key}": value for key, value in (record.get("tags") or {}).items()}
        for record in (before, after)
    )
    return tuple(
        "the model's shape"
        if name == "shape"
        else f"{name}: {_shown(old.get(name))} -> {_shown(new.get(name))}"
        for name in old | new
        if old.get(name) != new.get(name)
    )


def _shown(value: object) -> str:
    return "none" if value is None else repr(value)
