"""The time and memory of `governor audit` and `governor suggest` on JSON Lines, at one size and at ten times that.

    python -m benchmarks.past_runs [--conversations 1000]

Each figure is of the whole command, in a process of its own. No two conversations are alike, and most have a
finding. The time of a file of one conversation, which is that of starting up, is taken off before the ratio.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

PROTOCOL = """
execution: {max_steps: 12}
budget:
  allocations: {tool: {refund: {cost_per_call: 0.01}}}
  shared: [{per: task, total: 1000000}]
tools:
  "*": {constraints: {max_repeats: 2}, error_when: 'text.startsWith("Error")'}
  get_order:
    spec: {output: {type: object, required: [total]}}
    constraints: {grounded: [id]}
  refund:
    constraints: {after: [get_order], requires: args.amount <= results.get_order.total}
"""
MOST_TIME, MOST_MEMORY = 12.5, 1.1
"""The ratios past which it is not linear, and not flat."""


def conversation(pick: Random) -> Iterator[dict[str, Any]]:
    def exchange(name: str, args: object, result: object) -> Iterator[dict[str, Any]]:
        asked = {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        yield {"role": "assistant", "content": None, "tool_calls": [asked]}
        yield {"role": "tool", "tool_call_id": "c", "content": json.dumps(result)}

    yield {"role": "system", "content": "Follow the shop's policy on refunds. " * 100}
    for _ in range(pick.randint(2, 4)):
        order = f"R{pick.getrandbits(40):x}"
        lines = [{"sku": f"{pick.getrandbits(32):x}", "price": pick.randint(1, 50)} for _ in range(12)]
        yield {"role": "user", "content": f"Please refund order {order}."}
        yield from exchange("get_order", {"id": order}, {"id": order, "total": 100, "lines": lines})
        yield from exchange("refund", {"id": order, "amount": pick.randint(1, 150)}, {"status": "refunded"})
        yield {"role": "assistant", "content": "That is done."}


def written(path: Path, count: int) -> Path:
    pick = Random(count)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"messages": list(conversation(pick))}) + "\n" for _ in range(count))
    return path


def measured(*args: object) -> tuple[float, float]:
    """The command's CPU seconds, and its peak memory in MB."""
    with tempfile.TemporaryFile() as errors:
        command = [sys.executable, "-m", "governor", *map(str, args)]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, used = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        said = errors.read().decode()
    if child.returncode not in (0, 1) or "Traceback" in said:
        sys.exit(said)
    return used.ru_utime + used.ru_stime, used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=1000)
    usual = parser.parse_args().conversations
    fine = True
    with tempfile.TemporaryDirectory() as name:
        (protocol := Path(name, "protocol.yaml")).write_text(PROTOCOL, encoding="utf-8")
        files = [written(Path(name, f"{count}.jsonl"), count) for count in (1, usual, 10 * usual)]
        print(
            f"{usual:,} and {10 * usual:,} conversations, the larger {files[2].stat().st_size / 1e6:.0f} MB"
        )
        commands = {
            "audit": ("audit", protocol),
            "audit --json --per-turn": ("audit", "--json", "--per-turn", protocol),
            "suggest": ("suggest",),
        }
        for title, args in commands.items():
            # The short ones are noisier, and the ratio is sensitive to them.
            (start, _), (time, memory) = (
                sorted(measured(*args, file) for _ in range(3))[1] for file in files[:2]
            )
            more_time, more_memory = measured(*args, files[2])
            slower, larger = (more_time - start) / max(time - start, 1e-3), more_memory / memory
            print(
                f"{title:24} {time:5.1f} s -> {more_time:5.1f} s ({slower:4.1f}x after {start:.1f} s to start)   "
                f"{memory:.0f} MB -> {more_memory:.0f} MB ({larger:.2f}x)"
            )
            fine &= slower <= MOST_TIME and larger <= MOST_MEMORY
    sys.exit(0 if fine else "Time is not linear, or memory is not flat.")


if __name__ == "__main__":
    main()
