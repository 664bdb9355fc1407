"""The time and memory of `governor audit` and `governor suggest` on JSON Lines, at one size and at ten times that.

    python -m benchmarks.past_runs [--conversations 1000]

Each figure is of the whole command, in a process of its own. No two conversations are alike, and most have a
finding. The time of a file of one conversation, which is that of starting up, is subtracted before the ratio.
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
MAX_TIME_RATIO, MAX_MEMORY_RATIO = 12.5, 1.1
"""Above these, time is not linear or memory is not constant."""


def conversation(rng: Random) -> Iterator[dict[str, Any]]:
    def exchange(name: str, args: object, result: object) -> Iterator[dict[str, Any]]:
        asked = {"id": "c", "type": "function", "function": {"name": name, "arguments": json.dumps(args)}}
        yield {"role": "assistant", "content": None, "tool_calls": [asked]}
        yield {"role": "tool", "tool_call_id": "c", "content": json.dumps(result)}

    yield {"role": "system", "content": "Follow the shop's policy on refunds. " * 100}
    for _ in range(rng.randint(2, 4)):
        order = f"R{rng.getrandbits(40):x}"
        lines = [{"sku": f"{rng.getrandbits(32):x}", "price": rng.randint(1, 50)} for _ in range(12)]
        yield {"role": "user", "content": f"Please refund order {order}."}
        yield from exchange("get_order", {"id": order}, {"id": order, "total": 100, "lines": lines})
        yield from exchange("refund", {"id": order, "amount": rng.randint(1, 150)}, {"status": "refunded"})
        yield {"role": "assistant", "content": "That is done."}


def write_conversations(path: Path, count: int) -> Path:
    rng = Random(count)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"messages": list(conversation(rng))}) + "\n" for _ in range(count))
    return path


def measure(*args: object) -> tuple[float, float]:
    """The command's CPU seconds, and its peak memory in MB."""
    with tempfile.TemporaryFile() as errors:
        command = [sys.executable, "-m", "governor", *map(str, args)]
        child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, used = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
        errors.seek(0)
        stderr = errors.read().decode()
    if child.returncode not in (0, 1) or "Traceback" in stderr:
        sys.exit(stderr)
    return used.ru_utime + used.ru_stime, used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=1000)
    usual = parser.parse_args().conversations
    passed = True
    with tempfile.TemporaryDirectory() as name:
        (protocol := Path(name, "protocol.yaml")).write_text(PROTOCOL, encoding="utf-8")
        files = [write_conversations(Path(name, f"{count}.jsonl"), count) for count in (1, usual, 10 * usual)]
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
                sorted(measure(*args, file) for _ in range(3))[1] for file in files[:2]
            )
            more_time, more_memory = measure(*args, files[2])
            slower, larger = (more_time - start) / max(time - start, 1e-3), more_memory / memory
            print(
                f"{title:24} {time:5.1f} s -> {more_time:5.1f} s ({slower:4.1f}x after {start:.1f} s to start)   "
                f"{memory:.0f} MB -> {more_memory:.0f} MB ({larger:.2f}x)"
            )
            passed &= slower <= MAX_TIME_RATIO and larger <= MAX_MEMORY_RATIO
    sys.exit(0 if passed else "Time is not linear, or memory is not flat.")


if __name__ == "__main__":
    main()
