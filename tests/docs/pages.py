"""Reads the Markdown pages of the manual, and runs their console blocks."""

import os
import re
import subprocess
import sysconfig

from markdown_it import MarkdownIt

from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
VARYING = {
    r"\b[0-9a-f]{16}\b": "<id>",
    r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+": "<date>",
    r"\b(\d+[sm] ago|now)\b": "<age>",
    r"\b[\d.]+ m?s\b": "<duration>",
    r" +": " ",  # column widths depend on the values above
    r"(?m) $": "",
}


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def normalize(output):
    for pattern, placeholder in VARYING.items():
        output = re.sub(pattern, placeholder, output)
    return output


def run_console(block):
    """Runs each command after a `$`, and compares its output with the lines below it, where `...` is any text."""
    env = {**os.environ, "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])}
    for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        command, _, shown = entry.partition("\n")
        done = subprocess.run(command, shell=True, capture_output=True, encoding="utf-8", env=env)
        has_finding = command.startswith(("governor why", "governor audit"))
        assert (done.returncode, done.stderr) == (int(has_finding), ""), command
        expected = ".*".join(map(re.escape, normalize(shown).split("...")))
        assert re.fullmatch(expected, normalize(done.stdout)), f"$ {command}\n{done.stdout}"
