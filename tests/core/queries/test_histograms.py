"""Counts by time and by term, over more runs than a block of the index holds."""

import random
from bisect import bisect
from collections import defaultdict
from contextlib import closing
from datetime import timedelta

import pytest

from governor.queries.filters import RunFilter
from governor.queries.finder import RunFinder
from governor.stores import open_store
from governor.stores.run_index import BLOCK_SIZE
from tests.conformance.stores.samples import START
from tests.conformance.stores.test_queries import indexed

SIZE = 3 * BLOCK_SIZE + 100


@pytest.fixture(scope="module")
def stored():
    """Runs are not stored in quite the order in which they started."""
    rng = random.Random(1)
    writes = [
        indexed(
            f"r{number}",
            second=number + rng.randrange(40),
            task=rng.choice("ab"),
            labels={"tenant": rng.choice("xyz"), "request": str(number)},
        )
        for number in range(SIZE)
    ]
    with closing(open_store("memory://")) as store:
        store.write(writes)
        yield store, [each.summary for each in writes]


@pytest.mark.parametrize("label", ["tenant", "request"])
@pytest.mark.parametrize(("since", "edges"), [(0, []), (0, [1500]), (700, [900, 2060, 9000])])
def test_histograms_agree_with_a_count_of_each_run(stored, label, since, edges):
    store, summaries = stored
    wanted = RunFilter(task="a", since=START + timedelta(seconds=since))
    times = [START.timestamp() + edge for edge in edges]
    expected = defaultdict(lambda: [0] * (len(edges) + 1))
    for run in summaries:
        if run.task == "a" and run.started_at >= wanted.since:
            expected[run.labels[label],][bisect(times, run.started_at.timestamp())] += 1
    assert RunFinder(store).histograms(wanted, times, "label", label) == expected


def test_only_a_block_that_holds_an_edge_is_read(stored, monkeypatch):
    store, _ = stored
    read, entries = [], store.index.entries
    monkeypatch.setattr(store.index, "entries", lambda numbers: read.extend(numbers) or entries(numbers))
    assert sum(RunFinder(store).counts(RunFilter(), "label", "tenant").values()) == SIZE
    assert not read
    assert sum(RunFinder(store).histogram(RunFilter(), [START.timestamp() + 1500])) == SIZE
    assert len(read) == BLOCK_SIZE
