"""How long it takes is for `benchmarks/rollout.py`."""

import pytest

from tests.core.live_protocol.fleet import WORKERS, Fleet


@pytest.mark.slow
def test_each_push_reaches_four_busy_workers_and_no_run_goes_wrong(url):
    with Fleet(url) as fleet:
        for number in (1, 2, 3):
            assert len(fleet.roll_out(number)) == WORKERS
    assert min(fleet.runs) >= 4
    assert list(fleet.wrong) == [0] * WORKERS
