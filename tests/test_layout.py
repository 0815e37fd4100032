"""How the package's parts may depend on each other, and what they show to users."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import anydiff as ad

ROOT = Path(__file__).parent.parent
FILES = sorted((ROOT / "anydiff").rglob("*.py"))
# Each part imports only from those in earlier rows. A module belongs to the longest name that it begins with.
ORDER = [
    ["support"],
    ["ir"],
    ["ops"],
    ["ops_bp"],
    ["transforms"],
    ["executors"],
    ["executors.compiler"],
    ["executors.native", "executors.cupy"],
    ["executors.choice"],
    ["runtime"],
    ["init", "schedules"],
    ["layers"],
    ["training"],
    ["serialization"],
    ["pictures"],
    ["api"],
    ["cli", "backend"],
    ["__main__", ""],
]
RANKS = {f"anydiff.{part}".rstrip("."): rank for rank, row in enumerate(ORDER) for part in row}


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


TREES = {module_of(path): ast.parse(path.read_text(encoding="utf-8")) for path in FILES}


def part_of(module):
    part = max((part for part in RANKS if f"{module}.".startswith(f"{part}.")), key=len)
    assert part != "anydiff" or module == part, f"{module} has no place in the order"
    return part


def imports(module):
    """Wherever they stand: in functions, under TYPE_CHECKING, or as the text given to `import_module`."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            yield from (
                name if (name := f"{node.module}.{alias.name}") in TREES else node.module for alias in node.names
            )
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield from (argument.value for argument in node.args if isinstance(argument, ast.Constant))


def own_imports(module):
    return {name for name in imports(module) if name.split(".")[0] == "anydiff"}


def test_imports_run_one_way():
    pairs = [(module, used, part_of(module), part_of(used)) for module in TREES for used in own_imports(module)]
    assert [(module, used) for module, used, a, b in pairs if a != b and RANKS[a] <= RANKS[b]] == []


def test_no_files_import_each_other_in_a_circle():
    """Variables, nodes and the builder know each other's types, so `ir` counts as one file."""

    def unit(module):
        return "anydiff.ir" if part_of(module) == "anydiff.ir" else module

    sorter = graphlib.TopologicalSorter()
    for module in TREES:
        sorter.add(unit(module), *set(map(unit, own_imports(module))) - {unit(module)})
    assert len(list(sorter.static_order())) == len(set(map(unit, TREES)))


def test_few_files_are_at_the_top_and_no_name_hides_behind_an_underscore():
    assert len(list((ROOT / "anydiff").glob("*.py"))) <= 7
    assert [module for module in TREES if "._" in module.replace(".__main__", "")] == []


def test_private_names_stay_in_the_file_that_defines_them():
    def is_private(name):
        return name.startswith("_") and not name.startswith("__")

    def reaches(tree):
        nodes = list(ast.walk(tree))
        used = [node for node in nodes if isinstance(node, ast.Attribute) and is_private(node.attr)]
        own = {node.attr for node in used if ast.unparse(node.value) in ("self", "cls")}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        own |= {ast.unparse(node.target) for node in nodes if isinstance(node, ast.AnnAssign)}
        others = {"_replace", "_fields", "_exit", "_getframe"}  # public in the standard library
        others |= {"_check", "_version", "_backward_hooks", "_pack_padded_sequence", "_pad_packed_sequence"}  # PyTorch
        others |= {"_config", "_guards_code"}  # its exporter
        yield from (ast.unparse(n) for n in used if n.attr not in own | others and "cupy()" not in ast.unparse(n))
        yield from (a.name for n in nodes if isinstance(n, ast.ImportFrom) for a in n.names if is_private(a.name))

    outside = {module: list(reaches(tree)) for module, tree in TREES.items() if part_of(module) != "anydiff.ir"}
    assert {module: found for module, found in outside.items() if found} == {}


def test_an_editor_offers_users_only_what_is_public():
    def offered(value):
        return {name for name in dir(value) if not name.startswith("_")}

    sd = ad.Graph()
    step = sd.train_step(sd.var("w", 1.0) ** 2, ad.Sgd(0.1))
    assert offered(sd.ops()[0]) == {"attributes", "inputs", "name", "op", "outputs"}
    assert offered(sd.ops()[0].op) == {"attributes", "derivative", "dtypes", "inputs", "name", "no_gradient", "outputs"}
    of_step = " ".join(sorted(offered(step)))
    assert of_step == "count epoch explain learning_rate name profile scheduled_rate to_onnx updater"
    assert not offered(sd) & {"core", "internal", "names", "nodes", "frame", "values"}
    members = {name: getattr(ad.Variable, name) for name in offered(ad.Variable) - {"graph"}}
    assert [name for name, member in members.items() if not member.__doc__] == []


def test_what_the_package_never_imports():
    for module in TREES:
        forbidden = {"torch", "jax", "onnxruntime"} | (
            set() if "serialization" in module or "backend" in module else {"onnx", "google"}
        )
        forbidden -= {"torch"} if "torch_import" in module else set()
        assert not forbidden & {name.split(".")[0] for name in imports(module)}, module


def test_heavy_imports_are_lazy():
    program = "import sys, anydiff; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert not {"scipy", "onnx", "torch", "google.protobuf", "anydiff.executors.native"} & set(loaded)
