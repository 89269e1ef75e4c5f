"""Each public name has an example in its docstring, and that runs."""

import doctest
import inspect

import pytest

import padlight


@pytest.mark.parametrize("name", padlight.__all__)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.cleandoc(getattr(padlight, name).__doc__)
    example = doctest.DocTestParser().get_doctest(text, {"__name__": "__main__"}, name, None, 0)
    assert example.examples, "It has no example."
    report = []
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert not doctest.DocTestRunner(optionflags=flags).run(example, out=report.append).failed, "".join(report)
