"""Every op by name."""

from __future__ import annotations

import sys
from types import MappingProxyType
from typing import TYPE_CHECKING

from anydiff.ir.record import Op
from anydiff.support.errors import SignatureError, UnknownNameError
from anydiff.support.forking import Protects, fork_safe_lock
from anydiff.support.source import warn

if TYPE_CHECKING:
    from collections.abc import Mapping


ENTRY_POINT_GROUP = "anydiff.ops"

_ops: dict[str, Op] = {}
_plugin_lock = fork_safe_lock(sys.modules[__name__], "_plugin_lock", Protects.BOOKKEEPING)
_plugins_loaded = False
# Counts changes of default derivatives, so that graphs know when to drop gradients that they cached.
derivative_revision = 0


def register(op: Op) -> None:
    """Add `op`, replacing a user's op of the same name.

    A user's op may share a built-in one's name, so that a release that adds ops breaks no
    program. The built-in op keeps the name, and the user's is listed as `user.<name>`.
    """
    existing = _ops.get(op.name)
    if existing is None or not existing._spec.builtin:
        _ops[op.name] = op
    elif op._spec.builtin:
        raise SignatureError(f"two built-in ops are named {op.name}")
    else:
        _ops[f"user.{op.name}"] = op


def is_registered(op: Op) -> bool:
    return _ops.get(op.name) is op or _ops.get(f"user.{op.name}") is op


def load_plugins() -> None:
    """Import the modules in the entry-point group, once. Their decorators do the registering."""
    global _plugins_loaded
    with _plugin_lock:
        if _plugins_loaded:
            return
        _plugins_loaded = True
        from importlib.metadata import entry_points  # slow to import

        for entry in entry_points(group=ENTRY_POINT_GROUP):
            try:
                entry.load()
            except Exception as error:  # one broken package must not take the others' ops with it
                warn(f"the ops of {entry.value} are missing: {type(error).__name__}: {error}")


def registered_ops() -> Mapping[str, Op]:
    """Each op by its name: ours, the user's, and those of installed packages."""
    load_plugins()
    return MappingProxyType(dict(_ops))


def find_op(op: Op | str) -> Op:
    if not isinstance(op, str):
        # A namespace method, such as `sd.nn.relu`, stands for its op.
        found = getattr(op, "op", op) if callable(op) else op
        if not isinstance(found, Op):
            raise SignatureError(f"{op!r} is not an op; decorate it with ad.op, ad.kernel_op or ad.derivative")
        return found
    if op not in _ops:
        load_plugins()
    if op not in _ops:
        raise UnknownNameError(f"no op is named {op!r}{suggestion(op, _ops)}")
    return _ops[op]


def suggestion(name: str, known: Mapping[str, object]) -> str:
    import difflib

    close = difflib.get_close_matches(name, known, n=1)
    return f'; did you mean "{close[0]}"?' if close else ""
