import re
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

EXAMPLE = ROOT / "examples" / "tuning.py"


@pytest.mark.slow
def test_the_whole_way():
    out = subprocess.check_output([sys.executable, EXAMPLE], text=True)
    limit = re.search(r"max_calls\w*: (\d+)", out)[1]
    assert 3 <= int(limit) < 30
    outcomes = re.findall(r"^(.+): (\d+) of 30 lookups ran; (\w+): ", out, re.M)
    assert outcomes == [
        ("Shadow", "30", "noted"),
        ("Enforced", limit, "refused"),
        ("Rolled back", "30", "noted"),
    ]
    assert re.search(r"\n +4 .* Rolled back to 2\.\n +3 .*\n +2 .*\n +1 .* no limits yet\n", out)
