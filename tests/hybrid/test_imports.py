"""Imports go one way, and heavy libraries are loaded only by the code that needs them."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# Every folder and loose module of the package. Each may import only from the rows below its own.
LAYERS = [
    "__main__",
    "cli",
    "serve",
    "__init__",
    "session measure",
    "api",
    "stream",
    "engine",
    "cache text hub",
    "runtime convert",
    "models",
    "images",
    "modelfile",
    "kernels",
    "typed",
    "validate reply options",
    "events",
    "display errors host request settings version warn",
]
OWNERS = {
    **dict.fromkeys(["torch", "triton"], "hybrid.kernels.gpu."),
    **dict.fromkeys(["fastapi", "starlette", "uvicorn"], "hybrid.serve."),
    "pydantic": ("hybrid.serve.", "hybrid.typed"),
    **dict.fromkeys(["psutil", "filelock", "platformdirs", "fcntl", "resource"], "hybrid.host"),
}
SERVER = {"starlette", "uvicorn", "prometheus_client"}
HEAVY = SERVER | {
    "torch",
    "triton",
    "huggingface_hub",
    "llguidance",
    "prompt_toolkit",
    "rich",
    "markdown_it",
    "safetensors",
    "PIL",
    "docstring_parser",
    "pypdf",
    "filelock",
}


def module_paths():
    """Returns each source file by its dotted name. A folder's own file is `folder.__init__`."""
    paths = {path.resolve() for top in ("hybrid", "kernels", "serve") for path in (ROOT / top).rglob("*.py")}
    names = {path: ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths}
    return {"hybrid." + name.removeprefix("hybrid."): path for path, name in names.items()}


def imported(source):
    """Yields every name that the source imports, also inside functions and under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"line {node.lineno} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_graph(imports):
    """Returns, for each module, the modules of ours that it imports."""

    def module_of(name):
        found = [each for each in (name, f"{name}.__init__") if each in imports]
        return found[0] if found else module_of(name.rpartition(".")[0])

    return {
        module: {module_of(name) for name in names if name.partition(".")[0] == "hybrid"}
        for module, names in imports.items()
    }


def folded(graph, depth):
    """Merges the modules whose names agree in their first `depth` parts."""
    merged = {}
    for module, used in graph.items():
        own, *others = (".".join(name.split(".")[:depth]) for name in (module, *used))
        merged.setdefault(own, set()).update(set(others) - {own})
    return merged


def cycles(graph):
    """Returns one cycle, if there is any, for each depth of folders. The deepest is of single modules."""
    found = []
    for depth in range(2, max(name.count(".") for name in graph) + 2):
        try:
            graphlib.TopologicalSorter(folded(graph, depth)).prepare()
        except graphlib.CycleError as error:
            found.append(" imports ".join(reversed(error.args[1])))
    return found


@pytest.fixture(scope="module")
def imports():
    return {module: set(imported(path.read_bytes())) for module, path in module_paths().items()}


def test_every_folder_and_module_imports_only_from_lower_layers(imports):
    rank = {f"hybrid.{part}": row for row, parts in enumerate(LAYERS) for part in parts.split()}
    uses = folded(module_graph(imports), 2)
    assert uses.keys() == rank.keys()
    assert "hybrid.session" in uses["hybrid.cli"]
    assert [(part, used) for part in uses for used in uses[part] if rank[used] <= rank[part]] == []


def test_no_modules_or_folders_import_each_other_in_a_cycle(imports):
    assert cycles(module_graph(imports)) == []


@pytest.mark.parametrize(
    "sources",
    [
        {"a.x": "from hybrid.a import y", "a.y": "def f():\n import hybrid.a.x"},
        {"a.__init__": "import hybrid.a.x", "a.x": "if TYPE_CHECKING:\n from hybrid.a import Thing"},
        {"a.x": "from hybrid.b.x import f", "a.y": "", "b.x": "", "b.y": "from hybrid.a.y import g"},
    ],
    ids=["local", "for types", "between folders"],
)
def test_a_hidden_cycle_is_found(sources):
    assert cycles(module_graph({f"hybrid.{name}": set(imported(text)) for name, text in sources.items()}))


def test_each_framework_has_one_owner(imports):
    users = {(name.partition(".")[0], module) for module, names in imports.items() for name in names}
    assert [(lib, module) for lib, module in users if not module.startswith(OWNERS.get(lib, ""))] == []
    assert [(lib, module) for lib, module in users if lib in ("kernels", "serve", "tests", "bench")] == []


def test_the_heavy_libraries_are_ones_that_we_import(imports):
    assert HEAVY - {name.partition(".")[0] for names in imports.values() for name in names} == set()


@pytest.mark.parametrize(
    ("argv", "needed", "unneeded"),
    [
        ("--help", "argparse", HEAVY | {"numpy", "jinja2", "tokenizers", "psutil", "platformdirs"}),
        ("inspect demo", "numpy", HEAVY | {"jinja2", "tokenizers", "psutil"}),
        ("run demo Hello --no-gpu --threads 1", "tokenizers", HEAVY | {"platformdirs"}),
        ("serve absent.gguf --no-gpu --port 0", "uvicorn", HEAVY - SERVER),
    ],
    ids=["help", "inspect", "run", "serve"],
)
def test_a_verb_loads_only_what_it_needs(argv, needed, unneeded):
    command = [sys.executable, "-X", "importtime", "-m", "hybrid", *argv.split()]
    log = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert needed in loaded and not loaded & unneeded
