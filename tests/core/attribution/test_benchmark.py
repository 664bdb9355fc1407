import pytest

from benchmarks.attribution.scenarios import SCENARIOS
from benchmarks.attribution.simulation import SUBTLE_FAULTS
from benchmarks.attribution.trials import HEALTHY, WHY, trials


def share(found, method):
    return sum(trial.hits[method] for trial in found) / len(found)


@pytest.mark.slow
def test_on_a_small_sample_most_injected_faults_are_named_and_few_healthy_runs_are():
    done = [trial for scenario in SCENARIOS for trial in trials(scenario, seed=50, runs=50)]
    faulty = [trial for trial in done if trial.kind not in (HEALTHY, *SUBTLE_FAULTS)]
    assert len(faulty) >= 40
    assert share(faulty, WHY) >= 0.85 > 0.6 > share(faulty, "largest change")
    assert share([trial for trial in done if trial.kind == HEALTHY], WHY) <= 0.05
