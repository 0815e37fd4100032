"""What all layers share: finding the layers in each other's attributes, and naming and making their weights."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
from abc import ABCMeta
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, overload

from anydiff.ir import ArgumentError, Shape, ShapeError, Variable, core, dtypes, shapes
from anydiff.ir.variable import describe, has_value, holds_state, is_literal
from anydiff.runtime.graph import BaseGraph
from anydiff.support.errors import Error, details, located
from anydiff.support.source import user_line

# (layer, input, the weight's shape, its initialiser) -> the weight, computed from others that it makes
Parametrization: TypeAlias = Callable[["Layer", Variable, Shape, Any], Variable]

_calling: ContextVar[Layer | None] = ContextVar("calling", default=None)


class _Stem(NamedTuple):
    """What begins the names in a model. It lapses with `first`, if the call that made that is undone."""

    text: str
    first: Variable


class _LayerType(ABCMeta):
    """So that any layer takes `name=`, and none has to call `super().__init__`."""

    def _construct(cls, *args: Any, **settings: Any) -> Any:
        signature = inspect.signature(cls.__init__)  # type: ignore[misc]
        name = settings.get("name") if "name" in signature.parameters else settings.pop("name", None)
        try:
            signature.bind(None, *args, **settings)
        except TypeError as error:
            accepted = (f"{key}=" if p.kind is p.KEYWORD_ONLY else key for key, p in signature.parameters.items())
            advice = f"it takes ({', '.join(list(accepted)[1:])}), and finds the input's size at its first call"
            raise ArgumentError(f"{cls.__name__}: {error}; {advice}") from None
        layer = type.__call__(cls, *args, **settings)
        Layer.__init__(layer, name=name)
        vars(layer).update(_made_in=_calling.get())
        layer._adopt()
        return layer

    if not TYPE_CHECKING:  # or editors would show its arguments in place of each layer's
        __call__ = _construct


class Layer(metaclass=_LayerType):
    """The base of the layers, and of your own. Put layers in attributes, and use them in `__call__`.

    An attribute may also hold lists, tuples and dicts of layers. Weights are named after attributes and positions, as
    in `blocks.0.up.weight`. A layer's `name=` takes the place of its own part of that, or else comes before it all.
    """

    _given_name: str | None = None
    _made_in: Layer | None = None  # during that layer's call
    _holders: tuple[Layer, ...] = ()  # those that have had it in an attribute
    _stem: _Stem | None = None
    _parametrizations: Mapping[str, Parametrization] = {}
    _unused: frozenset[str] = frozenset()  # among the parametrizations

    def __init__(self, *, name: str | None = None) -> None:
        if name is not None:
            if not isinstance(name, str) or not name:
                raise ArgumentError(f"a layer's name must be a string that is not empty, not {name!r:.60}")
            vars(self).update(_given_name=name)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if (call := vars(cls).get("__call__")) is not None:
            cls.__call__ = functools.wraps(call)(  # type: ignore[method-assign, assignment]
                lambda self, /, *args, **kwargs: self._run(call, args, kwargs)
            )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise ArgumentError(f"{type(self).__name__} needs a method __call__, which is what PyTorch calls forward")

    @property
    def weights(self) -> list[Variable]:
        """The trainable variables that it and the layers in it have made so far."""
        return [variable for variable in self._stored() if variable.kind == "variable"]

    @property
    def states(self) -> list[Variable]:
        """Likewise the states, such as batch norm's running statistics."""
        return list(filter(holds_state, self._stored()))

    def var(self, name: str, like: Variable, shape: Any, init: Any = None) -> Variable:
        """A weight of this layer's own, which is then its attribute `name`. The first call makes it, as `sd.var` does.

        It is in the graph of the input `like`, and has that graph's dtype, or the input's if that is wider.
        """
        if name not in self._parametrizations:
            return self._own("variable", name, like, shape, init)
        self._unused -= {name}
        return self._parametrizations[name](self, like, shapes.as_shape(shape), init)

    def state(self, name: str, like: Variable, shape: Any, init: Any = None) -> Variable:
        """Like `var`, for a value that is stored but not trained."""
        return self._own("state", name, like, shape, init)

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        if key not in _BOOKKEEPING:
            self._adopt({key: value})

    def __getattr__(self, key: str) -> Any:
        reason = f"{type(self).__name__} has no attribute {key!r}"
        if key in self._parametrizations:
            reason += "; each call computes it from the layer's weights"
        elif key.startswith(("weight", "bias", "running_")):
            reason += "; a layer makes its weights at its first call"
        raise AttributeError(reason, name=key, obj=self)

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to whichever layer is given it, and not to a copy of this one's holder."""
        state = {key: value for key, value in vars(self).items() if not _is_undone(value)}
        return state | {"_holders": (), "_made_in": None, "_stem": self._live_stem()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._adopt()

    def __repr__(self) -> str:
        sizes = [int(weight.size) for weight in self.weights]
        return f"<{self._label()}, {sum(sizes):,} numbers in {len(sizes)} weights>"

    def _run(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._adopt()  # a list may have grown
        inputs = (value for value in (*args, *kwargs.values()) if isinstance(value, Variable))
        first, token = next(inputs, None), _calling.set(self)
        try:
            with nullcontext() if first is None else core(first.graph).transaction():
                result = call(self, *args, **kwargs)
                if self._unused and token.old_value is not self:
                    raise ArgumentError(f"it has no weight {min(self._unused)!r} to reparametrize")
                return result
        except Error as error:
            if details(error).subject is None:
                located(error, self._label(), source=user_line() if isinstance(error, ShapeError) else None)
            raise
        finally:
            _calling.reset(token)

    # The tree of layers

    def _members(self, attributes: Mapping[str, Any] | None = None) -> Iterator[tuple[str, Layer | Variable]]:
        """The layers and variables in its attributes, each with its dotted place."""
        pending = [item for item in (attributes or vars(self)).items() if item[0] not in _BOOKKEEPING][::-1]
        seen = set[int]()
        while pending:
            place, value = pending.pop()
            if isinstance(value, Layer | Variable):
                yield place, value
            elif isinstance(value, list | tuple | dict) and id(value) not in seen:
                seen.add(id(value))
                items = value.items() if isinstance(value, dict) else enumerate(value)
                pending += [(f"{place}.{key}", item) for key, item in items if isinstance(item, _SEARCHED)][::-1]

    def _adopt(self, attributes: Mapping[str, Any] | None = None) -> None:
        for _, member in self._members(attributes):
            if isinstance(member, Layer) and not any(holder is self for holder in member._holders):
                member._holders += (self,)

    def _place(self) -> tuple[Layer, list[str]]:
        """The outermost layer, and the way from there to this one. A shared layer belongs to its first holder."""
        layer, path, seen = self, list[str](), {id(self)}
        while True:
            holders = (holder for holder in layer._holders if id(holder) not in seen)
            found = next(((h, place) for h in holders for place, member in h._members() if member is layer), None)
            if found is None:
                return layer, path
            head, dot, key = found[1].rpartition(".")
            path.insert(0, head + dot + (layer._given_name or key))
            layer = found[0]
            seen.add(id(layer))

    def _label(self) -> str:
        root, path = self._place()
        name = ".".join(filter(None, [root._given_name, *path]))
        return type(self).__name__ + (f' "{name}"' if name else "")

    def _stored(self, seen: set[int] | None = None) -> Iterator[Variable]:
        seen = {id(self)} if seen is None else seen
        members = [member for _, member in self._members()]
        for member in sorted(members, key=lambda member: isinstance(member, Layer)):  # its own first, as in PyTorch
            if id(member) not in seen:
                seen.add(id(member))
                if isinstance(member, Layer):
                    yield from member._stored(seen)
                elif has_value(member) and core(member.graph).names.holds(member):
                    yield member

    # Making weights

    def _own(self, kind: str, name: str, like: Variable, shape: Any, init: Any) -> Variable:
        sd, shape, own = graph_of(like), shapes.as_shape(shape), vars(self).get(name)
        if isinstance(own, Variable) and not _is_undone(own):
            _require_same_graph(own, sd)
            if shapes.shapes_differ(own.shape, shape):
                raise ShapeError(
                    f"{describe(like)} needs a {name} of shape {shapes.show(shape)}, but it has {describe(own)}; "
                    "use another layer for an input of another size"
                )
            return own
        if own is not None and not _is_undone(own):
            raise ArgumentError(f"its attribute {name} is {own!r:.60}, but must be a variable, or be left to the layer")
        if not all(isinstance(size, int) for size in shape):
            raise ShapeError(f"{describe(like)} would need a {name} of shape {shapes.show(shape)}; declare that size")
        root, path = self._place()
        stem = root._stem_in(sd, name if root is self else None)
        dtype = dtypes.common_dtype([sd.dtype, *[like.dtype] * dtypes.is_float(like.dtype)])
        full_name = stem + ".".join([*path, name])
        if core(sd).names.scoped(full_name) in sd and not core(sd).reusing:
            raise ArgumentError(f'the name "{full_name}" is taken; start a new ad.Graph(), or give another name=')
        made = (sd.var if kind == "variable" else sd.state)(full_name, shape=shape, dtype=dtype, init=init)
        vars(self)[name], root._stem = made, root._live_stem() or _Stem(stem, made)
        return made

    def _live_stem(self) -> _Stem | None:
        return None if self._stem is None or _is_undone(self._stem.first) else self._stem

    def _stem_in(self, sd: BaseGraph, weight: str | None) -> str:
        """For an outermost layer. Without a name it has no stem, unless its names are taken."""
        if (stem := self._live_stem()) is not None:
            _require_same_graph(stem.first, sd)
            return stem.text
        if self._made_in is not None and not (self._given_name and core(sd).reusing):
            maker = type(self._made_in).__name__
            raise ArgumentError(f"each call of {maker} would make it anew, with new weights; keep it in an attribute")
        if self._given_name is not None:
            return f"{self._given_name}."
        scope = core(sd).names.prefix
        names = [variable.name.removeprefix(scope) for variable in core(sd).names if variable.name.startswith(scope)]
        taken = {"".join(name.partition(".")[:2]) for name in names}
        members = ((place, member) for place, member in self._members() if isinstance(member, Layer))
        wanted = [f"{p.partition('.')[0] if '.' in p else member._given_name or p}." for p, member in members]
        if taken.isdisjoint([*wanted, "".join((weight or "").partition(".")[:2])]):
            return ""
        if core(sd).reusing:
            raise ArgumentError(
                "a scope with reuse=True shares weights by name; give it a name=, or call one layer twice"
            )
        kind = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(self).__name__).lower()
        return next(itertools.filterfalse(taken.__contains__, (f"{kind}_{number}." for number in itertools.count(1))))


_BOOKKEEPING = frozenset(inspect.get_annotations(Layer))
_SEARCHED = (Layer, Variable, list, tuple, dict)


class Sequential(Layer):
    """Calls layers and plain functions in turn. They are named by position, or by key if given as one dict."""

    def __init__(self, *items: Callable[..., Any] | Mapping[str, Callable[..., Any]], name: str | None = None) -> None:
        super().__init__(name=name)
        named = items[0] if len(items) == 1 and isinstance(items[0], Mapping) else dict(enumerate(items))
        self._keys = list(map(str, named))
        for key, item in zip(self._keys, named.values(), strict=True):
            if not callable(item) or isinstance(item, type):
                advice = "; put a * before a list" if isinstance(item, list | tuple) else ""
                raise ArgumentError(f"item {key} of Sequential must be a layer or a function, not {item!r:.60}{advice}")
            if hasattr(self, key):
                raise ArgumentError(f"an item of Sequential cannot be named {key!r}, which is one of its attributes")
            setattr(self, key, item)

    def __call__(self, x: Any) -> Any:
        for item in self:
            x = item(x)
        return x

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, key) for key in self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    @overload
    def __getitem__(self, index: slice) -> Sequential: ...
    @overload
    def __getitem__(self, index: int) -> Any: ...
    def __getitem__(self, index: int | slice) -> Any:
        return Sequential(*list(self)[index]) if isinstance(index, slice) else getattr(self, self._keys[index])


