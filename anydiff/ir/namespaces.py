"""`sd.nn`, `sd.math` and the rest. Ops add their own methods here as they are declared.

Editors and type checkers read the stub beside this file, which `make generate` writes from the registry.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from anydiff.ir import registry
from anydiff.support.errors import SignatureError


class Namespace:
    """A family of ops, bound to one graph."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            registry.load_plugins()
        try:
            return object.__getattribute__(self, name)
        except AttributeError as error:
            raise AttributeError(f"{error}{_nearest_op(name)}") from None


def _nearest_op(name: str) -> str:
    """A hint at the op meant, in whichever namespace it is."""
    if name.startswith("_"):
        return ""
    import difflib

    paths = {
        method: f"sd.{method}" if namespace == "sd" else f"sd.{namespace}.{method}"
        for namespace, methods in reversed(CLASSES.items())
        for method in vars(methods)
        if namespace != "internal"
    }
    return "".join(f"; did you mean {paths[close]}?" for close in difflib.get_close_matches(name, paths, n=1))


ArrayOps = type("ArrayOps", (Namespace,), {})  # the graph's own methods
CLASSES: dict[str, type] = {
    "sd": ArrayOps,
    **{
        name: type(f"{name.title()}Ops", (Namespace,), {})
        for name in ("math", "nn", "cnn", "rnn", "loss", "image", "linalg", "fft", "random", "bitwise", "internal")
    },
}


def add_op(namespace: str, op: Any, definition: Callable[..., Any]) -> None:
    def method(self: Namespace, /, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        return self._graph._core.apply(op, args, kwargs, name)

    _install(namespace, definition, method, op)


def add_function(namespace: str, build: Callable[..., Any]) -> None:
    def method(self: Namespace, /, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        return self._graph._core.call_function(build, args, kwargs, name)

    _install(namespace, build, method, None)


def _is_ours(definition: Any) -> bool:
    return bool(definition.__module__.startswith("anydiff."))


def _is_taken_by_graphs(name: str) -> bool:
    """Graphs inherit the namespace "sd", so an attribute of their own would hide an op."""
    classes = ArrayOps.__subclasses__()
    for kind in classes:
        classes += kind.__subclasses__()
    is_instance_attribute = name.startswith("_") or (name in CLASSES and name not in ("sd", "internal"))
    return is_instance_attribute or any(name in vars(kind) for kind in classes if _is_ours(kind))


def _install(namespace: str, definition: Callable[..., Any], method: Any, op: Any) -> None:
    namespace, _, method_name = namespace.partition(".")
    method_name = method_name or definition.__name__
    if namespace not in CLASSES:
        raise SignatureError(f"{definition.__name__}: there is no namespace {namespace!r}")
    existing = vars(CLASSES[namespace]).get(method_name)
    is_shadowed = namespace == "sd" and not _is_ours(definition) and _is_taken_by_graphs(method_name)
    if is_shadowed or (existing is not None and _is_ours(existing)):
        raise SignatureError(f"{definition.__name__}: the namespace {namespace} already has a built-in of this name")
    functools.update_wrapper(method, definition)
    first, *rest = inspect.signature(definition).parameters.values()
    name = inspect.Parameter("name", inspect.Parameter.KEYWORD_ONLY, default=None, annotation="str | None")
    method.__signature__ = inspect.Signature([inspect.Parameter("self", first.kind), *rest, name])
    method.op = op
    setattr(CLASSES[namespace], method_name, method)
