"""Parses a script: tree-sitter-bash gives the statements, and `words` the words inside them.

The grammar misreads everyday words (X=$A/$B/c becomes a command, nested $(( )) a subshell), so it is
shown a skeleton of the same length: keywords and operators, with every other word blanked to x's.
"""

import re
from functools import cache
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pipeline.launch.shell.words import (
    PLACEHOLDER,
    WORD_END,
    Part,
    Parts,
    ShellSyntaxError,
    read_arithmetic,
    read_parts,
    skip_command,
)

_OPENING = {"if", "then", "elif", "else", "while", "until", "do", "{", "!"}
"""Keywords that a command follows."""
_KEYWORDS = _OPENING | {"fi", "done", "esac", "}", "for", "case", "function"}
_THIRD_WORD = {("for", "in"), ("for", "do"), ("case", "in"), ("function", "{")}
_BLANK = re.compile(r"(?:[ \t\r\ufeff]+|\\\r?\n|\\\Z|#[^\n]*)*+")
_BLANK_LINES = re.compile(r"(?:\s+|\\\r?\n|#[^\n]*)*+")
_REDIRECT = re.compile(r"\d?(?:<<<|<<-?|&>>?|>>|[<>]&|>\||[<>](?!\())")
_ARRAY = re.compile(r"[A-Za-z_]\w*\+?=\(")
_PLAIN_WORD = re.compile(r"[\w./=+,:\[\]-]++(?=[ \t\n;])")
_TEST_OPERATOR = re.compile(r"&&|\|\||[()<>]")
_REGEX = re.compile(r"""(?:"[^"]*"|'[^']*'|\\.|\S)+""")
_BRANCH = ("if ", "elif ", "&&", "||", ";;")
MAX_BRANCHES = 5000


class TooManyBranchesError(Exception):
    """Raised in the scan, so that such a script is refused before the rest of it is parsed."""

    def __init__(self, position: int) -> None:
        self.position = position


class Word(NamedTuple):
    start: int
    end: int
    parts: Parts
    elements: tuple["Word", ...] | None = None
    """Of an array, after NAME=; or, with no parts, of a [[ test ]]."""


