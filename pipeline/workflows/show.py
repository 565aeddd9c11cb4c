"""Finds a stored candidate, with what the user should know about it."""

from typing import NamedTuple

from pipeline.spec.result import Candidate, Search
from pipeline.store.searches import find_candidate, load_candidate
from pipeline.store.store import Store


class Shown(NamedTuple):
    search: Search
    candidate: Candidate
    notes: tuple[str, ...]


def show_candidate(store: Store, reference: str) -> Shown:
    with store.read():
        match, _ = find_candidate(store, reference)
        search, candidate = load_candidate(store, reference, rejections=False)
    return Shown(
        search, candidate, (*match.notices, *not_recommended(search, reference), *search.result.notes)
    )


def not_recommended(search: Search, reference: str) -> list[str]:
    """A search without a rank means its fastest plan, which a user may take for the recommended one."""
    chosen = search.result.recommended
    if ":" in reference or chosen is None or chosen.rank == 1:
        return []
    return [f"This is the fastest plan. The search recommends another: {reference}:{chosen.rank}."]
