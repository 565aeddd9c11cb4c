"""The command line's messages, reworded for a page that has fields in place of flags."""

import re
from collections.abc import Mapping

_PIECES = re.compile(
    r"""
    (?P<verbatim> `[^`]*` | (?<!\w)'[^']*' | \bstagewise\ [a-z].*?(?=[.;](?:\s|$)|$) )
    | (?<![\w-]) --(?P<no>no-)?(?P<name>[a-z][\w-]*) (?P<alias>\ \(--[\w-]+\))?
    """,
    re.VERBOSE | re.MULTILINE,
)


def in_fields(message: str, labels: Mapping[str, str]) -> str:
    """`labels` are by option name. Commands, quoted input and a framework's own flags stay as they are."""

    def reword(found: re.Match[str]) -> str:
        label = None if found["verbatim"] else labels.get(found["name"].replace("-", "_"))
        return f"“{label}”" + " off" * bool(found["no"]) if label else found[0]

    return _PIECES.sub(reword, message)
