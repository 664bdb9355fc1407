import re
import runpy

import pytest

from tests.support.paths import ROOT


@pytest.mark.slow
def test_it_survives_a_failed_step_and_names_the_query_with_too_few_rows(capsys):
    runpy.run_path(str(ROOT / "examples" / "sales_forecast.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert out.startswith("2024-01: step B failed")
    assert "took analyse#1, file_read#1, forecast#1, http_get#1, http_get#2, sql_query#1\n" in out
    assert len(re.findall(r"orders, \$[\d,]+\. Next month: \$[\d,]+", out)) == 24
    assert re.search(r"2025-12: 3 orders.*\nSuspect sql_query#1: 3 rows; usually", out)
    assert out.endswith("Path: sql_query#1 > analyse#1 > forecast#1\n")
