"""Lists and counts of what a store holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.report.rows import json_value
from pipeline.report.terminal import duration, print_table, say
from pipeline.store.named_queries import NamedQuery
from pipeline.store.profiles import StoredProfile
from pipeline.store.records import info_to_record
from pipeline.store.searches import SearchSummary

if TYPE_CHECKING:
    from pipeline.store.bundle_import import Merged

SHORT_ID = 8


def profile_json(profile: StoredProfile) -> Any:
    counts = {"block_samples": profile.block_samples, "link_samples": profile.link_samples}
    extra = {"layers": profile.info.layers, **counts, "stored_at": profile.stored_at}
    return json_value({"profile_id": profile.profile_id} | info_to_record(profile.info) | extra)


def search_summary_json(search: SearchSummary) -> Any:
    return json_value(asdict(search))


def print_profiles(profiles: Sequence[StoredProfile]) -> None:
    _print_filled(
        {
            "id": each.profile_id[:SHORT_ID],
            "name": each.info.name,
            "model": None if each.info.model == each.info.name else each.info.model,
            "source": each.info.source,
            "device": each.info.device,
            "cluster": each.info.cluster,
            "version": each.info.framework_version,
            "date": (each.info.measured_at or each.stored_at.isoformat())[:10],
            "tags": " ".join(f"{key}={value}" for key, value in each.info.tags.items()) or None,
        }
        for each in profiles
    )


def print_searches(searches: Sequence[SearchSummary]) -> None:
    _print_filled(
        {
            "id": each.search_id[:SHORT_ID],
            "name": each.name,
            "date": each.created_at.date(),
            "profile": each.profile,
            "cluster": each.cluster,
            "devices": each.nodes * each.devices_per_node,
            "batch": each.global_batch,
            "best plan": each.best_strategy or "nothing fit",
            "step": None if each.best_step_time_s is None else duration(each.best_step_time_s),
        }
        for each in searches
    )


def _print_filled(records: Iterable[Mapping[str, object]]) -> None:
    """Leave out the columns that are empty in every row."""
    rows = list(records)
    headers = [name for name in rows[0] if any(row[name] is not None for row in rows)]
    # Only columns aligned left may fold.
    whole = ("id", "date", "devices", "batch", "step")
    left = [index for index, name in enumerate(headers) if name not in whole]
    print_table(headers, ([row[name] for name in headers] for row in rows), left)


def named_query_json(query: NamedQuery) -> dict[str, Any]:
    parameters = [parameter._asdict() for parameter in query.parameters]
    return {"name": query.name, "answers": query.answers, "parameters": parameters}


def print_named_queries(queries: Sequence[NamedQuery]) -> None:
    for query in queries:
        say(f"{query.name}\n  {query.answers}")
        for name, default, meaning in query.parameters:
            say(f"    {name}{'' if default is None else f'={default}'}: {meaning}")
        say()
    say("Run one with: stagewise sql --named NAME [--param KEY=VALUE]")


def count_items(counts: Mapping[str, int]) -> str:
    """As '1 profile, 2 searches'. The keys are plurals."""
    return ", ".join(
        f"{count:,} {kind.removesuffix('es' if kind.endswith('ches') else 's') if count == 1 else kind}"
        for kind, count in counts.items()
        if count
    )


def name_items(ids: Mapping[str, Sequence[str]]) -> str:
    """As '2 searches (3fa4c1d2, 90b1e7aa)'."""
    phrases = []
    for kind, chosen in ids.items():
        shown = [each[:SHORT_ID] for each in chosen[:3]] + ["..."] * (len(chosen) > 3)
        phrases.append(f"{count_items({kind: len(chosen)})} ({', '.join(shown)})")
    return " and ".join(phrases)


def by_kind_json(values: Mapping[str, object]) -> dict[str, object]:
    return {kind.replace(" ", "_"): value for kind, value in values.items()}


def imported_json(path: Path, merged: Sequence[Merged]) -> dict[str, Any]:
    return {
        "path": str(path),
        "added": by_kind_json({each.kind: each.added for each in merged}),
        "already_stored": by_kind_json({each.kind: each.already_stored for each in merged}),
        "relabelled": {item: changes for each in merged for item, changes in each.relabelled.items()},
    }


def print_imported(path: Path, merged: Sequence[Merged]) -> None:
    added = count_items({each.kind: each.added for each in merged})
    known = count_items({each.kind: each.already_stored for each in merged})
    say(f"{path}: added {added or 'nothing'}." + (f" Already stored: {known}." if known else ""))
    for each in merged:
        for item, changes in each.relabelled.items():
            say(f"  {item} takes the bundle's labels: {'; '.join(changes)}")
