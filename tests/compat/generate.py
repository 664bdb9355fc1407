"""Writes the files in `data/` by running a released version of Governor.

From the root of the repository, with a checkout of the release in $RELEASE:

    PYTHONPATH=$RELEASE:$RELEASE/adapters:. python tests/compat/generate.py

The present files come from commit dc8791a. Never write them with unreleased code: they are what it is held to.
"""

from pathlib import Path

import governor
from tests.compat.snapshots import write_snapshot
from tests.compat.surface import SURFACES


def main():
    if Path(governor.__file__).resolve().parents[1] == Path(__file__).resolve().parents[2]:
        raise SystemExit("This would pin the working copy. Put a release first on PYTHONPATH.")
    for name, describe in SURFACES.items():
        write_snapshot(name, describe())


if __name__ == "__main__":
    main()
