"""Plants faults in the text of a real Megatron log."""

import re

_STEP = re.compile(r"(iteration\s+(\d+)/.*?elapsed time per iteration \(ms\):\s*)([\d.]+)")


def plant(text, added_ms, timers=(), one_rank=False):
    """Each step takes `added_ms(step)` longer, and so do `timers`: on every rank, or on the slowest alone."""
    names = "|".join(map(re.escape, timers)) or "(?!)"
    over_ranks = re.compile(rf"( (?:{names}) \.+: )\(([\d.]+), ([\d.]+)\)")
    in_line = re.compile(rf"(\| (?:{names}): )([\d.]+)")
    lines, extra = [], 0.0
    for line in text.splitlines(keepends=True):
        if step := _STEP.search(line):
            extra = added_ms(int(step[2]))
            line = f"{line[: step.start(3)]}{float(step[3]) + extra:.1f}{line[step.end(3) :]}"
        elif timer := over_ranks.search(line):
            least, most = float(timer[2]) + extra * (not one_rank), float(timer[3]) + extra
            line = f"{line[: timer.end(1)]}({least:.2f}, {most:.2f}){line[timer.end() :]}"
        else:
            line = in_line.sub(lambda timer, extra=extra: f"{timer[1]}{float(timer[2]) + extra:.2f}", line)
        lines.append(line)
    return "".join(lines)
