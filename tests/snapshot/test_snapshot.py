import re
from itertools import zip_longest

import pytest

from tests.snapshot.write import SNAPSHOT, snapshot_lines

_NUMBER = re.compile(r"(?<==)(-?[\d.]+(?:e[-+]\d+)?)")


def _same(kept, found):
    """Another machine may round the last digit the other way."""
    kept, found = _NUMBER.split(kept), _NUMBER.split(found)
    numbers = [list(map(float, parts[1::2])) for parts in (kept, found)]
    return kept[::2] == found[::2] and numbers[0] == pytest.approx(numbers[1], rel=1.1e-4, abs=1e-9)


def test_no_price_moves_unless_the_snapshot_is_rewritten(tmp_path):
    case = ""
    for kept, found in zip_longest(SNAPSHOT.read_text().splitlines(), snapshot_lines(tmp_path), fillvalue=""):
        case = case if kept.startswith(" ") else kept
        assert _same(kept, found), (
            f"{case}\nwas: {kept}\nis:  {found}\n"
            "If that is meant, run python -m tests.snapshot.write and read the diff."
        )
