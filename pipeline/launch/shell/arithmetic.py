"""Bash's integer arithmetic: 64 bits, and division that truncates."""

import operator
import re
from collections.abc import Callable

_TOKEN = re.compile(r"\s*(\w+(?:#\w+)?|\*\*|[-+*/%]=|\+\+|--|<<|>>|[<>=!]=|&&|\|\||\S)", re.ASCII)


def _divide(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_BINARY: dict[str, tuple[int, Callable[[int, int], int]]] = {
    "||": (1, lambda left, right: bool(left or right)),
    "&&": (2, lambda left, right: bool(left and right)),
    "|": (3, operator.or_),
    "^": (4, operator.xor),
    "&": (5, operator.and_),
    "==": (6, operator.eq),
    "!=": (6, operator.ne),
    "<": (7, operator.lt),
    ">": (7, operator.gt),
    "<=": (7, operator.le),
    ">=": (7, operator.ge),
    "<<": (8, lambda left, right: left << right % 64),
    ">>": (8, lambda left, right: left >> right % 64),
    "+": (9, operator.add),
    "-": (9, operator.sub),
    "*": (10, operator.mul),
    "/": (10, _divide),
    "%": (10, lambda left, right: left - right * _divide(left, right)),
    "**": (11, lambda left, right: pow(left, right, 2**64)),
}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "!": operator.not_,
    "~": operator.invert,
}


class Arithmetic:
    """One expression. `value` raises ValueError where bash would report an error."""

    def __init__(self, text: str, read: Callable[[str], int], write: Callable[[str, int], None]) -> None:
        self._tokens = [*reversed(_TOKEN.findall(text.strip()))]
        self._read, self._write = read, write
        self._skipping = 0

    def value(self) -> int:
        value = self._expression() if self._tokens else 0
        while self._take(","):
            value = self._expression()
        if self._tokens:
            raise ValueError(f"{self._tokens[-1]!r} is out of place")
        return value

    def _peek(self, ahead: int = 0) -> str:
        return self._tokens[-1 - ahead] if ahead < len(self._tokens) else ""

    def _take(self, token: str) -> bool:
        return self._peek() == token and bool(self._tokens.pop())

    def _expression(self, skipped: bool = False) -> int:
        self._skipping += skipped
        if self._peek().isidentifier() and re.fullmatch(r"[-+*/%]?=", self._peek(1)):
            name, sign = self._tokens.pop(), self._tokens.pop()[:-1]
            value = self._expression()
            value = self._assign(name, self._apply(sign, self._variable(name), value) if sign else value)
        else:
            value = self._binary(1)
            if self._take("?"):
                first = self._expression(skipped=not value)
                if not self._take(":"):
                    raise ValueError("? has no :")
                second = self._expression(skipped=bool(value))
                value = first if value else second
        self._skipping -= skipped
        return value

    def _binary(self, least: int) -> int:
        left = self._operand()
        while (sign := self._peek()) in _BINARY and _BINARY[sign][0] >= least:
            self._tokens.pop()
            skipped = (sign == "&&" and not left) or (sign == "||" and bool(left))
            self._skipping += skipped
            right = self._binary(_BINARY[sign][0] + (sign != "**"))
            self._skipping -= skipped
            left = self._apply(sign, left, right)
        return left

    def _apply(self, sign: str, left: int, right: int) -> int:
        if self._skipping:
            return 0
        if (sign in "/%" and not right) or (sign == "**" and right < 0):
            raise ValueError(f"{left} {sign} {right} has no value")
        return (_BINARY[sign][1](left, right) + 2**63) % 2**64 - 2**63

    def _operand(self) -> int:
        token = self._tokens.pop() if self._tokens else ""
        if token == "(":
            value = self._expression()
            if not self._take(")"):
                raise ValueError("( has no )")
            return value
        if token in _UNARY:
            return int(_UNARY[token](self._operand()))
        if token in ("++", "--") and self._peek().isidentifier():
            name = self._tokens.pop()
            return self._assign(name, self._apply(token[0], self._variable(name), 1))
        if not token.isidentifier():
            return _number(token)
        value = self._variable(token)
        if self._peek() in ("++", "--"):
            self._assign(token, self._apply(self._tokens.pop()[0], value, 1))
        return value

    def _variable(self, name: str) -> int:
        return 0 if self._skipping else self._read(name)

    def _assign(self, name: str, value: int) -> int:
        if not self._skipping:
            self._write(name, value)
        return value


def _number(token: str) -> int:
    base, _, digits = token.rpartition("#")
    if not digits[:1].isalnum() or "_" in token or len(token) > 30:
        raise ValueError(f"{token[:30]!r} is not a number")
    return int(digits, int(base) if base else 16 if digits[:2] == "0x" else 8 if digits[0] == "0" else 10)
