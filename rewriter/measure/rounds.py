"""Times launches in interleaved rounds, so that a drifting clock treats every model alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence

Launch = Callable[[], None]

_MAX_LAUNCHES = 1000
_WARM_UP_ROUNDS = 2
_LEAD_IN_BELOW_US = 5000.0


def interleaved(
    launches: Sequence[Launch], time: Callable[[Launch, int], float], rounds: int, round_us: float
) -> list[tuple[float, ...]]:
    """Microseconds per launch, for each model and round. `time` measures a number of launches in a row."""
    estimates = [min(time(launch, 1), time(launch, 1)) for launch in launches]
    samples: list[list[float]] = [[] for _ in launches]
    for number in range(-_WARM_UP_ROUNDS, rounds):
        for offset in range(len(launches)):
            index = (number + offset) % len(launches)
            if estimates[index] < _LEAD_IN_BELOW_US:
                launches[index]()  # refills the caches, and keeps the GPU busy while the timed launches are queued
            count = max(1, min(_MAX_LAUNCHES, round(round_us / estimates[index])))
            figure = time(launches[index], count)
            if number < 0:
                estimates[index] = min(estimates[index], figure)
            else:
                samples[index].append(figure)
    return [tuple(each) for each in samples]
