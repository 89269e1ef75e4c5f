"""Agreeing among processes on the step after which SIGTERM ends a fit."""

import signal
import time

from lightning.pytorch import Trainer

from padlight.training.run.distributed import gather_on_host

_SECONDS, _MOST_STEPS = 0.25, 64  # Between two votes.


class Termination:
    """Stands in for Lightning 2.6's way, which is a broadcast and a wait for the device before each step."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.is_asked = False
        self.steps, self.due = 0, 0.0
        self.latest = time.monotonic()

    def note_signal(self, number: int, frame: object) -> None:
        launcher = self.trainer.strategy.launcher
        if launcher is not None and not self.is_asked:
            launcher.kill(signal.Signals(number))
        self.is_asked = True

    def is_agreed(self) -> bool:
        """All processes must call this before each step, and all get the same answer."""
        self.steps += 1
        if self.steps < self.due:
            return False
        now = time.monotonic()
        asked, seconds = zip(*gather_on_host((self.is_asked, now - self.latest), self.trainer.world_size))
        self.due = min(_SECONDS * self.steps / max(*seconds, 1e-6), _MOST_STEPS)
        self.steps, self.latest = 0, now
        return any(asked)
