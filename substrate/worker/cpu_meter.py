"""Turns readings of a sandbox's CPU time into a total and a recent rate. No I/O."""

from __future__ import annotations

from dataclasses import dataclass

RATE_SECONDS = 1.0


@dataclass(slots=True)
class CpuMeter:
    reading: float
    read_at: float
    total: float = 0.0
    _rate: float = 0.0
    _rate_from: tuple[float, float] | None = None  # A time, and the total then.

    def record(self, reading: float, now: float) -> tuple[float, float]:
        """Returns the CPU used since the last reading, and the time that has passed."""
        used = max(reading - self.reading, 0.0)  # A process that ends takes its time with it.
        elapsed, self.reading, self.read_at = now - self.read_at, reading, now
        self._rate_from = self._rate_from or (now - elapsed, self.total)
        self.total += used
        return used, elapsed

    def rate(self, now: float) -> float:
        """The cores used lately."""
        if self._rate_from and now - self._rate_from[0] >= RATE_SECONDS:
            self._rate = (self.total - self._rate_from[1]) / (now - self._rate_from[0])
            self._rate_from = (now, self.total) if self._rate else None
        return self._rate

    @property
    def is_at_rest(self) -> bool:
        """Whether the rate is zero, and will be until the next reading."""
        return self._rate_from is None