def graph_of(x: object) -> BaseGraph:
    if not isinstance(x, Variable):
        raise ArgumentError(f"its input must be a variable, such as an sd.placeholder, not {type(x).__name__}")
    assert isinstance(x.graph, BaseGraph)
    return x.graph


def size_of(x: Variable, axis: int) -> int:
    """A size that weights depend on."""
    graph_of(x)
    size = x.shape[shapes.as_axis(axis, x.ndim)]
    if not isinstance(size, int):
        raise ShapeError(f"its weights depend on axis {axis} of {describe(x)}, so that size must be a number")
    return size


def reparametrize(layer: Layer, name: str, parametrization: Parametrization) -> None:
    if not isinstance(layer, Layer):
        raise ArgumentError(f"expected a layer, not {layer!r:.60}")
    if name in layer._parametrizations or (name in vars(layer) and not _is_undone(vars(layer)[name])):
        raise ArgumentError(f"{layer._label()} has its {name} already; wrap a layer once, before its first call")
    layer._parametrizations = {**layer._parametrizations, name: parametrization}
    layer._unused |= {name}


def _is_undone(value: object) -> bool:
    """Whether it is a weight that has been taken out of its graph: by an error, or by a loop that was traced again."""
    is_stored = isinstance(value, Variable) and has_value(value) and not is_literal(value)
    return is_stored and not core(value.graph).names.holds(value)  # type: ignore[attr-defined]


def _require_same_graph(weight: Variable, sd: BaseGraph) -> None:
    if weight.graph is not sd:
        raise ArgumentError("its weights are in another graph; make the layers again for this one")
