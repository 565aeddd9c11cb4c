"""Reads one shell word into its parts: literal text, variables, arithmetic and substitutions."""

import re
from typing import NamedTuple


class ShellSyntaxError(Exception):
    def __init__(self, position: int, problem: str) -> None:
        super().__init__(problem)
        self.position = position


class Part(NamedTuple):
    kind: str
    """literal, variable, arithmetic, command or placeholder."""
    start: int
    end: int
    quoted: bool
    name: str = ""
    """Of a variable, with its prefix # or !."""
    subscript: tuple["Part", ...] | None = None
    operator: str = ""
    inner: tuple["Part", ...] = ()
    """The operator's operand, or the arithmetic expression."""


Parts = tuple[Part, ...]

WORD_END = " \t\r\n;&|()<>"
PLACEHOLDER = re.compile(r"<[^\s<>(&][^<>\n|;]{0,200}[^\s<>\d]>")
"""As in DATA=<your path>, which examples leave for the user to fill in."""
_NAME = re.compile(r"[A-Za-z_]\w*|[\d@*#?$!-]", re.ASCII)
_BRACED_NAME = re.compile(r"[#!]?(?:[A-Za-z_]\w*|\d+|[@*])|[#?$!-]", re.ASCII)
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|//?|\^\^?|,,?|[:@*]|")
_SPECIAL = re.compile(r"""[\\$`"'\s;&|()<>\[\]}]""")
_CONTINUATION = re.compile(r"\\\r?\n")
_BACKTICKS = re.compile(r"`(?:[^`\\]|\\.)*+`", re.DOTALL)
_ANSI_QUOTES = re.compile(r"\$'(?:[^'\\]|\\.)*+'", re.DOTALL)
_IN_COMMAND = re.compile(r"""[()"'`\\]|(?<=\s)#.*|(?<!<)<<-?[ \t]*['"]?([A-Za-z_]\w*)['"]?""")


def read_parts(code: str, position: int, stops: str, quoted: bool = False) -> tuple[Parts, int]:
    """Read up to the first of `stops` that no quote, and no bracket opened here, protects."""
    parts: list[Part] = []
    run, depth = position, 0
    opener = {")": "(", "]": "["}.get(stops)
    while match := _SPECIAL.search(code, position):
        position, character = match.start(), match[0]
        if character in stops and not depth:
            break
        if opener:
            depth += (character == opener) - (character == stops)
        found, after = _read_special(code, position, quoted, stops)
        if found is None:
            position += 1
            continue
        if run < position:
            parts.append(Part("literal", run, position, quoted))
        parts += found
        run = position = after
    else:
        position = len(code)
    if run < position:
        parts.append(Part("literal", run, position, quoted))
    return tuple(parts), position


def _read_special(code: str, start: int, quoted: bool, stops: str) -> tuple[Parts | None, int]:
    """The parts that a backslash, quote or dollar sign opens; None if it is only itself here."""
    character = code[start]
    if character == "\\":
        if match := _CONTINUATION.match(code, start):
            return (), match.end()
        escaped = code[start + 1 : start + 2]
        if escaped and (not quoted or escaped in "$`\\" + stops):
            return (Part("literal", start + 1, start + 2, True),), start + 2
    elif character == "'" and not quoted:
        end = code.find("'", start + 1)
        if end < 0:
            raise ShellSyntaxError(start, "the quote ' is never closed")
        return (Part("literal", start + 1, end, True),), end + 1
    elif character == '"' and stops:
        parts, end = _read_closed(code, start, 1, '"', True)
        return parts or (Part("literal", start + 1, start + 1, True),), end
    elif character == "`":
        if not (match := _BACKTICKS.match(code, start)):
            raise ShellSyntaxError(start, "the backtick is never closed")
        # `# text` is how people put a comment between continued lines.
        is_comment = match[0][1:].lstrip().startswith("#")
        return () if is_comment else (Part("command", start, match.end(), quoted),), match.end()
    elif character == "$" and (part := _read_dollar(code, start, quoted)):
        return (part,), part.end + (part.kind == "literal")
    return None, start


def _read_closed(code: str, start: int, width: int, closer: str, quoted: bool) -> tuple[Parts, int]:
    parts, end = read_parts(code, start + width, closer, quoted)
    if end >= len(code):
        raise ShellSyntaxError(start, f"the {code[start : start + width]} is never closed")
    return parts, end + 1


def read_arithmetic(code: str, start: int, width: int, quoted: bool = False) -> Part:
    """Read $(( )) or (( ))."""
    inner, end = _read_closed(code, start, width, ")", True)
    if not code.startswith(")", end):
        raise ShellSyntaxError(start, "the (( has no )); between two subshells' brackets, put a space")
    return Part("arithmetic", start, end + 1, quoted, inner=inner)


def _read_dollar(code: str, start: int, quoted: bool) -> Part | None:
    if code.startswith("$((", start):
        return read_arithmetic(code, start, 3, quoted)
    if code.startswith("$(", start):
        return Part("command", start, skip_command(code, start), quoted)
    if code.startswith("$[", start):
        inner, end = _read_closed(code, start, 2, "]", True)
        return Part("arithmetic", start, end, quoted, inner=inner)
    if code.startswith("${", start):
        return _read_braced(code, start, quoted)
    if not quoted and (match := _ANSI_QUOTES.match(code, start)):
        return Part("literal", start + 2, match.end() - 1, True)
    if match := _NAME.match(code, start + 1):
        return Part("variable", start, match.end(), quoted, match[0])
    return None


def _read_braced(code: str, start: int, quoted: bool) -> Part:
    if not (name := _BRACED_NAME.match(code, start + 2)):
        raise ShellSyntaxError(start, "${ is not followed by a variable's name")
    index, position = None, name.end()
    if code.startswith("[", position):
        index, position = _read_closed(code, position, 1, "]", True)
    operator = match[0] if (match := _OPERATOR.match(code, position)) else ""
    inner, end = read_parts(code, position + len(operator), "}", quoted)
    if end >= len(code):
        raise ShellSyntaxError(start, "the ${ is never closed")
    return Part("variable", start, end + 1, quoted, name[0], index, operator, inner)


def skip_command(code: str, start: int) -> int:
    """The end of the $( ), <( ) or >( ) at `start`."""
    position, depth = start + 2, 1
    while depth and (match := _IN_COMMAND.search(code, position)):
        position = match.end()
        if match[0] in "()":
            depth += 1 if match[0] == "(" else -1
        elif match[1]:
            closer = re.compile(rf"^[ \t]*{match[1]}(?=\)|\r?$)", re.MULTILINE).search(code, position)
            position = closer.end() if closer else len(code)
        elif match[0] in "\"'`\\":
            position = _read_special(code, match.start(), False, ")")[1] or position
            position = max(position, match.end())
    if depth:
        raise ShellSyntaxError(start, f"the {code[start : start + 2]} is never closed")
    return position
