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
    return Shown(search, candidate, (*match.notices, *search.result.notes))
