"""Expands words as bash would: variables, defaults, arithmetic and splitting, but no commands or globs."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from pipeline.launch.shell.arithmetic import Arithmetic
from pipeline.launch.shell.printing import printed
from pipeline.launch.shell.scope import Scope
from pipeline.launch.shell.syntax import MAX_BRANCHES, Syntax, TooManyBranchesError, Word
from pipeline.launch.shell.text import Piece, Text, Unknown, join, part_of
from pipeline.launch.shell.words import Part, Parts, ShellSyntaxError
from pipeline.spec.errors import InputError

_CHUNK = re.compile(r"[ \t\r\n]+|[^ \t\r\n]+")
_CAT_HEREDOC = re.compile(r"(\$\(|`)\s*cat\s*<<[^|\n]*\n")
_PRINTS = re.compile(
    r"""(\$\(|`)\s*(?:IFS=(?:'([^']*)'|"([^"$`]*)"|([^\s;$`]*))\s*;\s*)?(?=(?:echo|printf)\s)"""
)
_MAX_PATTERN_SUBJECT = 500
_MAX_EXPRESSION = 10_000


class _UnknownOperandError(Exception):
    def __init__(self, unknown: Unknown) -> None:
        self.unknown = unknown


class Source:
    """Shell code: the script itself, or a string that it hands to eval or to another shell."""

    def __init__(self, text: Text, scope: Scope) -> None:
        self.text = text
        try:
            self.syntax = Syntax(text.string)
        except ShellSyntaxError as error:
            line = scope.reading.line_at(self.position(error.position))
            raise scope.reading.refusal(f"this is not valid shell: {error}.", line) from None
        except TooManyBranchesError as error:
            raise scope.reading.refusal(
                f"the script has more than the limit of {MAX_BRANCHES:,} branches. Put its launch command "
                "in a simpler script.",
                scope.reading.line_at(self.position(error.position)),
            ) from None

    def position(self, offset: int) -> int | None:
        """Where the script holds the character at `offset`."""
        cut = self.text.cut(offset, offset + 1)
        return cut[0].start if cut else None


