"""Imports go one way, and heavy libraries are loaded only by the code that needs them."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LAYERS = ["cli", "serve", "session", "engine", "runtime", "modelfile", "kernels"]
OWNERS = {"torch": "kernels.gpu", "triton": "kernels.gpu", "fastapi": "serve", "starlette": "serve"}
HEAVY = {"torch", "triton", "fastapi", "huggingface_hub", "llguidance", "prompt_toolkit", "safetensors"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def imports():
    """For each module, by its name within the package, every name that it imports anywhere."""
    paths = {path.resolve() for top in ("hybrid", "kernels", "serve") for path in (ROOT / top).rglob("*.py")}
    names = {path: ".".join(path.relative_to(ROOT).with_suffix("").parts) for path in paths}
    return {name.removeprefix("hybrid."): set(imported(path)) for path, name in names.items()}


def test_no_layer_reaches_one_above_it_however_indirectly(imports):
    uses = {module.partition(".")[0]: set() for module in imports}
    for module, names in imports.items():
        uses[module.partition(".")[0]] |= {
            n.split(".")[1] for n in names if n.startswith("hybrid.")
        } & uses.keys()
    for rank, layer in enumerate(LAYERS):
        reached = {layer}
        while more := set().union(*(uses[part] for part in reached)) - reached:
            reached |= more
        assert not reached & set(LAYERS[:rank]), layer
    assert "session" in uses["cli"]


def test_each_framework_has_one_owner(imports):
    users = {(name.partition(".")[0], module) for module, names in imports.items() for name in names}
    assert ("torch", "kernels.gpu") in {(library, module.rpartition(".")[0]) for library, module in users}
    assert [(lib, module) for lib, module in users if not module.startswith(OWNERS.get(lib, ""))] == []
    assert [(lib, module) for lib, module in users if lib in ("kernels", "serve", "tests", "bench")] == []


@pytest.mark.parametrize(
    ("argv", "needed", "unneeded"),
    [
        ("--help", "argparse", HEAVY | {"numpy", "jinja2", "tokenizers"}),
        ("inspect demo", "numpy", HEAVY | {"jinja2", "tokenizers"}),
        ("run demo Hello --no-gpu --threads 1", "tokenizers", HEAVY),
        ("serve absent.gguf --no-gpu --port 0", "uvicorn", HEAVY - {"fastapi"}),
    ],
)
def test_a_verb_loads_only_what_it_needs(argv, needed, unneeded):
    command = [sys.executable, "-X", "importtime", "-m", "hybrid", *argv.split()]
    log = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert needed in loaded and not loaded & unneeded
