"""Reads, writes and compares the snapshots in `data/`.

A snapshot maps each subject, such as a function or a command, to its members and a short description of each.
"""

import json
from pathlib import Path

DATA = Path(__file__).with_name("data")


def read_snapshot(name):
    return json.loads((DATA / f"{name}.json").read_text())


def write_snapshot(name, snapshot):
    """Writes one subject on each line, so that a diff shows what changed."""
    lines = (f"{json.dumps(subject)}: {json.dumps(members)}" for subject, members in snapshot.items())
    (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def breaking_changes(released, current):
    """Lists what was removed or changed. An addition is listed only if it is required."""
    changes = []
    for subject, members in released.items():
        if subject not in current:
            changes.append(f"{subject} is missing")
            continue
        found = current[subject]
        for name, description in members.items():
            if name not in found:
                changes.append(f"{subject}: {name} is missing")
            elif found[name] != description:
                changes.append(f"{subject}: {name} changed from {description!r} to {found[name]!r}")
        added = (name for name in found if name not in members)
        changes += [f"{subject}: {name} is new and required" for name in added if "required" in found[name]]
    return changes
