"""Follows a script's control flow without running anything. `commands` gives each command its effect."""

from collections.abc import Callable, Sequence
from functools import partial

from tree_sitter import Node

from pipeline.launch.shell.commands import Commands, Stop
from pipeline.launch.shell.conditions import FALSE, TRUE, Verdict, compare
from pipeline.launch.shell.expand import Expander, Source
from pipeline.launch.shell.scope import Scope
from pipeline.launch.shell.syntax import Word
from pipeline.launch.shell.text import Text, Unknown

Action = Callable[[], Verdict]
_MOST_TESTED = 10
_STEPS_PER_DOUBT = 40
"""A branch that cannot be settled is followed both ways, on copies of the variables."""


class Interpreter(Commands):
    def run(self, source: Source, node: Node | None = None) -> Verdict:
        node = node or source.syntax.root
        self.reading.spend(1)
        self.reading.line = self.reading.line_at(source.position(node.start_byte))
        children = node.named_children
        match node.type:
            case "command" if keyword := (children[0].text or b"").strip(b"x").decode():
                raise self.reading.refusal(f"this is not valid shell: {keyword!r} is out of place.")
            case "command":
                return self.command(source, _words(source, children))
            case "if_statement" | "elif_clause":
                return self._if(source, node, [])
            case "case_statement":
                mark = len(self.reading.looked_at)
                subject = Expander(source, self.scope).string(_words(source, children[:1])[0].parts)
                return self._case(source, subject, children[1:], mark)
            case "for_statement":
                return self._for(source, node)
            case "while_statement":
                return self._while(source, node)
            case "list":
                return self._list(source, node)
            case "negated_command":
                return self.run(source, children[0]).negated()
            case "function_definition":
                name = source.text.string[children[0].start_byte : children[0].end_byte]
                self.functions[name] = partial(self.run, source, children[-1])
                return TRUE
            case "pipeline" | "subshell":
                groups = [children] if node.type == "subshell" else [[child] for child in children]
                return [self.apart(self.scope.copy(), partial(self._all, source, g)) for g in groups][-1]
        return self._all(source, children)

    def _all(self, source: Source, nodes: Sequence[Node]) -> Verdict:
        verdict = TRUE
        for node in nodes:
            verdict = self.run(source, node)
        return verdict

    def _branch(self, verdict: Verdict, then: Action, otherwise: Action, mark: int | None = None) -> Verdict:
        """`mark` is how many variables had been read before the condition."""
        if verdict.cause is None:
            tested = () if mark is None else tuple(self.reading.looked_at[mark:][:_MOST_TESTED])
            try:
                return then() if verdict.holds else otherwise()
            except Stop as stop:
                stop.tested = stop.tested or tested
                raise
        self.reading.spend(_STEPS_PER_DOUBT)
        if verdict.holds is None:
            return self._both(verdict.cause, then, otherwise)
        return self._guess(verdict.cause, *((then, otherwise) if verdict.holds else (otherwise, then)))

    def _guess(self, cause: Unknown, likely: Action, unlikely: Action) -> Verdict:
        """Take the variable to be unset, unless the script then gives up: it must be set, then."""
        before, launches = self.scope.copy(), len(self.launches)
        try:
            verdict = likely()
        except Stop as stop:
            if stop.word != "exit" or len(self.launches) > launches:
                raise
            self.scope = before
            return unlikely()
        self.taken_as_unset.setdefault(cause.name, cause)
        return verdict

    def _both(self, cause: Unknown, *actions: Action) -> Verdict:
        before, doubt = self.scope, self.doubt
        self.doubt = cause
        ends: list[Scope] = []
        stops: list[tuple[Stop, Scope]] = []
        for action in actions:
            self.scope = before.copy()
            try:
                action()
                ends.append(self.scope)
            except Stop as stop:
                stops.append((stop, self.scope))
        self.doubt = doubt
        if not ends:
            stop_that_counts, self.scope = min(stops, key=lambda pair: pair[0].word == "exit")
            raise stop_that_counts
        ends += [scope for stop, scope in stops if stop.word != "exit"]
        self.scope = ends[0].merged(ends[1], cause) if len(ends) > 1 else ends[0]
        return Verdict(None, cause)

    def _if(self, source: Source, node: Node, later: list[Node]) -> Verdict:
        then_at = next(child.start_byte for child in node.children if child.type == "then")
        clauses = [child for child in node.named_children if child.type in ("elif_clause", "else_clause")]
        own = [child for child in node.named_children if child not in clauses]
        later = clauses or later

        def otherwise() -> Verdict:
            if later and later[0].type == "elif_clause":
                return self._if(source, later[0], later[1:])
            return self._all(source, later)

        mark = len(self.reading.looked_at)
        verdict = self._all(source, [child for child in own if child.start_byte < then_at])
        body = [child for child in own if child.start_byte > then_at]
        return self._branch(verdict, partial(self._all, source, body), otherwise, mark)

    def _case(self, source: Source, subject: Text, items: list[Node], mark: int) -> Verdict:
        if not items:
            return TRUE
        patterns, verdict = items[0].children_by_field_name("value"), FALSE
        for word in _words(source, patterns):
            pattern = Expander(source, self.scope).string(word.parts)
            matches = (
                TRUE if pattern.string == "*" else compare(subject, "=", pattern, self.reading.line, True)
            )
            verdict = verdict.either(matches)
        body = partial(self._all, source, items[0].named_children[len(patterns) :])
        return self._branch(verdict, body, partial(self._case, source, subject, items[1:], mark), mark)

    def _list(self, source: Source, node: Node) -> Verdict:
        first, second = node.named_children[0], node.named_children[-1]
        is_and = any(child.type == "&&" for child in node.children)
        mark = len(self.reading.looked_at)
        left = self.run(source, first)
        rights = [TRUE if is_and else FALSE]

        def run_second() -> Verdict:
            rights.append(self.run(source, second))
            return rights[-1]

        self._branch(left if is_and else left.negated(), run_second, lambda: left, mark)
        return left.both(rights[-1]) if is_and else left.either(rights[-1])

    def _for(self, source: Source, node: Node) -> Verdict:
        head, *values = _words(source, node.named_children[:-1])
        body = partial(self.run, source, node.named_children[-1])
        if head.parts[0].kind == "arithmetic":
            return self._counted_loop(source, head, body)
        name = source.text.string[head.start : head.end]
        has_list = any(child.type == "in" for child in node.children)
        items = (
            Expander(source, self.scope).fields(values) if has_list else (self.scope.get("@") or {}).values()
        )
        for item in items:
            # A list that is unknown, or a range or glob, may give any number of turns.
            is_open = item.unknown or any(mark in item.string for mark in ("..", "*"))
            cause = item.unknown or Unknown("", self.reading.line, "is a list that is not read")
            self.scope.set(name, {"0": Text.hole(cause._replace(unset=False)) if is_open else item})
            if not self._turn(Verdict(None, cause) if is_open else TRUE, body) and not is_open:
                break
        return TRUE

    def _counted_loop(self, source: Source, head: Word, body: Action) -> Verdict:
        header = Expander(source, self.scope).string(head.parts[0].inner)
        start, test, step = (Text.plain(part) for part in [*header.string.split(";"), "", ""][:3])
        self.calculate(source, start)
        while self._turn(self.calculate(source, header if header.unknown else test), body):
            self.calculate(source, step)
        return TRUE

    def _while(self, source: Source, node: Node) -> Verdict:
        *condition, body = node.named_children
        launches = len(self.launches)
        # A loop that launches is there to start the same job again.
        while len(self.launches) == launches:
            verdict = self._all(source, condition)
            verdict = verdict.negated() if node.children[0].type == "until" else verdict
            self.doubted_break = False
            if not self._turn(verdict, partial(self.run, source, body)) or self.doubted_break:
                break
        return TRUE

    def _turn(self, verdict: Verdict, body: Action) -> bool:
        """One turn of a loop; whether another may follow."""
        try:
            self._branch(verdict, body, lambda: TRUE)
        except Stop as stop:
            if stop.word not in ("break", "continue"):
                raise
            return stop.word == "continue"
        return verdict.holds is True


def _words(source: Source, nodes: Sequence[Node]) -> list[Word]:
    return [source.syntax.words[node.start_byte] for node in nodes if node.start_byte in source.syntax.words]
