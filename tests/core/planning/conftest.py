import pytest

from tests.core.planning.planning import INPUTS
from tests.core.planning.samples import CALLS, OPERATIONS


@pytest.fixture
def plan(drive):
    def plan(gov, model, request="Convert my sales", inputs=INPUTS, operations=OPERATIONS, **options):
        planner = gov.planner(model, operations)
        if drive.is_async:
            return drive.run(planner.aplan(request, inputs, **options))
        return planner.plan(request, inputs, **options)

    CALLS.clear()
    return plan
