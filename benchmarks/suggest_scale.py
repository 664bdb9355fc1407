"""Time and peak memory of `governor suggest` on JSON Lines, at one size and at ten times that."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def conversation(rng):
    """About 8 KB, in which no value comes twice."""
    messages = [{"role": "user", "content": f"Question {rng.random()}"}]
    for _ in range(rng.randint(3, 9)):
        function = {"name": f"tool_{rng.randrange(12)}", "arguments": json.dumps({"id": rng.random()})}
        rows = [{"id": f"R{rng.random()}", "price": rng.random()} for _ in range(15)]
        messages += [
            {"role": "assistant", "content": None, "tool_calls": [{"id": "c", "function": function}]},
            {"role": "tool", "tool_call_id": "c", "content": json.dumps({"rows": rows})},
        ]
    return {"messages": [*messages, {"role": "assistant", "content": "Done."}]}


def measure(path, count):
    """Seconds, and megabytes of peak memory."""
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(conversation(rng)) + "\n" for _ in range(count))
    began, quiet = time.perf_counter(), subprocess.DEVNULL
    child = subprocess.Popen([sys.executable, "-m", "governor", "suggest", path], stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"governor suggest failed on {count} conversations.")
    return time.perf_counter() - began, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--conversations", type=int, default=2000, help="in the smaller file")
    count = parser.parse_args().conversations
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "chats.jsonl"
        start, _ = measure(path, 10)
        print(f"Starting takes {start:.1f} s, which is left out below.")
        figures = []
        for size in (count, 10 * count):
            seconds, memory = measure(path, size)
            figures.append((seconds - start, memory))
            megabytes = path.stat().st_size / 1e6
            print(
                f"{size:,} conversations, {megabytes:.0f} MB: {seconds - start:.1f} s, {memory:.0f} MB of memory"
            )
    time_ratio, memory_ratio = (large / small for small, large in zip(*figures, strict=True))
    print(f"Ten times the file: {time_ratio:.1f} times the time, {memory_ratio:.2f} times the memory.")


if __name__ == "__main__":
    main()
