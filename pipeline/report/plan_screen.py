"""What `search` prints: the answer first, and all of it in one screen."""

from collections.abc import Iterable, Sequence

from pipeline.report.plan import describe_job, worth_a_row
from pipeline.report.plan_json import rejection_counts
from pipeline.report.plan_words import about, choice_words, headline, layout_words, whole_gib
from pipeline.report.terminal import WIDTH, print_notes, print_table, say, short_id
from pipeline.search.recommend import best_of_families
from pipeline.spec.recipe import Training
from pipeline.spec.result import Candidate, Search

_FAMILIES = 5
_NOTE_LINES = 4
_ROUTINE = (
    "These figures are estimates",
    "The inter-node link is assumed",
    "The memory limit is the device's",
    "Routing is taken as even",
    "Calibrated with",
    "Kernel rates are from public",
    "Using the measured",
    "MFU and the launch rules take",
    "The loss is taken to be fused",
    "--recompute per-stage would gain",
)
"""How the notes start that change nothing, or that `assumed_words` sums up."""


def print_answer(search: Search, top: int | None = None, verbose: bool = False) -> None:
    """Without `top`, the table has the best plan of each family."""
    result, chosen = search.result, search.result.recommended
    say("\n".join(answer_lines(search)))
    if chosen:
        say()
        shown = _fastest(result.candidates, top) if top else best_of_families(result.candidates, _FAMILIES)
        _print_plans(shown, chosen)
    say()
    say(assumed_words(search))
    if verbose:
        counts = sorted(rejection_counts(search).items(), key=lambda pair: -pair[1])
        say(describe_job(search.problem))
        rejected = ", ".join(f"{reason} {count:,}" for reason, count in counts) or "none"
        say(f"{len(result.candidates):,} candidates in {result.search_seconds:.2f} s; rejected: {rejected}")


def answer_lines(search: Search) -> list[str]:
    """The first lines of the screen: the plan to launch, or that nothing fits and what would."""
    if chosen := search.result.recommended:
        return headline(search, chosen)
    return sorted(filter(_is_verdict, search.result.notes)) or ["Nothing fits."]


def _fastest(candidates: Sequence[Candidate], top: int) -> Sequence[Candidate]:
    """Leaner splits do not crowd other layouts out of a table that is cut short."""
    return candidates if top >= len(candidates) else worth_a_row(candidates)[:top]


def _is_verdict(note: str) -> bool:
    return note.startswith(("Nothing fits", "What fits"))


def plan_rows(shown: Sequence[Candidate], chosen: Candidate) -> list[tuple[int, str, str, str, str, str]]:
    """What every row has in common with the headline is not repeated."""
    choices = [
        choice_words(each.strategy, brief=True) + ["leaner split"] * bool(each.leaner) for each in shown
    ]
    common = set(choice_words(chosen.strategy, brief=True)).intersection(*choices)
    return [
        (
            each.rank,
            layout_words(each.strategy.layout),
            ", ".join(word for word in words if word not in common) or "-",
            about(each.tokens_per_device_s),
            whole_gib(each.peak_memory_bytes),
            "recommended" if each.recommended else "tight" if each.at_risk else "ties" if each.tie else "",
        )
        for each, words in zip(shown, choices, strict=True)
    ]


def _print_plans(shown: Sequence[Candidate], chosen: Candidate) -> None:
    rows = [
        (rank, f" {layout} ", *rest, f" {mark}") for rank, layout, *rest, mark in plan_rows(shown, chosen)
    ]
    print_table(("rank", " layout", "with", " tokens/s", " GiB", ""), rows, left=(2,), flush=(1, 5))


def assumed_words(search: Search) -> str:
    profile, job, chosen = search.problem.profile, search.problem.job, search.result.recommended
    basis = {
        "estimated": f"Estimated, not measured: {profile.model} on {job.devices} x {profile.device}",
        "measured": f"Predicted from the measured profile {profile.name} on {job.devices} devices",
    }.get(profile.source, f"Predicted from the imported profile {profile.name} on {job.devices} devices")
    network = next(
        (note for note in search.result.notes if note.startswith("The inter-node link is assumed")), ""
    )
    assumed = (
        job.training.precision if job.training.precision not in (None, "bf16") else profile.dtype,
        f"the optimizer {job.training.optimizer}" * (job.training.optimizer not in (None, "adam")),
        _lora_words(job.training),
        f"documents of {job.training.packed_mean_len} tokens" * bool(job.training.packed_mean_len),
        str(job.target),
        f"a network of {network.partition(': ')[2].partition('. ')[0]}" * (bool(network) and job.domains > 1),
        f"the measured links of {search.cluster}"
        * any(n.startswith("Using the measured") for n in search.result.notes),
        "even routing" * bool(chosen and chosen.strategy.layout.ep > 1 and job.imbalance == 1),
        f"the calibration {search.calibration}" * bool(search.calibration),
        goodput_words(search),
    )
    return f"{basis}. Assumed: {', '.join(filter(None, assumed))}."


def _lora_words(training: Training) -> str:
    kind = "QLoRA" if training.qlora else "LoRA"
    return f"{kind} of rank {training.lora_rank} on {training.lora_targets}" if training.lora_rank else ""


def goodput_words(search: Search) -> str:
    if search.budget is None:
        return ""
    goodput = search.budget.goodput
    return "no time lost to restarts (--goodput)" if goodput == 1 else f"{goodput:.0%} goodput"


def telling_notes(notes: Iterable[str]) -> list[str]:
    """Those that change something. Guesses come first, and then advice on an option."""
    wanted = (note for note in notes if not note.startswith(_ROUTINE))
    return sorted(
        wanted,
        key=lambda note: (
            " is assumed" not in note,
            not note.startswith(("--", "An Ascend", "The script", "What fits")),
        ),
    )


def print_other_notes(notes: Iterable[str], verbose: bool, verdicts: bool = False) -> None:
    """Those that change something, as far as they fit the screen.

    A sweep has not printed the `verdicts` of its searches in which nothing fits.
    """
    notes, lines = [note for note in notes if verdicts or not _is_verdict(note)], _NOTE_LINES
    if verbose:
        return print_notes(notes)
    wanted, shown = telling_notes(notes), []
    for note in wanted:
        if (lines := lines - 1 - len(note) // (WIDTH - 10)) < 0:
            break
        shown.append(note)
    more = len(wanted) - len(shown)
    return print_notes([*shown, *[f"--verbose shows {more} more note{'s' * (more > 1)}."] * bool(more)])


def next_command(search: Search) -> str:
    name, chosen = short_id(search.search_id), search.result.recommended
    if chosen is None:
        return f"Next: stagewise sql --named rejection_reasons --param search={name}"
    return f"Next: stagewise export {name}:{chosen.rank} (or show, or report)"
