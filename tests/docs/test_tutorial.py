"""Follows the tutorial as a reader does: saves its files, runs its commands and compares their output.

Only its `sh` block, which installs the package, is not run. tests/integration/test_install.py covers that.
"""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

from tests.docs.pages import TUTORIAL, tokens

VARYING = {
    r"\b[0-9a-f]{16}\b": "<id>",
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+": "<date>",
    r"\b(\d+[sm] ago|now)\b": "<age>",
    r"\b[\d.]+ m?s\b": "<duration>",
    r" +": " ",  # column widths depend on the values above
}


def normalize(output):
    for pattern, placeholder in VARYING.items():
        output = re.sub(pattern, placeholder, output)
    return [line.rstrip() for line in output.splitlines()]


def test_each_command_prints_what_the_page_shows(monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    blocks = [token for token in tokens(TUTORIAL) if token.type == "fence" and token.info != "sh"]
    assert any(block.info == "console" for block in blocks)

    for block in blocks:
        if block.info != "console":
            name = block.content.splitlines()[0].removeprefix("# ")
            Path(name).write_text(block.content, encoding="utf-8")
            continue
        for entry in re.split(r"^\$ ", block.content, flags=re.MULTILINE)[1:]:
            command, _, expected = entry.partition("\n")
            done = subprocess.run(command, shell=True, capture_output=True, encoding="utf-8")
            exit_code = 1 if command.startswith("governor why") else 0  # 1 means that there is a suspect
            assert (done.returncode, done.stderr) == (exit_code, ""), command
            assert normalize(done.stdout) == normalize(expected), command
