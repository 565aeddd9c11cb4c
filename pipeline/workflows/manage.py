"""Labels and deletes stored items."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC
from typing import NamedTuple

from pipeline.spec.errors import InputError
from pipeline.store.deletion import find_items, searches_resting_on
from pipeline.store.filters import parse_time
from pipeline.store.kinds import PROFILES, SEARCHES, Kind, Selection
from pipeline.store.labels import Labels, Outcome
from pipeline.store.profiles import find_profile, label_profile
from pipeline.store.searches import find_search, label_search
from pipeline.store.store import Store


class Labelled(NamedTuple):
    id: str
    outcome: Outcome
    notices: tuple[str, ...]


def label_items(store: Store, word: str, references: Sequence[str], labels: Labels) -> list[Labelled]:
    """Label each `profile` or `search`, in one transaction."""
    if labels == Labels():
        raise InputError("Give a label to set, such as --name, --cluster or --tag KEY=VALUE.")
    if labels.measured_at:
        moment = parse_time(labels.measured_at, "--measured-at").replace(tzinfo=UTC)
        labels = replace(labels, measured_at=moment.isoformat())
    with store.read():
        if word == "profile":
            found = [
                (each.profile_id, each.notices) for each in (find_profile(store, ref) for ref in references)
            ]
        else:
            found = [(each.id, each.notices) for each in (find_search(store, ref) for ref in references)]
    label = label_profile if word == "profile" else label_search
    with store.write():
        return [Labelled(item, label(store, item, labels), notices) for item, notices in found]


def plan_deletion(
    store: Store, word: str, references: Sequence[str], with_searches: bool = False
) -> Selection:
    """All that deleting these would remove. Nothing is changed."""
    selection: dict[Kind, list[str]] = {}
    with store.read():
        for reference in references:
            for kind, ids in find_items(store, word, reference).items():
                selection[kind] = sorted({*selection.get(kind, ()), *ids})
        resting = searches_resting_on(store, selection.get(PROFILES, []))
    if resting and not with_searches:
        subject = "1 search rests" if len(resting) == 1 else f"{len(resting):,} searches rest"
        raise InputError(
            f"Nothing was deleted: {subject} on {' and '.join(references)}. List them with "
            "stagewise searches --profile NAME, and add --with-searches to delete them too."
        )
    return {kind: ids for kind, ids in (selection | ({SEARCHES: resting} if resting else {})).items() if ids}
