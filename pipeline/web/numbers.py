"""Numbers as people type them into a field. Every tab reads them here, so "8,192" means the same on each."""

import re

_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]*)?")
_ONLY_GROUPED = re.compile(r"[1-9][0-9]{0,2},0[0-9]{2}")
"""No list of sizes holds a number that starts with 0."""


def without_separators(text: str, is_list: bool = False) -> str:
    """A comma before exactly three digits separates thousands. Several numbers come back joined by commas.

    In a field that takes a list of small numbers, 128,256 is two of them, and 1,024 is still one.
    """
    grouped = _ONLY_GROUPED if is_list else _GROUPED
    words = re.split(r"\s*;\s*|\s*,\s+|\s+,?", text.strip())
    return ",".join(word.replace(",", "") if grouped.fullmatch(word) else word for word in words)
