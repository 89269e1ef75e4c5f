import ast
import re
from pathlib import Path

import pytest

import padlight

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text("utf-8")
    if "ChEMBLActivity" in text:
        pytest.importorskip("rdkit")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for block in re.findall(r"```python\n(.*?)```", text, flags=re.DOTALL):
        # Compiling takes most of a minute. Slow tests compile the README's block and the tutorial's module.
        exec(block.replace('strategy="static"', "strategy=padlight.StaticStrategy(compile=False)"), names)


def messages_of(path):
    """The file's strings other than docstrings, with … for each formatted value."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value


def test_each_message_of_the_troubleshooting_page_is_in_the_source():
    source = "\n".join(text for path in Path(padlight.__file__).parent.rglob("*.py") for text in messages_of(path))
    cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / "troubleshooting.md").read_text("utf-8"), flags=re.MULTILINE)
    quoted = [cell.strip("`") for cell in cells if cell != "Message"]
    assert quoted
    assert [message for message in quoted if message not in source] == []


def test_the_reference_has_each_public_name():
    listed = re.findall(r"^::: padlight\.(\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), flags=re.MULTILINE)
    assert sorted(listed) == sorted(padlight.__all__)


def test_the_tutorial_lists_each_example():
    listed = re.findall(r"\]\(\.\./examples/(.+?)\)", (ROOT / "docs" / "tutorial.md").read_text("utf-8"))
    assert set(listed) == {path.name for path in (ROOT / "examples").iterdir() if path.suffix in (".py", ".yaml")}
