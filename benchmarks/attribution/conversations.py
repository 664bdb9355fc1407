"""What `why` reports on the recorded tau-bench airline conversations, failed and successful.

    GOVERNOR_TEST_DATA=FOLDER python -m benchmarks.attribution.conversations [--show]

Each is played as one run, in the file's order, so the baselines grow as they would in real use.
"""

import argparse
import json
import os
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from governor import Governor
from governor.records import Diagnosis
from tests.conftest import SyncDriver
from tests.integration.test_recorded_conversations import PROTOCOL, Stage
from tests.support.openai_server import OpenAIServer


def finding(diagnosis: Diagnosis) -> str:
    if not diagnosis.suspects:
        return "no suspect"
    step = diagnosis.suspects[0].step
    return next(
        (each.kind for each in step.deviations if each.strong),
        "origin" if step.kind == "model" else "failure",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--show", action="store_true", help="print each first suspect")
    options = parser.parse_args()
    if not (folder := os.environ.get("GOVERNOR_TEST_DATA")):
        sys.exit("Skipped: set GOVERNOR_TEST_DATA to the folder that holds tau-bench.")
    recorded, tools = (
        json.loads(Path(folder, "tau-bench", name).read_bytes())
        for name in ("gpt-4o-airline.json", "airline-tools.json")
    )
    counts: dict[str, Counter[str]] = {"failed": Counter(), "successful": Counter()}
    errors: Counter[str] = Counter()
    with ExitStack() as servers:
        stage = Stage(
            lambda reply: servers.enter_context(OpenAIServer(reply)), [t["function"] for t in tools]
        )
        gov = Governor(PROTOCOL, store="memory://")
        agent = gov.wrap(stage.agent)
        for at, each in enumerate(recorded):
            with gov.run() as run:
                stage.play(agent, each["traj"], SyncDriver())
            diagnosis, outcome = gov.why(run.id), "successful" if each["reward"] == 1 else "failed"
            counts[outcome][finding(diagnosis)] += 1
            suspected = {suspect.step.id for suspect in diagnosis.suspects}
            for step in run.report.steps:
                if any(deviation.kind == "error" for deviation in step.deviations):
                    errors["suspected" if step.id in suspected else "recovered"] += 1
            for suspect in diagnosis.suspects[: options.show]:
                print(at, outcome, suspect.step.id, "; ".join(suspect.evidence))
    for outcome, found in counts.items():
        print(f"{found.total()} {outcome}: " + ", ".join(f"{n} {kind}" for kind, n in found.most_common()))
    print(f"Of {errors.total()} errors from tools, {errors['recovered']} counted as recovered.")


if __name__ == "__main__":
    main()
