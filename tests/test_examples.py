"""Every program in `examples/` runs on `demo`, and prints the right answer."""

import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
OUTPUTS = {
    "chat.py": "Hello! How can I help you today?\nThe capital of France is Paris.\n",
    "classify.py": "France: Paris\nItaly: Rome\n",
    "extract.py": "Capital(city='Rome')\n",
    "retrieve.py": "The capital of France is Paris.\n",
    "tools.py": "get_weather('Oslo')\nThe tool says:\nsunny in Oslo\n",
    "image.py": "Red.\n",
    "parallel.py": "1, 2, 3.\n1, 2, 3, 4.\n1, 2, 3, 4, 5.\n",
}


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_an_example_prints_its_answer(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert capsys.readouterr().out == OUTPUTS[name]
