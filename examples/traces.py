"""Send an agent's spans to a tracing backend. The standard OpenTelemetry variables are all that it takes:

    OTEL_EXPORTER_OTLP_ENDPOINT=http://localhost:4318 OTEL_SERVICE_NAME=quotes python examples/traces.py

The model is scripted. An application that has a tracer provider already needs no variables.
"""

import os
import sys

from langchain.agents import create_agent
from langchain_core.tools import tool

from governor import Governor
from governor.testing import ScriptedModel, call

if not (endpoint := os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT")):
    sys.exit("Set OTEL_EXPORTER_OTLP_ENDPOINT to your backend's address, such as http://localhost:4318.")


@tool
def quote(ticker: str) -> dict[str, float]:
    """A share's last price."""
    return {"price": 101.5}


gov = Governor({"task": "quotes"})
model = ScriptedModel([call("quote", ticker="ACME"), "ACME trades at 101.50."])
gov.wrap(create_agent(model, [quote])).invoke({"messages": [("user", "What does ACME trade at?")]})

report = gov.report("last")
print(f"Look for the trace {report.trace_id} in the backend at {endpoint}.")
print("`governor show SPAN_ID` and `governor why SPAN_ID` take the id of any of its spans:")
for step in report.steps:
    print(f"  {step.span_id}  {step.id}")
gov.close()
