"""What one command does to the shell: assignments, builtins, nested shells, and the launch itself."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pipeline.launch.shell.conditions import FALSE, TRUE, Test, Verdict
from pipeline.launch.shell.expand import Expander, Source
from pipeline.launch.shell.files import find_sourced, load_code
from pipeline.launch.shell.printing import formatted
from pipeline.launch.shell.scope import Scope, Sourced, Value
from pipeline.launch.shell.syntax import Word
from pipeline.launch.shell.text import HOLE, Span, Text, Unknown, join
from pipeline.spec.errors import InputError
from pipeline.spec.limits import MAX_SCRIPT_BYTES, check_limit

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^\]]*)\])?(\+?)=", re.ASCII)
_KEYED = re.compile(r"\[([^\]]*)\]=")
_DECLARING = {"export", "local", "declare", "typeset", "readonly"}
_WRAPPERS = {"time", "exec", "command", "builtin"}
_HARMLESS = {":", "true", "echo", "printf", "cd", "pushd", "popd", "mkdir", "ulimit", "module", "conda"}
"""Commands that launch nothing, and are taken to succeed."""
_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh")
_REMOTE = re.compile(r"(.*/)?(ssh|pdsh|clush|sbatch)")


class Stop(Exception):
    """exit, return, break or continue."""

    def __init__(self, word: str, line: int) -> None:
        self.word, self.line = word, line
        self.tested: tuple[str, ...] = ()
        """The variables in the condition that led here."""


class Launch(NamedTuple):
    """A command that the script would run."""

    words: tuple[Text, ...]
    """With those of the commands around it, such as srun, in front."""
    line: int
    environment: Mapping[str, Text]
    doubt: Unknown | None
    """What decides whether it runs at all."""


class Commands(ABC):
    def __init__(self, scope: Scope, is_launch: Callable[[Sequence[Text]], bool]) -> None:
        self.scope, self.reading = scope, scope.reading
        self.launches: list[Launch] = []
        self.taken_as_unset: dict[str, Unknown] = {}
        self.functions: dict[str, Callable[[], Verdict]] = {}
        self.doubt: Unknown | None = None
        self.doubted_break = False
        self._is_launch = is_launch
        self._around: tuple[Text, ...] = ()
        self._files: dict[str, Text] = {}
        self._shadowed: list[dict[str, Value | None]] = []
        self._exports_all = False
        self._open_files = [Path(self.reading.origin)]
        self._sourced_bytes = 0
        self._last_word: Span | None = None

    @abstractmethod
    def run(self, source: Source) -> Verdict: ...

    def apart(self, scope: Scope, action: Callable[[], Verdict]) -> Verdict:
        """In another process: what it sets is lost, and its exit ends only itself."""
        outer, self.scope = self.scope, scope
        try:
            return action()
        except Stop:
            return self._unknown_status()
        finally:
            self.scope = outer

    def calculate(self, source: Source, expression: Text) -> Verdict:
        result = Expander(source, self.scope).arithmetic(expression)
        return Verdict(None, result.unknown) if result.unknown else Verdict(result.string != "0")

    def command(self, source: Source, words: list[Word]) -> Verdict:
        code = source.text.string
        first = next((n for n, word in enumerate(words) if not _ASSIGNMENT.match(code, word.start)), None)
        if first is None:
            for word in words:
                self._assign(source, word)
            return TRUE
        head, expander = words[first], Expander(source, self.scope)
        if code.startswith("[[ ", head.start) and head.elements is not None:
            return Test(
                [expander.string(word.parts) for word in head.elements], self.reading.line, True
            ).verdict()
        if code.startswith("((", head.start):
            return self.calculate(source, expander.string(head.parts[0].inner))
        if code[head.start : head.end] in _DECLARING:
            return self._declare(source, code[head.start : head.end], words[first + 1 :])
        arguments = expander.fields(words[first:])
        while arguments and arguments[0].string in _WRAPPERS:
            del arguments[0]
        inputs = [source.syntax.inputs[w.start] for w in words if w.start in source.syntax.inputs]
        given = expander.string(inputs[-1]) if inputs else None
        if given and [word.string for word in arguments] == ["cat"]:
            for target in (source.syntax.outputs.get(word.start) for word in words):
                self._files[_file_key(expander.string(target.parts)) if target else ""] = given
            return TRUE
        self._last_word = source.text.span(words[-1].start, words[-1].end)
        return self._with_prefix(source, words[:first], arguments, given) if arguments else TRUE

    def _with_prefix(
        self, source: Source, prefix: list[Word], arguments: list[Text], given: Text | None
    ) -> Verdict:
        """NAME=VALUE in front of a command holds for that command only."""
        before = {name: self.scope.variables.get(name) for name in (_name(source, word) for word in prefix)}
        fresh = before.keys() - self.scope.exported
        for word in prefix:
            self._assign(source, word)
        self.scope.exported |= fresh
        try:
            return self._dispatch(source, arguments, given)
        finally:
            self.scope.exported -= fresh
            for name, value in before.items():
                self.scope.set(name, value)

    def _dispatch(self, source: Source, arguments: list[Text], given: Text | None) -> Verdict:
        name, rest = arguments[0].string, arguments[1:]
        if name in self.functions:
            return self._call(name, rest)
        if name == "printf" and len(rest) > 1 and rest[0].string == "-v":
            unread = Unknown(rest[1].string, self.reading.line, "is set by a form of printf that is not read")
            self.scope.set(rest[1].string, {"0": formatted(rest[2:]) or Text.hole(unread)})
        if name in _HARMLESS or name == "false":
            return FALSE if name == "false" else TRUE
        if name in ("[", "test"):
            return Test(rest[:-1] if name == "[" else rest, self.reading.line, False).verdict()
        if name in ("exit", "return", "break", "continue"):
            self.doubted_break |= name in ("break", "exit") and self.doubt is not None
            raise Stop(name, self.reading.line)
        if name == "eval":
            return self.run(self._source(join(rest)))
        if name in ("source", "."):
            return self._include(rest, given) if rest else FALSE
        if name == "let":
            return [TRUE, *(self.calculate(source, expression) for expression in rest)][-1]
        if name in ("unset", "shift", "set"):
            self._rearrange(name, rest)
            return TRUE
        if name in ("read", "mapfile", "readarray", "getopts"):
            return self._read(name, rest, given)
        return self._external(arguments, given)

    def _include(self, words: list[Text], given: Text | None) -> Verdict:
        path, *parameters = words
        code = given if path.string == "/dev/stdin" else self._files.get(_file_key(path))
        file, source = (None, self._source(code)) if code else self._load(path, not parameters)
        if source is None:
            return TRUE
        self._open_files.append(file or self._open_files[-1])
        outer = self.scope.variables.get("@")
        if parameters:
            self.scope.set("@", _numbered(parameters))
        try:
            return self.run(source)
        except Stop as stop:
            if stop.word != "return":
                raise
            return self._unknown_status()
        finally:
            self._open_files.pop()
            if parameters:
                self.scope.set("@", outer)

    def _load(self, path: Text, is_last_word: bool) -> tuple[Path | None, Source | None]:
        """Its text has no place in the script: it is blamed on the line that sources it, and not edited."""
        self.reading.spend(50)
        written = "".join(f"${p.unknown.name or '(...)'}" if p.unknown else p.text for p in path.pieces)
        entry = Sourced(written[-200:], self.reading.line, span=self._last_word if is_last_word else None)
        file = find_sourced(path.string[-4096:], self._open_files[-1], self._open_files[0])
        source = None
        if file:
            self._sourced_bytes += file.stat().st_size
            subject = f"{self.reading.origin}, line {entry.line}: what it sources"
            check_limit(subject, self._sourced_bytes, MAX_SCRIPT_BYTES, "bytes")
            try:
                code = load_code(file)[0].replace(HOLE, "?")
                source, entry = Source(Text.plain(code), self.scope), entry._replace(path=file)
                self.reading.steps_left += len(code) // 2
            except InputError:
                entry = entry._replace(problem="cannot be read as a shell script")
        self.reading.sourced.append(entry)
        return file, source

    def _source(self, text: Text) -> Source:
        self.reading.spend(len(text.string) // 20)
        return Source(text, self.scope)

    def _unknown_status(self) -> Verdict:
        return Verdict(None, Unknown("", self.reading.line, "is the result of a command, which is not run"))

    def _assign(self, source: Source, word: Word) -> None:
        expander, mark = Expander(source, self.scope), len(self.reading.looked_at)
        whole = expander.string(word.parts)
        match = _ASSIGNMENT.match(whole.string)
        if not match:
            return
        name, appends = match[1], bool(match[3])
        value = dict(self.scope.variables.get(name, {})) if appends or word.elements is None else {}
        if word.elements is None:
            index = "0" if match[2] is None else expander.index(name, Text.plain(match[2])).string
            pieces = whole.cut(match.end(), len(whole.string))
            value[index] = Text([*value[index].pieces, *pieces] if appends and index in value else pieces)
        for element in word.elements or ():
            if _KEYED.match(source.text.string, element.start):
                text = expander.string(element.parts)
                key, _, _ = text.string[1:].partition("]=")
                value[key] = Text(text.cut(len(key) + 3, len(text.string)))
            else:
                value.update((str(n), text) for n, text in enumerate(expander.fields([element]), len(value)))
        self.scope.set(name, {index: _named(text.compacted(), name) for index, text in value.items()})
        self.reading.rests_on[name] = self.reading.from_outside(self.reading.looked_at[mark:])
        if self._exports_all:
            self.scope.exported.add(name)

    def _declare(self, source: Source, keyword: str, words: list[Word]) -> Verdict:
        options = [source.text.string[word.start : word.end] for word in words]
        for word in words:
            if name := _name(source, word):
                if keyword == "local" and self._shadowed:
                    self._shadowed[-1].setdefault(name, self.scope.variables.get(name))
                if keyword == "export" or "-x" in options:
                    self.scope.exported.add(name)
            self._assign(source, word)
            if "-i" in options and (value := self.scope.variables.get(name, {}).get("0")):
                self.scope.set(name, {"0": Expander(source, self.scope).arithmetic(value)})
        return TRUE

    def _call(self, name: str, arguments: list[Text]) -> Verdict:
        self._shadowed.append({"@": self.scope.variables.get("@")})
        self.scope.set("@", _numbered(arguments))
        try:
            return self.functions[name]()
        except Stop as stop:
            if stop.word != "return":
                raise
            return self._unknown_status()
        finally:
            for variable, value in self._shadowed.pop().items():
                self.scope.set(variable, value)

    def _rearrange(self, name: str, arguments: list[Text]) -> None:
        strings = [argument.string for argument in arguments]
        if name == "unset":
            for variable in strings:
                self.scope.set(variable, None)
        elif name == "shift":
            by = int(strings[0]) if strings and re.fullmatch(r"\d{1,9}", strings[0]) else 1
            before = self.scope.variables.get("@", {})
            self.scope.set("@", {str(int(n) - by): text for n, text in before.items() if int(n) > by})
        elif strings[:1] == ["--"]:
            self.scope.set("@", _numbered(arguments[1:]))
        elif strings and re.fullmatch(r"[-+]\w*a\w*", strings[0]):
            self._exports_all = strings[0][0] == "-"

    def _read(self, name: str, arguments: list[Text], given: Text | None) -> Verdict:
        strings = [argument.string for argument in arguments]
        takes_all = any(re.fullmatch(r"-r?d", string) for string in strings)
        if name == "read" and given and takes_all:
            self.scope.set(strings[-1], {"0": given})
            return TRUE
        if name == "getopts" and not self.scope.get("@"):
            return FALSE
        for variable in filter(str.isidentifier, strings):
            self.scope.set(
                variable, {"0": Text.hole(Unknown(variable, self.reading.line, f"is set by {name}"))}
            )
        return self._unknown_status()

    def _external(self, arguments: list[Text], given: Text | None) -> Verdict:
        if nested := self._nested_code(arguments, given):
            around, code, parameters = nested
            outer, self._around = self._around, (*self._around, *around)
            child = self.scope.environment()
            child.set("@", _numbered(parameters))
            self.apart(child, lambda: self.run(self._source(code)))
            self._around = outer
        elif self._is_launch(arguments):
            self.reading.spend(len(self.scope.exported) // 10)
            values = self.scope.environment().variables
            environment = {name: value["0"] for name, value in values.items() if "0" in value}
            self.launches.append(
                Launch((*self._around, *arguments), self.reading.line, environment, self.doubt)
            )
        return self._unknown_status()

    def _nested_code(
        self, words: list[Text], given: Text | None
    ) -> tuple[list[Text], Text, list[Text]] | None:
        """The words in front, the code and its arguments, if the command starts another shell."""
        for at, word in enumerate(words):
            after = words[at + 1 :] if _SHELL.fullmatch(word.string) else None
            if (key := _file_key(word)) and key in self._files and (at == 0 or _runs_files(words[:at])):
                return words[:at], self._files[key], words[at + 1 :]
            if after is not None:
                code_at = next((n for n, w in enumerate(after[:4]) if re.fullmatch(r"-\w*c", w.string)), None)
                if code_at is not None and code_at + 1 < len(after):
                    return words[:at], after[code_at + 1], after[code_at + 3 :]
                if given:
                    return words[:at], given, []
        if _REMOTE.fullmatch(words[0].string):
            code = given or words[-1]
            if "--" in code.string and " " in code.string:
                return words[:-1], code, []
        return None


def _runs_files(words: list[Text]) -> bool:
    return words[0].string in ("srun", "sbatch", "mpirun") or bool(_SHELL.fullmatch(words[-1].string))


def _file_key(path: Text) -> str:
    return "" if path.unknown and len(path.string) == 1 else path.string.removeprefix("./")


def _name(source: Source, word: Word) -> str:
    match = re.match(r"[A-Za-z_]\w*", source.text.string[word.start : word.end])
    return match[0] if match else ""


def _numbered(arguments: list[Text]) -> Value:
    return {str(number): text for number, text in enumerate(arguments, 1)}


def _named(text: Text, name: str) -> Text:
    """A command's output can be given with --set, under the name of the first variable that holds it."""
    if not text.unknown:
        return text
    return Text(
        piece._replace(unknown=piece.unknown._replace(name=name))
        if piece.unknown and not piece.unknown.name
        else piece
        for piece in text.pieces
    )
