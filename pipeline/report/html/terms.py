"""Why one plan is faster than another: their steps side by side, term by term."""

from pipeline.report.html.page import Html, card, chart, side_by_side, table, tag
from pipeline.report.plan_terms import decimals_for, step_terms
from pipeline.report.plots.search import terms_figure
from pipeline.report.terminal import duration
from pipeline.spec.problem import Job
from pipeline.spec.result import Candidate

_MEANINGS = (
    "Terms are those of the slowest stage. Forward and backward include the tensor, context and expert "
    "traffic that is not hidden; the bubble is the time in which even that stage waits."
)


def terms_cards(job: Job, plan: Candidate, rival: Candidate | None) -> Html:
    plans = sorted(filter(None, (plan, rival)), key=lambda each: each.rank)
    terms = {f"rank {each.rank}": step_terms(job, each) for each in plans}
    bars = card("Where the step goes", _MEANINGS, chart(terms_figure(terms), "terms"))
    if rival is None:
        return bars
    return side_by_side(
        card(
            f"Rank {plan.rank} beside rank {rival.rank}", gap_sentence(job, *plans), terms_table(job, *plans)
        ),
        bars,
    )


def gap_sentence(job: Job, faster: Candidate, slower: Candidate) -> str:
    before, after = step_terms(job, faster), step_terms(job, slower)
    gaps_s = {name.replace("_", " "): after[name] - before[name] for name in before}
    lost, gained = max(gaps_s, key=gaps_s.__getitem__), min(gaps_s, key=gaps_s.__getitem__)
    total_s = slower.step_time_s - faster.step_time_s
    if total_s <= 0:
        return f"Ranks {faster.rank} and {slower.rank} take the same time."
    sentence = (
        f"Rank {slower.rank} takes {duration(total_s)} ({total_s / faster.step_time_s:.1%}) longer than rank "
        f"{faster.rank}. It loses most in {lost} ({duration(gaps_s[lost])})"
    )
    saves = -gaps_s[gained] > 0.001 * faster.step_time_s
    return sentence + f", and gains most in {gained} ({duration(-gaps_s[gained])})" * saves + "."


def terms_table(job: Job, faster: Candidate, slower: Candidate) -> Html:
    before, after = (step_terms(job, each) | {"step": each.step_time_s} for each in (faster, slower))
    digits, rows, styles = max(3, decimals_for(faster.step_time_s)), [], []
    for name in (name for name in before if before[name] or after[name]):
        gap_s = round(after[name] - before[name], digits) + 0.0
        times = (f"{time_s:.{digits}f}" for time_s in (before[name], after[name]))
        rows.append(
            (name.replace("_", " "), *times, f"{gap_s:+.{digits}f}", f"{gap_s / faster.step_time_s:+.1%}")
        )
        styles.append({"class_": "slower" if gap_s > 0 else "faster" if gap_s < 0 else "quiet"})
    headers = ("seconds", f"rank {faster.rank}", f"rank {slower.rank}", "difference", "of the step")
    return tag("div", table(headers, rows, row_attributes=styles), class_="terms")
