"""Counts how often the planner's shortlist holds every operation that a request of NESTFUL needs.

Each request is offered all the data's operations. No model is called. The data's folder is GOVERNOR_TEST_DATA.
"""

import os
from pathlib import Path
from statistics import mean

from benchmarks.nestful import load_definitions, split_requests
from governor.planning.catalog import catalog
from governor.planning.shortlist import shortlists


def main() -> None:
    folder = Path(os.environ["GOVERNOR_TEST_DATA"])
    operations = {each.name: each.as_operation() for each in load_definitions(folder)}
    signatures = catalog(operations).signatures
    for part, requests in split_requests(folder).items():
        lists = [shortlists(request.text, signatures)[0] for request in requests]
        whole = sum(
            each.definitions.keys() <= set(names) for each, names in zip(requests, lists, strict=True)
        )
        size = f"{mean(map(len, lists)):.0f} of {len(signatures)} operations"
        print(f"{part}: a shortlist of {size} on average holds all for {whole} of {len(requests)} requests")


if __name__ == "__main__":
    main()
