import sys
import time

import pytest

from padlight.utils.progress import stopwatch


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_log_gets_one_line_and_a_terminal_a_timer(is_terminal, monkeypatch, capsys):
    monkeypatch.setattr("padlight.utils.progress.DELAY", 0.02)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    with stopwatch("Compiling", True):
        time.sleep(0.35)
    shown = capsys.readouterr().err
    assert "Compiling: 00:00" in shown if is_terminal else shown == "Compiling ...\n"
