"""The names of the pipeline schedules, and the rank on which each puts a model chunk."""

from functools import lru_cache

from pipeline.spec.errors import InputError

ONE_F_ONE_B, INTERLEAVED = "1f1b", "interleaved-1f1b"
V_SCHEDULES = ("zb-v", "dualpipev")
"""These give each rank two chunks: the model runs down the ranks and back up."""
SCHEDULES = (ONE_F_ONE_B, INTERLEAVED, "zb-1p", *V_SCHEDULES)
_SPELLINGS = {name.replace("-", ""): name for name in SCHEDULES} | {
    "interleaved": INTERLEAVED,
    "interleavedzerobubble": "zb-1p",
    "zbvzerobubble": "zb-v",
}
"""With torch's names, and without case or punctuation."""


def known_schedule(text: str) -> str | None:
    return _SPELLINGS.get("".join(filter(str.isalnum, text.lower())))


def parse_schedule(text: str) -> str:
    if name := known_schedule(text):
        return name
    raise InputError(f"The schedule {text[:40]!r} is not modelled. These are: {', '.join(SCHEDULES)}.")


def family_of(name: str) -> str:
    """The value of `Layout.schedule`, where interleaving is 1F1B with vpp above 1."""
    return ONE_F_ONE_B if name == INTERLEAVED else name


def usual_vpp(name: str | None) -> int:
    return 2 if name == INTERLEAVED or name in V_SCHEDULES else 1


def name_of(family: str, vpp: int) -> str:
    return INTERLEAVED if family == ONE_F_ONE_B and vpp > 1 else family


@lru_cache(maxsize=1024)
def chunks_by_rank(schedule: str, pp: int, vpp: int) -> tuple[tuple[int, ...], ...]:
    """The chunks that each rank holds, in model order."""
    if schedule in V_SCHEDULES and vpp == 2:
        return tuple((rank, 2 * pp - 1 - rank) for rank in range(pp))
    return tuple(tuple(range(rank, pp * vpp, pp)) for rank in range(pp))


@lru_cache(maxsize=1024)
def ranks_by_chunk(schedule: str, pp: int, vpp: int) -> tuple[int, ...]:
    held = {chunk: rank for rank, own in enumerate(chunks_by_rank(schedule, pp, vpp)) for chunk in own}
    return tuple(held[chunk] for chunk in range(pp * vpp))