class Syntax:
    """A parsed script. Words, and the redirections that follow them, are found by the word's start."""

    def __init__(self, code: str) -> None:
        self.code = code
        self.words: dict[int, Word] = {}
        self.inputs: dict[int, Parts] = {}
        self.outputs: dict[int, Word] = {}
        self._heredocs: list[tuple[int, Word]] = []
        self._skeleton = bytearray(b" " * len(code) + b"\n")
        self._scan()
        self.root = _parser().parse(bytes(self._skeleton)).root_node
        if self.root.has_error:
            raise _syntax_error(self.root, code)

    def _scan(self) -> None:
        code, position = self.code, 0
        command: list[str] = []
        owner, branches = -1, 0
        while (position := _skip(_BLANK, code, position)) < len(code):
            start, character = position, code[position]
            if code.startswith(_BRANCH, start) and (branches := branches + 1) > MAX_BRANCHES:
                raise TooManyBranchesError(start)
            if (redirect := _REDIRECT.match(code, start)) and not PLACEHOLDER.match(code, start):
                position = self._redirect(redirect, owner)
                if not command:
                    self._skeleton[start] = ord("x")
            elif character in ";&|()\n" and not code.startswith("((", start):
                self._skeleton[start] = ord(character)
                position = self._read_heredocs(start + 1) if character == "\n" else start + 1
                command = []
            else:
                word = (
                    self._word(start) if command or not code.startswith("[[ ", start) else self._test(start)
                )
                owner, position = start, word.end
                text = code[start:position]
                keyword = (
                    text in _KEYWORDS
                    if not command
                    else len(command) == 2 and (command[0], text) in _THIRD_WORD
                )
                self._skeleton[start:position] = text.encode() if keyword else b"x" * len(text)
                self.words[start] = word
                command = [] if keyword and text in (*_OPENING, "in") else [*command[:2], text]

    def _word(self, start: int) -> Word:
        code = self.code
        if plain := _PLAIN_WORD.match(code, start):
            return Word(start, plain.end(), (Part("literal", start, plain.end(), False),))
        if code.startswith("((", start):
            arithmetic = read_arithmetic(code, start, 2)
            return Word(start, arithmetic.end, (arithmetic,))
        if code.startswith(("<(", ">("), start):
            end = skip_command(code, start)
            return Word(start, end, (Part("command", start, end, True),))
        if array := _ARRAY.match(code, start):
            return self._array(start, array.end())
        parts, end = read_parts(code, start, WORD_END)
        while (end == start or code[end - 1] in "=/") and (blank := PLACEHOLDER.match(code, end)):
            rest, end = read_parts(code, blank.end(), WORD_END)
            parts += (Part("placeholder", blank.start(), blank.end(), True), *rest)
        if end == start:
            raise ShellSyntaxError(start, f"{code[start : start + 1] or 'the end'!r} cannot stand here")
        return Word(start, end, parts)

    def _array(self, start: int, opened: int) -> Word:
        elements, position = [], opened
        while not self.code.startswith(")", position := _skip(_BLANK_LINES, self.code, position)):
            if position >= len(self.code):
                raise ShellSyntaxError(start, "the array is never closed")
            elements.append(self._word(position))
            position = elements[-1].end
        return Word(start, position + 1, (Part("literal", start, opened - 1, False),), tuple(elements))

    def _test(self, start: int) -> Word:
        code, position = self.code, start + 2
        elements: list[Word] = []
        while not code.startswith("]]", position := _skip(_BLANK_LINES, code, position)):
            if position >= len(code):
                raise ShellSyntaxError(start, "the [[ is never closed")
            if elements and code[elements[-1].start : elements[-1].end] == "=~":
                end = _skip(_REGEX, code, position)
                elements.append(Word(position, end, read_parts(code[:end], position, " ")[0]))
            elif operator := _TEST_OPERATOR.match(code, position):
                elements.append(Word(position, operator.end(), (Part("literal", *operator.span(), False),)))
            else:
                elements.append(self._word(position))
            position = elements[-1].end
        return Word(start, position + 2, (), tuple(elements))

    def _redirect(self, redirect: re.Match[str], owner: int) -> int:
        target = self._word(_skip(_BLANK, self.code, redirect.end()))
        if redirect[0] in ("<<", "<<-"):
            self._heredocs.append((owner, target))
        elif redirect[0] == "<<<":
            self.inputs[owner] = target.parts
        elif redirect[0] == ">":
            self.outputs[owner] = target
        return target.end

    def _read_heredocs(self, position: int) -> int:
        for owner, marker in self._heredocs:
            written = self.code[marker.start : marker.end]
            name = re.sub(r"""['"\\]""", "", written)
            closer = re.compile(rf"^\t*{re.escape(name)}\r?$", re.MULTILINE).search(self.code, position)
            if not closer:
                raise ShellSyntaxError(marker.start, f"no line closes the heredoc {name}")
            literal = (Part("literal", position, closer.start(), True),)
            expands = name == written
            self.inputs[owner] = (
                read_parts(self.code[: closer.start()], position, "", True)[0] if expands else literal
            )
            position = min(closer.end() + 1, len(self.code))
        self._heredocs.clear()
        return position


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


def _skip(pattern: re.Pattern[str], code: str, position: int) -> int:
    match = pattern.match(code, position)
    return match.end() if match else position


def _syntax_error(node: Node, code: str) -> ShellSyntaxError:
    """Points at the statement that is left open, or at the token that cannot stand where it is."""
    while not node.is_error and (child := next((c for c in node.children if c.has_error), None)):
        if child.is_missing:
            return ShellSyntaxError(node.start_byte, f"{child.type!r} is missing")
        node = child
    culprit = next((c for c in node.children if not c.is_named and c.type not in (";", "&")), node)
    token = code[culprit.start_byte : culprit.end_byte].strip().split("\n")[0][:30]
    return ShellSyntaxError(culprit.start_byte, f"{token!r} is not closed, or is out of place")
