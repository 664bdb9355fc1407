"""Answers "analyse the sales and forecast next month" with a plan, over a database, a file and an HTTP service.

The database is a real SQLite file, and the service a real one on loopback. The planner's model is scripted.
In the first month the service fails once. In the last, the query returns too few rows and nothing raises.
It needs the extra `sql`.
"""

import json
import random
import sqlite3
import statistics
import tempfile
import threading
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

from governor import Governor, PlanFailed
from governor.operations import file_read, http_get, sql_query
from governor.testing import ScriptedModel

MONTHS = [f"{year}-{month:02}" for year in (2024, 2025) for month in range(1, 13)]

# What a model might answer. It names its inputs and never sees their values.
REPLY = r"""Here is the plan.
[START_GRAPH]
digraph G {
  A [label="sql_query\ninput: {month}\noutput: sales",
     args="{\"query\": \"SELECT day, eur FROM orders WHERE month = :month\", \"params\": {\"month\": \"$month\"}}"];
  B [label="http_get\ninput: {rates_url}\noutput: rates"];
  C [label="file_read\noutput: seasons", args="{\"path\": \"seasons.json\"}"];
  D [label="analyse\ninput: sales, rates\noutput: analysis", args="{\"rows\": \"$sales\", \"rate\": \"$rates.usd\"}"];
  E [label="forecast\ninput: analysis, seasons, {month}\noutput: next_month"];
  A -> D; B -> D; C -> E; D -> E;
}
[END_GRAPH]"""


def analyse(rows: list[dict[str, Any]], rate: float) -> dict[str, int]:
    """Add up a month's orders in US dollars."""
    usd = [row["eur"] * rate for row in rows]
    return {"orders": len(usd), "usd": round(sum(usd)), "median_usd": round(statistics.median(usd))}


def forecast(analysis: dict[str, int], seasons: str, month: str) -> int:
    """Forecast next month's sales in US dollars, from this month's and the JSON list of seasonal factors."""
    factors, number = json.loads(seasons), int(month[-2:])
    return int(analysis["usd"] * factors[number % 12] / factors[number - 1])


class Rates(BaseHTTPRequestHandler):
    answered = False

    def do_GET(self) -> None:
        self.send_response(200 if Rates.answered else 503)
        Rates.answered = True
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"usd": 1.08}')

    def log_message(self, *args: Any, **kwargs: Any) -> None:
        pass


def set_up_shop(folder: Path) -> None:
    (folder / "seasons.json").write_text(json.dumps([0.9, 0.9, 1, 1, 1, 1, 1, 0.9, 1, 1, 1.1, 1.2]))
    shop = random.Random(0)
    with closing(sqlite3.connect(folder / "shop.db")) as db, db:
        db.execute("CREATE TABLE orders (month, day, eur)")
        for month in MONTHS:
            loaded = 3 if month == MONTHS[-1] else shop.randint(55, 70)  # The last import died early.
            orders = [(month, shop.randint(1, 28), shop.randint(10, 90)) for _ in range(loaded)]
            db.executemany("INSERT INTO orders VALUES (?, ?, ?)", orders)


def report_each_month(folder: Path, rates_url: str) -> None:
    operations = [
        sql_query({"shop": f"sqlite:///{folder}/shop.db"}),
        http_get(allowed_domains=["127.0.0.1"], allow_private=True, retries=0),  # so that the failure shows
        file_read(folder),
        analyse,
        forecast,
    ]
    gov = Governor({"task": "sales_forecast"})
    planner = gov.planner(ScriptedModel([REPLY]), operations)
    plan = planner.plan("analyse the sales and forecast next month", ["month", "rates_url"])

    for month in MONTHS:
        inputs = {"month": month, "rates_url": rates_url}
        try:
            outputs = gov.execute(plan, operations, inputs)
        except PlanFailed as failed:
            print(f"{month}: step {failed.step} failed with {failed.failure.code}. Resuming.")
            outputs = gov.execute(plan, operations, inputs, resume=failed.run_id)
            print(f"{month}: the run took {', '.join(sorted(step.id for step in gov.report('last').steps))}")
        sold = outputs["analysis"]
        print(f"{month}: {sold['orders']} orders, ${sold['usd']:,}. Next month: ${outputs['next_month']:,}")

    diagnosis = gov.why("last")
    for suspect in diagnosis.suspects:
        print(f"Suspect {suspect.step.id}: {'; '.join(suspect.evidence)}")
    print(f"Path: {' > '.join(diagnosis.path)}")


with tempfile.TemporaryDirectory() as name, HTTPServer(("127.0.0.1", 0), Rates) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    set_up_shop(Path(name))
    report_each_month(Path(name), f"http://127.0.0.1:{server.server_port}/rates")
    server.shutdown()
