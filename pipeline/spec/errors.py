"""The errors that users see as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

OTHER_MODEL = "Warning: priced as another model"
"""How a note starts when the input asks for something of the model that the price leaves out."""


class StagewiseError(Exception):
    """A failure that is not the input's fault, such as a full disk. Exits with 1."""


class InputError(StagewiseError, ValueError):
    """Bad input. The message names the place, the cause and the fix. Exits with 2."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known names; empty if none is near."""
    names = sorted(set(known))
    near = get_close_matches(name.lower(), names, n=3, cutoff=0.5)
    near = near or [other for other in names if name and name.lower() in other.lower()][:3]
    return f" Did you mean {', '.join(near)}?" if near else ""


def missing_extra(extra: str, purpose: str) -> StagewiseError:
    """The one-line error for an optional dependency that is not installed."""
    return StagewiseError(
        f"{purpose} needs the '{extra}' extra: in the Stagewise checkout, run pip install '.[{extra}]'"
    )
