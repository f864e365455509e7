"""Parses a filter such as `label IN (1, 2) AND NOT score < 0.5`. Nothing in it is ever run as code.

The result is a tree of tuples, which `filtering` applies to pages and which fingerprints hash.
"""

import re
from decimal import Decimal
from typing import Any, TypeAlias

from shardwire_core.errors import ConfigError

# ("and" or "or", tree, …), ("not", tree), ("null", column), ("in", column, value, …), or
# (comparison, operand, operand). An operand is ("column", name, member, …) or ("value", value).
Tree: TypeAlias = tuple[Any, ...]

_TOKEN = re.compile(
    r"""\s*(?:(?P<number>[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,3})?)
    | (?P<text>'(?:[^']|'')*'|"(?:[^"]|"")*")
    | (?P<name>[^\W\d]\w*|`[^`]+`)
    | (?P<sign><=|>=|<>|!=|==|[=<>()\[\],.]))""",
    re.VERBOSE,
)
_COMPARISONS = {sign: sign for sign in ("=", "!=", "<", "<=", ">", ">=")} | {"==": "=", "<>": "!="}
_KEYWORDS = {"and", "or", "not", "in", "is", "null", "none", "between", "true", "false"}
_DEEPEST = 50
_LONGEST = 1 << 20


def parse(text: object) -> Tree:
    if not isinstance(text, str) or len(text) > _LONGEST:
        raise ConfigError("The option 'where' is text of up to 1 MiB, such as \"label = 3\".")
    parser = _Parser(text)
    tree = parser.joined("or", 0)
    parser.expect("", "AND, OR or the end")
    return tree


def columns_in(tree: Tree) -> list[str]:
    if tree[0] in ("column", "value"):
        return [tree[1]] if tree[0] == "column" else []
    return list(dict.fromkeys(name for part in tree[1:] for name in columns_in(part)))


class _Parser:
    def __init__(self, text: str) -> None:
        self._text, self._end = text.rstrip(), 0
        self._advance()

    def joined(self, word: str, depth: int) -> Tree:
        """Parses parts with "or" between them, each of which has parts with "and" between them."""
        parts: list[Tree] = []
        while not parts or self._accept(word):
            parts.append(self.joined("and", depth) if word == "or" else self._test(depth))
        return (word, *parts) if len(parts) > 1 else parts[0]

    def expect(self, token: str, wanted: str) -> None:
        if not self._accept(token):
            raise self._error(wanted)

    def _test(self, depth: int) -> Tree:
        if depth > _DEEPEST:
            raise ConfigError(f"The option 'where' is nested more than {_DEEPEST} deep.")
        if self._accept("not"):
            return "not", self._test(depth + 1)
        if self._accept("("):
            tree = self.joined("or", depth + 1)
            self.expect(")", "a closing bracket")
            return tree
        left = self._operand()
        if self._kind == "sign" and (comparison := _COMPARISONS.get(self._token)):
            self._advance()
            right = self._operand()
            if left[0] == right[0] == "value":
                raise ConfigError(
                    "A comparison in 'where' names no column; quote one in `backticks`."
                )
            return comparison, left, right
        if left[0] != "column":
            raise self._error("a comparison")
        return self._about(left)

    def _about(self, column: Tree) -> Tree:
        tree: Tree
        is_ = self._accept("is")
        negated = self._accept("not")
        if is_:
            if not (self._accept("null") or self._accept("none")):
                raise self._error("NULL")
            tree = "null", column
        elif self._accept("in"):
            tree = "in", column, *self._values()
        elif self._accept("between"):
            low = self._operand()
            self.expect("and", "AND")
            tree = "and", (">=", column, low), ("<=", column, self._operand())
        elif negated:
            raise self._error("IN or BETWEEN")
        else:
            tree = "=", column, ("value", True)
        return ("not", tree) if negated else tree

    def _values(self) -> list[Tree]:
        closing = "]" if self._accept("[") else ")"
        if closing == ")":
            self.expect("(", "a list in brackets")
        values = []
        while not self._accept(closing):
            values.append(self._value("a value"))
            if not self._accept(","):
                self.expect(closing, "a comma or a closing bracket")
                break
        return values

    def _operand(self) -> Tree:
        if self._kind != "name":
            return self._value("a column or a value (test for null with IS NULL)")
        names: list[str] = []
        while not names or self._accept("."):
            if self._kind != "name":
                raise self._error("a member's name")
            names.append(self._token.strip("`"))
            self._advance()
        return "column", *names

    def _value(self, wanted: str) -> Tree:
        token = self._token
        value: object
        if self._kind == "number":
            value = Decimal(token)
        elif self._kind == "text":
            value = token[1:-1].replace(token[0] * 2, token[0])
        elif token in ("true", "false"):
            value = token == "true"
        else:
            raise self._error(wanted)
        self._advance()
        return "value", value

    def _accept(self, token: str) -> bool:
        if found := self._token == token:
            self._advance()
        return found

    def _advance(self) -> None:
        self._start, self._kind, self._token = self._end, "end", ""
        if self._end < len(self._text):
            if not (match := _TOKEN.match(self._text, self._end)):
                raise self._error("a name, a value or a comparison")
            self._end, self._kind = match.end(), str(match.lastgroup)
            self._token = match[self._kind]
            if self._kind == "name" and self._token.lower() in _KEYWORDS:
                self._kind, self._token = "keyword", self._token.lower()

    def _error(self, wanted: str) -> ConfigError:
        rest = self._text[self._start :].lstrip()
        found = repr(rest[:30]) if rest else "its end"
        return ConfigError(f"The option 'where' needs {wanted}, but has {found} there.")
