"""The old name of `Scheduler`, whose wakes now wait during a shutdown by themselves."""

from scheduler import Scheduler


class ReopeningScheduler(Scheduler):
    ignores_data = False

    def wake_for_data(self, id: str, *, request: bool = False) -> None:
        if not self.ignores_data:
            super().wake_for_data(id, request=request)
