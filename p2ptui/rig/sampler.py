"""The one thread that reads links. Whoever waits for it has a time limit, so a stuck driver call freezes nobody."""

import threading
import time
from collections.abc import Callable

from p2ptui.model.samples import Sample
from p2ptui.sources.source import Source

_PATIENCE_S = 1.5


class Sampler:
    def __init__(self, source: Source, deliver: Callable[[Sample, bool], None]) -> None:
        self._source, self._deliver = source, deliver
        self._condition = threading.Condition()
        self._asked = self._thorough = self._stopped = False
        self._latest: tuple[float, Sample] | None = None
        self._due_at_s: float | None = None
        self.interval_s: float | None = None
        self.with_traffic = False
        self.sampled_at_s = time.monotonic()
        threading.Thread(target=self._run, daemon=True, name="sampler").start()

    def repeat(self, interval_s: float) -> None:
        with self._condition:
            self.interval_s, self._due_at_s = interval_s, time.monotonic()
            self._condition.notify_all()

    def ask(self) -> None:
        """Take an extra sample, without waiting for it."""
        with self._condition:
            self._asked = True
            self._condition.notify_all()

    def fresh(self, thorough: bool = False) -> tuple[float, Sample] | None:
        """A sample that begins after this call, with the time that it began."""
        with self._condition:
            asked_at_s = time.monotonic()
            self._thorough |= thorough
            self.ask()
            arrived = self._condition.wait_for(lambda: self._latest and self._latest[0] >= asked_at_s, _PATIENCE_S)
            return self._latest if arrived else None

    @property
    def latest(self) -> tuple[float, Sample] | None:
        return self._latest

    def stale_s(self) -> float | None:
        """The age of the last sample, if it is overdue."""
        age_s = time.monotonic() - self.sampled_at_s
        return age_s if self.interval_s and age_s > 2 * self.interval_s + 2 else None

    def stop(self) -> None:
        with self._condition:
            self._stopped = True
            self._condition.notify_all()

    def _run(self) -> None:
        while True:
            with self._condition:
                while not (self._asked or self._stopped or self._wait_s() == 0):
                    self._condition.wait(self._wait_s())
                if self._stopped:
                    return
                began_s, periodic = time.monotonic(), not self._asked
                traffic = self._thorough or (periodic and self.with_traffic)
                self._asked = self._thorough = False
                if periodic and self.interval_s:
                    self._due_at_s = began_s + self.interval_s
            sample = self._source.sample(traffic)
            self.sampled_at_s = time.monotonic()
            self._deliver(sample, periodic)
            with self._condition:
                self._latest = began_s, sample
                self._condition.notify_all()

    def _wait_s(self) -> float | None:
        return None if self._due_at_s is None else max(self._due_at_s - time.monotonic(), 0)
