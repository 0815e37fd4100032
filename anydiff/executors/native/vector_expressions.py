"""Ops' expressions, rewritten for the vectors of `vector.h`. C has no `?:` for those."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

_TOKEN = re.compile(r"\(float\)|\{\d+\}|\w+|[<>=!]=|<<|>>|&&|\|\||\S")
_LEVELS = (("|",), ("^",), ("&",), ("==", "!="), ("<", "<=", ">", ">="), ("+", "-"), ("*", "/"))
_BITWISE, _COMPARING = range(3), range(3, 5)
_FUNCTIONS = ("fabsf", "sqrtf", "ad_expf", "ad_expm1f", "ad_tanhf", "ad_logf", "ad_log1pf", "ad_erff")


class _NoVectorForm(Exception):
    pass


class _Term(NamedTuple):
    """Its text as a vector of floats and as a condition, which `is_truth` says that it is by nature."""

    real: str
    condition: str
    is_truth: bool


def _real(text: str) -> _Term:
    return _Term(text, f"({text} != 0.0f)", False)


def _truth(text: str) -> _Term:
    return _Term(f"ad_converted_v(-{text})", text, True)


class _Parser:
    def __init__(self, expression: str, truths: tuple[bool, ...]) -> None:
        self._tokens, self._truths = ["", *reversed(_TOKEN.findall(expression))], truths

    def _takes(self, *wanted: str) -> str:
        return self._tokens.pop() if self._tokens[-1] in wanted else ""

    def up_to(self, end: str) -> _Term:
        term = self._choice()
        if self._tokens.pop() != end:
            raise _NoVectorForm
        return term

    def _choice(self) -> _Term:
        test = self._binary(0)
        if not self._takes("?"):
            return test
        a, b = self.up_to(":"), self._choice()
        real = f"ad_select_v({test.condition}, {a.real}, {b.real})"
        either = f"(({test.condition} & {a.condition}) | (~{test.condition} & {b.condition}))"
        return _Term(real, either, True) if a.is_truth and b.is_truth else _real(real)

    def _binary(self, level: int) -> _Term:
        if level == len(_LEVELS):
            return self._unary()
        left = self._binary(level + 1)
        while operator := self._takes(*_LEVELS[level]):
            right = self._binary(level + 1)
            if level in _BITWISE:
                if not (left.is_truth and right.is_truth):
                    raise _NoVectorForm
                left = _truth(f"({left.condition} {operator} {right.condition})")
            elif level in _COMPARING:
                left = _truth(f"({left.real} {operator} {right.real})")
            elif left.is_truth and right.is_truth and operator != "*":  # C would do it in integers
                raise _NoVectorForm
            else:
                left = _real(f"({left.real} {operator} {right.real})")
        return left

    def _unary(self) -> _Term:
        token = self._tokens.pop()
        if token == "(":
            return self.up_to(")")
        if token == "(float)":
            return _real(self._unary().real)
        if token == "-":
            operand = self._unary()
            return _real(f"({'0.0f ' * operand.is_truth}-{operand.real})")  # an integer has no -0
        if token in _FUNCTIONS and self._takes("("):
            return _real(f"{token}_v({self.up_to(')').real})")
        if token.startswith("{"):
            return (_truth if self._truths[int(token[1:-1])] else _real)(token)
        if token in ("0", "1"):
            return _Term(f"ad_all({token}.0f)", f"((ad_ints){{{{0}}}} - {token})", True)
        if token == "AD_INFINITY":
            return _real("ad_all(AD_INFINITY)")
        raise _NoVectorForm


@functools.cache
def vector_form(expression: str, truths: tuple[bool, ...], gives_truth: bool) -> str | None:
    """A template like `expression`, or None if it has no vector form. Operands are float32, or bool in `truths`."""
    text = expression.replace("{f}", "f").replace("{T}", "int32_t" if gives_truth else "float")
    try:
        term = _Parser(text, truths).up_to("")
    except _NoVectorForm:
        return None
    return term.condition if gives_truth else term.real
