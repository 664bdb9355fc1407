import pytest

from benchmarks.attribution.conversations import GOOD, evaluate
from benchmarks.attribution.recorded import ConversationPlayer, load_conversations, load_tools, split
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


@pytest.mark.slow
def test_on_real_results_most_corrupted_calls_are_named_and_few_good_runs_are(shared_data):
    good = [each for each in split(load_conversations(shared_data))["development"] if each.ok]
    done = list(evaluate(ConversationPlayer(load_tools(shared_data), direct=True), good, good, repeats=3))
    corrupted = [each.hit for each in done if each.kind != GOOD]
    assert len(corrupted) >= 40 and sum(corrupted) >= 0.55 * len(corrupted)
    assert sum(each.hit for each in done if each.kind == GOOD) <= 0.1 * len(good)
