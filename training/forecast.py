"""Telling the user, after the first steps, how long the run will take."""

import time

from console import say
from settings import Settings

LONG = 3600  # seconds, from which cheaper flags are offered


def duration(seconds: float) -> str:
    for unit, length in [("days", 86400), ("hours", 3600), ("minutes", 60)]:
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"


class Forecast:
    def __init__(self, settings: Settings, on_cpu: bool) -> None:
        self.settings = settings
        self.on_cpu = on_cpu
        self.first_step_ended = 0.0
        self.told = False

    def cheaper(self) -> list[str]:
        settings, ways = self.settings, []
        if not settings.views:
            typos = " --typos 4" if settings.script == "ssr2" and settings.has_text else ""
            ways.append(f"--views 4{typos}, which reuses augmented views")
        if self.on_cpu and settings.preset != "small":
            ways.append("--preset small")
        return [*ways, "fewer --epochs"]

    def step(self, epoch: int, done: int, steps: int, started: float, caught_up: bool) -> None:
        """Step `done` of an epoch's `steps` has been issued. Its time means something only if the device has `caught_up`."""
        if self.told:
            return
        now = time.perf_counter()
        if done == 1:
            self.first_step_ended = now
        if not caught_up or not (done >= 3 or done == steps or now - started > 20):
            return
        self.told = True
        pace = (now - self.first_step_ended) / (done - 1) if done > 1 else now - started  # the first step warms up
        left = pace * ((self.settings.epochs - epoch) * steps - done)
        say(f"{pace:.2g} s a step: expect about {duration(left)} of training, and the evaluations")
        if left > LONG:
            say(f"to make that shorter, give {', or '.join(self.cheaper())}")
