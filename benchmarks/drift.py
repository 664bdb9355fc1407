"""Prints the verdicts on real edits to the tools of GitHub's MCP server.

GOVERNOR_TEST_DATA names the folder that holds `github-mcp-tools/changes.jsonl`.
"""

import argparse
import json
import os
import time
from collections import Counter
from pathlib import Path
from typing import Any

from governor.health.definitions import ToolDefinition, compare


def definition(tool: dict[str, Any]) -> ToolDefinition:
    return ToolDefinition(description=tool.get("description", ""), parameters=tool["inputSchema"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--each", action="store_true", help="print each edit's verdict and reasons")
    each = parser.parse_args().each
    if not (folder := os.environ.get("GOVERNOR_TEST_DATA")):
        print("Skipped: GOVERNOR_TEST_DATA is not set.")
        return
    with (Path(folder) / "github-mcp-tools" / "changes.jsonl").open(encoding="utf-8") as lines:
        edits = [json.loads(line) for line in lines]
    start = time.perf_counter()
    verdicts = [compare(definition(edit["before"]), definition(edit["after"])) for edit in edits]
    seconds = time.perf_counter() - start
    for number, (edit, found) in enumerate(zip(edits, verdicts, strict=True), 1):
        if each:
            print(f"{number:3} {found.verdict:10} {edit['after']['name']}: {'; '.join(found.reasons)}")
    for verdict, count in Counter(found.verdict for found in verdicts).most_common():
        print(f"{verdict:10} {count:3}")
    print(f"{len(edits)} edits, {1000 * seconds / len(edits):.1f} ms each")


if __name__ == "__main__":
    main()
