"""What echo and printf would print, for scripts that build a flag's value with them."""

import re
from collections.abc import Sequence

from pipeline.launch.shell.text import Piece, Text, join

_DIRECTIVE = re.compile(r"%(-?0?\d{0,3})(.?)|\\(.?)", re.DOTALL)
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\"}
_MAX_CHARACTERS = 1_000_000


def printed(words: Sequence[Text]) -> Text | None:
    """None for another command, or a form that is not read."""
    name, *rest = words
    if name.string == "echo" and not (rest and re.fullmatch(r"-[neE]+", rest[0].string)):
        return join(rest)
    return formatted(rest) if name.string == "printf" else None


def formatted(words: Sequence[Text]) -> Text | None:
    """printf's format and arguments. As in bash, the format repeats until the arguments are used up."""
    template, *arguments = words[1:] or [Text()] if words and words[0].string == "--" else words or [Text()]
    if len(template.string) * len(arguments) > _MAX_CHARACTERS:
        return None
    pieces: list[Piece] = []
    waiting = arguments[::-1]
    while True:
        at, before = 0, len(waiting)
        for directive in _DIRECTIVE.finditer(template.string):
            filled = _filled(directive, waiting)
            if filled is None:
                return None
            pieces += [*template.cut(at, directive.start()), *filled.pieces]
            at = directive.end()
        pieces += template.cut(at, len(template.string))
        if len(waiting) in (0, before):
            return Text(pieces)


def _filled(directive: re.Match[str], waiting: list[Text]) -> Text | None:
    width, kind, escape = directive.groups()
    if escape is not None:
        return Text.plain(_ESCAPES[escape]) if escape in _ESCAPES else None
    if kind == "%":
        return Text.plain("%")
    argument = waiting.pop() if waiting else Text()
    if argument.unknown or (kind == "s" and not width):
        return argument
    if kind == "s":
        return Text.plain(f"%{width}s" % argument.string)
    if kind in ("d", "i") and re.fullmatch(r"-?[1-9]\d{0,17}|0?", argument.string):
        return Text.plain(f"%{width}d" % int(argument.string or 0))
    return None
