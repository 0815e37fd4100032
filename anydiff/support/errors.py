"""Every error that anydiff raises, and the one form in which they are shown."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self

from anydiff.support.source import Source


class Error(Exception):
    """The base of all of anydiff's errors.

    Code that finds a fault raises the bare reason. Whoever knows the op and its operands
    then adds them with `_locate`.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self._reason = reason
        self._subject: str | None = None
        self._operands: tuple[str, ...] = ()
        self._source: Source | None = None

    def _locate(self, subject: str, operands: Iterable[str] = (), source: Source | None = None) -> Self:
        self._subject, self._operands, self._source = subject, tuple(operands), source
        return self

    def __str__(self) -> str:
        lines = [f"{self._subject}: {self._reason}" if self._subject else self._reason, *self._operands]
        if self._source is not None:
            lines.append(f"built at {self._source}")
        return "\n  ".join(lines)


class ShapeError(Error):
    """Shapes or axes do not fit an op."""


class DTypeError(Error):
    """A dtype is not accepted, or a value does not fit one."""


class FeedError(Error):
    """A feed is missing, unknown, or does not fit its placeholder."""


class SignatureError(Error):
    """An op's declaration is inconsistent, or its code does not keep to it."""


class GradientError(Error):
    """A derivative is missing or wrong."""


class UnsupportedOpError(Error):
    """An op has no form in the place where it is needed."""


class FormatError(Error):
    """A file cannot be read."""


class DeviceError(Error):
    """An executor cannot run here."""


class NotFiniteError(Error, FloatingPointError):
    """A step's loss or one of its gradients is NaN or infinite."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the call does not accept."""


class IndexRangeError(ShapeError, IndexError):
    """An index is outside its axis, or another value in the data is outside its range."""


class UnknownNameError(Error, KeyError):
    """No variable or op has the name."""


def index_out_of_range(index: int, size: int, message: str = "") -> IndexRangeError:
    """A `message` replaces the wording. In it, "{value}" is the index and "{last}" is the largest one allowed."""
    if message:
        return IndexRangeError(message.replace("{value}", str(index)).replace("{last}", str(size - 1)))
    return IndexRangeError(f"index {index} is out of range for an axis of size {size}")


for _error in (Error, *Error.__subclasses__(), IndexRangeError):
    _error.__module__ = "anydiff"  # tracebacks show the public name
