"""Chooses profiles or searches by what they were run on, when, and their tags."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta

from pipeline.spec.errors import InputError


@dataclass(frozen=True)
class Filters:
    """All that are given must hold. Names match in any letter case, and `*` in one stands for any text."""

    model: str | None = None
    """A name, or a whole model_id."""
    cluster: str | None = None
    device: str | None = None
    framework_version: str | None = None
    since: str | None = None
    """An ISO 8601 date or time, in UTC unless it says otherwise."""
    until: str | None = None
    """Likewise. A date includes its whole day."""
    tags: Mapping[str, str] = field(default_factory=dict)
    profile_id: str | None = None

    def __bool__(self) -> bool:
        return self != Filters()

    def condition(self, time_column: str) -> tuple[str, list[object]]:
        """A WHERE clause over the view `profiles` or `searches`, and its parameters."""
        clauses = ["true"]
        parameters: list[object] = []
        for column in ("model", "cluster", "device", "framework_version", "profile_id"):
            if (wanted := getattr(self, column)) is not None:
                escaped = wanted.replace("!", "!!").replace("%", "!%").replace("_", "!_")
                parameters.append(escaped.replace("*", "%"))
                clause = f"{column} ILIKE ? ESCAPE '!'"
                if column == "model":
                    clause = f"({clause} OR model_id = lower(?))"
                    parameters.append(wanted)
                clauses.append(clause)
        for key, value in self.tags.items():
            clauses.append("tags[?::VARCHAR] = ?")
            parameters += [key, value]
        if self.since is not None:
            clauses.append(f"{time_column} >= ?")
            parameters.append(parse_time(self.since, "--since"))
        if self.until is not None:
            clauses.append(f"{time_column} <= ?")
            parameters.append(parse_time(self.until, "--until") + _rest_of_day(self.until))
        return " AND ".join(clauses), parameters


def parse_time(text: str, option: str) -> datetime:
    """An ISO 8601 date or time, as the store holds it: in UTC, without a zone."""
    try:
        moment = datetime.fromisoformat(text.strip())
        return moment.astimezone(UTC).replace(tzinfo=None) if moment.tzinfo else moment
    except (ValueError, OverflowError):
        raise InputError(
            f"{option} {text!r} is not a date. Write it as 2026-03-01 or 2026-03-01T14:30."
        ) from None


def _rest_of_day(text: str) -> timedelta:
    try:
        date.fromisoformat(text.strip())
    except ValueError:
        return timedelta()
    return timedelta(days=1, microseconds=-1)