class Expander:
    def __init__(self, source: Source, scope: Scope) -> None:
        self._source, self._scope, self._reading = source, scope, scope.reading
        self._size = 0

    def fields(self, words: Iterable[Word]) -> list[Text]:
        """The arguments that these words become. An unknown stays as a hole."""
        fields: list[list[Piece]] = []
        for word in words:
            fields.append([])
            for part in word.parts:
                for index, text in enumerate(self._values(part)):
                    if index:
                        fields.append([])
                    if part.quoted or part.kind == "literal":
                        # The empty piece records the quotes, which make a word even of nothing.
                        fields[-1] += (*text.pieces, Piece("")) if part.quoted else text.pieces
                    else:
                        self._split(text, fields)
        return [Text(pieces) for pieces in fields if pieces]

    def string(self, parts: Parts) -> Text:
        return Text(piece for part in parts for piece in join(self._values(part)).pieces)

    def arithmetic(self, expression: Text) -> Text:
        try:
            return Text.plain(str(self._calculate(expression)))
        except _UnknownOperandError as error:
            return Text.hole(error.unknown._replace(unset=False, maybe=""))
        except (ValueError, RecursionError) as error:
            return self._hole(f"is arithmetic that fails ({str(error)[:60]})")

    def _calculate(self, expression: Text) -> int:
        def read(name: str) -> int:
            return self._calculate(self._element(name, "0"))

        def write(name: str, number: int) -> None:
            self._scope.set(name, {"0": Text.plain(str(number))})

        if expression.unknown:
            raise _UnknownOperandError(expression.unknown)
        if len(expression.string) > _MAX_EXPRESSION:
            raise ValueError("it is too long")
        self._reading.spend(1 + len(expression.string) // 10)
        return Arithmetic(expression.string, read, write).value()

    def _split(self, text: Text, fields: list[list[Piece]]) -> None:
        self._reading.spend(len(text.string.split()) // 2)
        for piece in text.pieces:
            for chunk in _CHUNK.finditer(piece.text):
                if chunk[0][0] not in " \t\r\n":
                    fields[-1].append(part_of(piece, *chunk.span()))
                elif fields[-1]:
                    fields.append([])

    def _values(self, part: Part) -> list[Text]:
        """One text, or one for each element of an array."""
        if part.kind == "literal":
            return [Text(self._source.text.cut(part.start, part.end))]
        if part.kind == "variable":
            values = self._variable(part)
        elif part.kind == "arithmetic":
            values = [self.arithmetic(self.string(part.inner))]
        elif part.kind == "command":
            values = [self._command(part)]
        else:
            values = [self._hole("is a placeholder")]
        size = sum(len(text.string) for text in values)
        self._size += size
        self._reading.check_size(self._size)
        self._reading.spend(sum(len(text.pieces) + 80 for text in values) // 40 + size // 10_000)
        span = self._source.text.span(part.start, part.end)
        return [text.carried(span) for text in values]

    def _hole(self, reason: str) -> Text:
        return Text.hole(Unknown("", self._reading.line, reason))

    def _command(self, part: Part) -> Text:
        """Without running it, only $(cat <<EOF ...) and a lone echo or printf are known."""
        if opening := _CAT_HEREDOC.match(self._source.text.string, part.start):
            source = Source(Text(self._source.text.cut(opening.end(1), part.end - 1)), self._scope)
            if source.syntax.root.named_child_count == len(source.syntax.inputs) == 1:
                body = Expander(source, self._scope).string(*source.syntax.inputs.values())
                return Text(body.cut(0, len(body.string.rstrip("\r\n"))))
        if opening := _PRINTS.match(self._source.text.string, part.start):
            output = self._printed(Text(self._source.text.cut(opening.end(), part.end - 1)), opening)
            if output is not None:
                return Text(output.cut(0, len(output.string.rstrip("\n"))))
        return self._hole("is the output of a command, which is not run")

    def _printed(self, code: Text, opening: re.Match[str]) -> Text | None:
        self._reading.spend(5 + len(code.string) // 20)
        try:
            source = Source(code, self._scope)
        except InputError:
            return None
        statements = source.syntax.root.named_children
        if [node.type for node in statements] != ["command"] or source.syntax.outputs:
            return None
        scope = self._scope.copy()
        for separators in opening.groups()[1:]:
            if separators is not None:
                scope.set("IFS", {"0": Text.plain(separators)})
        return printed(Expander(source, scope).fields(source.syntax.words.values()))

    def _element(self, name: str, index: str) -> Text:
        self._reading.looked_at.append(name)
        value = self._scope.get(name)
        return Text.hole(self._reading.unset(name)) if value is None else value.get(index, Text())

    def index(self, name: str, subscript: Text) -> Text:
        """An array's index is arithmetic, and a table's is a string."""
        value = self._scope.get(name) or {}
        number = self.arithmetic(subscript) if subscript.string not in value else subscript
        if subscript.unknown or number.unknown:
            return subscript
        return Text.plain(str(len(value) + int(number.string))) if number.string[0] == "-" else number

    def _lookup(self, name: str, subscript: Text | None, quoted: bool = False) -> list[Text]:
        if name == "#":
            self._reading.looked_at.append(str(len(self._scope.get("@") or {}) + 1))
            return [Text.plain(str(len(self._scope.get("@") or {})))]
        if name in ("?", "$", "!", "-", "0"):
            return [self._hole("is known only to the running shell")]
        if name in ("@", "*") or (subscript and subscript.string in ("@", "*")):
            elements = list((self._scope.get("@" if name == "*" else name) or {}).values())
            if "*" not in (name, subscript and subscript.string):
                return elements
            separators = self._scope.variables.get("IFS", {}).get("0", Text.plain(" "))
            return [join(elements, separators.string[:1] if quoted else " ")]
        index = self.index(name, subscript) if subscript else Text.plain("0")
        if index.unknown:
            return [Text.hole(index.unknown._replace(unset=False))]
        return [self._element(name, index.string)]

    def _variable(self, part: Part) -> list[Text]:
        prefix = part.name[0] if len(part.name) > 1 and part.name[0] in "#!" else ""
        name = part.name[len(prefix) :]
        subscript = None if part.subscript is None else self.string(part.subscript)
        if prefix == "!" and subscript:
            return [Text.plain(key) for key in self._scope.get(name) or {}]
        values = self._lookup(name, subscript, part.quoted)
        if not values and name != "@" and self._scope.get(name) is None and not (prefix or part.operator):
            # An array that a file which was not read may have set.
            missing = self._reading.unset(name)
            return [Text.hole(missing)] if missing.expected else []
        if prefix and values and not (subscript and subscript.string == "@") and values[0].unknown:
            return values[:1]
        if prefix == "#":
            is_list = name == "@" or (subscript and subscript.string in ("@", "*"))
            return [
                Text.plain(str(len(self._scope.get(name) or {}) if is_list else len(join(values).string)))
            ]
        if prefix == "!":
            values = self._lookup(name := join(values).string, None)
        if part.operator[-1:] in ("-", "=", "+"):
            return self._default(part, name, values)
        if not part.operator or part.operator.endswith("?"):
            return values
        operand = self.string(part.inner)
        if part.operator == ":" and (name == "@" or subscript):
            return values[self._slice(operand, first=int(name == "@"))]
        return [self._edited(text, part.operator, operand) for text in values]

    def _default(self, part: Part, name: str, values: list[Text]) -> list[Text]:
        whole = join(values)
        is_missing = whole.is_unset or (not whole.string and (":" in part.operator or not values))
        if part.operator.endswith("+"):
            if is_missing:
                return []
            return self._values(part.inner[0]) if len(part.inner) == 1 else [self.string(part.inner)]
        if not is_missing:
            return values
        default = Text(piece._replace(default_of=name) for piece in self.string(part.inner).pieces)
        if part.operator.endswith("="):
            self._scope.set(name, {"0": default})
        return [default]

    def _slice(self, operand: Text, first: int = 0) -> slice:
        bounds = [self.arithmetic(Text.plain(bound)) for bound in operand.string.split(":")[:2]]
        if any(bound.unknown for bound in bounds):
            return slice(None)
        start, *length = (int(bound.string) for bound in bounds)
        start = max(start - first, 0) if start >= 0 else start
        return slice(start, None if not length else length[0] if length[0] < 0 else start + length[0] or None)

    def _edited(self, text: Text, operator: str, operand: Text) -> Text:
        if unknown := text.unknown or operand.unknown:
            return Text.hole(unknown._replace(unset=text.is_unset))
        string, pattern = text.string, operand.string
        if operator == ":":
            return Text.plain(string[self._slice(operand)])
        if operator in ("^^", ",,"):
            return Text.plain(string.upper() if operator == "^^" else string.lower())
        old, _, new = pattern.partition("/")
        if operator in ("/", "//") and old and not re.search(r"[*?\[]|^[#%]", old):
            self._reading.check_size(string.count(old) * len(new))
            return Text.plain(string.replace(old, new, 1 if operator == "/" else -1))
        if operator[0] in "#%" and len(string) + len(pattern) <= _MAX_PATTERN_SUBJECT:
            self._reading.spend(len(string) // 10)
            return Text(text.cut(*_without_affix(string, pattern, operator)))
        return self._hole(f"uses the operator {operator}, which is not read")


def _without_affix(string: str, pattern: str, operator: str) -> tuple[int, int]:
    cuts = range(len(string) + 1)
    for cut in cuts if operator in ("#", "%%") else reversed(cuts):
        if fnmatchcase(string[:cut] if operator[0] == "#" else string[cut:], pattern):
            return (cut, len(string)) if operator[0] == "#" else (0, cut)
    return 0, len(string)
