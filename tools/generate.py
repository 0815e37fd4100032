"""Write the files that follow from others: the namespaces' stub, the op reference and the compiled schema."""

from __future__ import annotations

import inspect
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anydiff as ad
from anydiff.ir import namespaces

ROOT = Path(__file__).parent.parent
SCHEMA = ROOT / "anydiff/serialization/saving/graph.proto"
FAMILIES = {"ALL_DTYPES": "any", "NUMBERS": "numbers", "FLOATS": "floats", "INTEGERS": "integers"}

STUB_HEADER = """\
# Written by `make generate` from the registry. Edit the ops, not this file.
import builtins
from collections.abc import Callable, Sequence
from typing import Any

from anydiff.ir.complex import Complex, ComplexLike
from anydiff.ir.dims import Size
from anydiff.ir.dtypes import DTypeLike
from anydiff.ir.types import Axes, Ints, Operand, ShapeLike
from anydiff.ir.variable import Variable

CLASSES: dict[str, type]

def add_op(namespace: str, op: Any, definition: Callable[..., Any]) -> None: ...
def add_function(namespace: str, build: Callable[..., Any]) -> None: ...

class Namespace:
    def __init__(self, graph: Any) -> None: ...
"""

REFERENCE_HEADER = """\
# Op reference

Written by `make generate` from the registry. Every call also takes `name=`. Under an op stand the
types of its inputs and outputs (`?` optional, `*` a list) and the dtypes that each letter stands for.
An entry without them is a function that builds other ops.
[Conventions](conventions.md) says what holds for all of them.
"""


def methods(namespace: str) -> Iterator[tuple[str, Any]]:
    members = vars(namespaces.CLASSES[namespace])
    ours = (name for name, member in members.items() if getattr(member, "__module__", "").startswith("anydiff.ops"))
    return ((name, members[name]) for name in sorted(ours))


def parameters(method: Any, *, typed: bool) -> str:
    ports = method.op.inputs if method.op else {}
    texts, seen_star = [], False
    for parameter in list(inspect.signature(method).parameters.values())[1 : None if typed else -1]:
        if parameter.kind is parameter.KEYWORD_ONLY and not seen_star:
            texts.append("*")
        seen_star |= parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        text = "*" * (parameter.kind is parameter.VAR_POSITIONAL) + parameter.name
        if typed:
            port = ports.get(parameter.name)
            operand = port and ("Sequence[Operand]" if port.variadic else "Operand" + " | None" * port.optional)
            text += f": {operand or parameter.annotation}"
        if parameter.default is not parameter.empty:
            text += f" = {parameter.default!r}" if typed else f"={parameter.default!r}"
        texts.append(text.replace("'", '"'))
    return ", ".join(texts)


def result_type(method: Any) -> str:
    if method.op is None:
        return str(method.__annotations__["return"])
    ports = method.op.outputs.values()
    items = ["list[Variable]" if p.variadic else "Variable" + " | None" * p.optional for p in ports]
    return items[0] if len(items) == 1 else f"tuple[{', '.join(items)}]"


def stub() -> str:
    lines = [STUB_HEADER]
    for namespace, cls in reversed(namespaces.CLASSES.items()):
        lines.append(f"class {cls.__name__}(Namespace):")
        if namespace == "sd":
            lines += [
                f"    {name}: {c.__name__}" for name, c in namespaces.CLASSES.items() if name not in ("sd", "internal")
            ]
        for name, method in methods(namespace):
            lines.append(f"    def {name}(self, {parameters(method, typed=True)}) -> {result_type(method)}:")
            lines.append(textwrap.indent(f'"""{inspect.getdoc(method)}"""', " " * 8))
        lines += ["    ...", ""] if lines[-1].startswith("class") else [""]
    text = "\n".join(lines)
    return text if "builtins." in text else text.replace("import builtins\n", "")


def family_name(dtypes: tuple[Any, ...]) -> str:
    named = (word for name, word in FAMILIES.items() if set(getattr(ad, name)) == set(dtypes))
    return next(named, ", ".join(dtype.name for dtype in dtypes))


def types_line(op: ad.Op) -> str:
    inputs, outputs = (", ".join(f"{n}: {p}" for n, p in ports.items()) for ports in (op.inputs, op.outputs))
    used = {port.base for port in (*op.inputs.values(), *op.outputs.values())}
    families = [f"; {letter}: {family_name(dtypes)}" for letter, dtypes in op.dtypes.items() if letter in used]
    return f"`({inputs}) -> ({outputs})`{''.join(families)}"


def reference() -> str:
    lines = [REFERENCE_HEADER]
    for namespace in namespaces.CLASSES:
        prefix = "sd" if namespace == "sd" else f"sd.{namespace}"
        entries = [] if namespace == "internal" else list(methods(namespace))
        lines += [f"## {prefix}", ""] if entries else []
        for name, method in entries:
            lines += [
                f"### `{prefix}.{name}({parameters(method, typed=False)})`",
                "",
                str(inspect.getdoc(method)),
                "",
            ]
            lines += [types_line(method.op), ""] if method.op else []
    return "\n".join(lines)


def descriptor() -> bytes:
    """The file format's schema, compiled."""
    with tempfile.TemporaryDirectory() as folder:
        target = Path(folder, "descriptor")
        options = [f"--proto_path={SCHEMA.parent}", f"--descriptor_set_out={target}"]
        subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, SCHEMA.name], check=True)
        return target.read_bytes()


GENERATED = {
    ROOT / "anydiff/ir/namespaces.pyi": lambda: stub().encode(),
    ROOT / "docs/ops.md": lambda: reference().encode(),
    SCHEMA.with_suffix(".binpb"): descriptor,
}

if __name__ == "__main__":
    for path, make in GENERATED.items():
        path.write_bytes(make())
