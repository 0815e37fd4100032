"""Every error that anydiff raises, and the one form in which they are shown."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from anydiff.support.source import Source


@dataclass
class Details:
    reason: str
    subject: str | None = None
    operands: tuple[str, ...] = ()
    source: Source | None = None
    graphs: tuple[object, ...] = ()  # if a variable of one was used in the other


class Error(Exception):
    """The base of all of anydiff's errors."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self._details = Details(reason)

    def __str__(self) -> str:
        shown = self._details
        lines = [f"{shown.subject}: {shown.reason}" if shown.subject else shown.reason, *shown.operands]
        if shown.source is not None:
            lines.append(f"built at {shown.source}")
        return "\n  ".join(lines)


AnyError = TypeVar("AnyError", bound=Error)


def details(error: Error) -> Details:
    return error._details


def located(error: AnyError, subject: str, operands: Iterable[str] = (), source: Source | None = None) -> AnyError:
    """Code that finds a fault raises the bare reason. Whoever knows the op and its operands adds them with this."""
    error._details = Details(error._details.reason, subject, tuple(operands), source, error._details.graphs)
    return error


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


class TooLargeError(DeviceError):
    """A run needs `share` times the memory that it may use. It has stored nothing."""

    share = 1.0


class NotFiniteError(Error, FloatingPointError):
    """A step's loss, a gradient or a value that it would store is NaN or infinite, or a checked result is."""


class ConvergenceError(Error, ArithmeticError):
    """A solver or a loop could not reach an answer."""


class ArgumentError(Error, ValueError):
    """An argument has a value that the call does not accept."""


class IndexRangeError(ShapeError, IndexError):
    """An index is outside its axis, or another value in the data is outside its range."""


class UnknownNameError(Error, KeyError):
    """No variable or op has the name."""


NOT_CONVERGED = "did not converge"
EXAMPLES_MIX = "each example's y must depend on its own x alone, but the examples mix"


def index_out_of_range(index: int, size: int, message: str = "") -> Error:
    """A `message` replaces the wording. In it, "{value}" is the index and "{last}" is the largest one allowed.

    An index's check is the one that every executor and ONNX can make, so solvers fail through it too.
    """
    if NOT_CONVERGED in message:
        return ConvergenceError(message)
    if EXAMPLES_MIX in message:
        return GradientError(message)
    if message:
        return IndexRangeError(message.replace("{value}", str(index)).replace("{last}", str(size - 1)))
    return IndexRangeError(f"index {index} is out of range for an axis of size {size}")


for _error in (Error, *Error.__subclasses__(), IndexRangeError):
    _error.__module__ = "anydiff"  # tracebacks show the public name
