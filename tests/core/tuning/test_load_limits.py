"""The rates and concurrency that `suggest` gives for simulated servers."""

import random

import pytest

from governor.protocol import parse
from governor.tuning.history.model import PastRun, PastStep
from governor.tuning.suggest.suggester import suggest


def under_load(server, seed, *, gap, calls=600):
    """The limits for calls that arrive at random. `server` gives each one's seconds, or `None` if it fails."""
    rng, now, served, runs = random.Random(seed), 0.0, [], []
    for number in range(calls):
        now += rng.expovariate(1 / gap)
        seconds = server(rng, now, served)
        step = PastStep("api#1", "tool", "api", started=now, seconds=seconds or 0.01)
        if seconds is None:
            step.status, step.error = "failed", "NETWORK_ERROR"
        else:
            served.append((now, now + seconds))
        runs.append(PastRun(str(number), "store", [step], status="completed" if seconds else "failed"))
    limits = parse(suggest(runs).text(), name="suggested").entry("tool", "api").constraints
    return limits.max_concurrent, limits.rate_limit and (limits.rate_limit.calls, limits.rate_limit.period)


def in_flight(now, served):
    return sum(end > now for _, end in served)


SERVERS = {
    "four at once": (lambda rng, now, s: rng.uniform(0.2, 2) if in_flight(now, s) < 4 else None, 0.3, (4, None)),
    "slow past three": (lambda rng, now, s: rng.uniform(1, 2) / (10 if in_flight(now, s) < 3 else 2), 0.2, (3, None)),
    "5 a second": (lambda _, now, s: 0.05 if sum(at > now - 1 for at, _ in s) < 5 else None, 0.2, (None, (5, 1))),
    "20 a minute": (lambda _, now, s: 0.5 if sum(at > now - 60 for at, _ in s) < 20 else None, 3, (None, (20, 60))),
    "fails at random": (lambda rng, *_: rng.lognormvariate(0, 1) if rng.random() < 0.8 else None, 0.3, (None, None)),
    "an outage": (lambda rng, now, _: None if 60 < now < 100 else rng.uniform(0.5, 1), 0.3, (None, None)),
}  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SERVERS)
def test_load_is_limited_only_if_it_causes_the_failures(name, seed):
    server, gap, expected = SERVERS[name]
    assert under_load(server, seed, gap=gap) == expected
