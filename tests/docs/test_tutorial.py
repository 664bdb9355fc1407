"""Follows the tutorial as a reader does: saves its files, runs its commands and compares their output.

Only its `sh` block, which installs the package, is not run. tests/integration/test_install.py covers that.
"""

from pathlib import Path

from tests.docs.pages import TUTORIAL, run_console, tokens


def test_each_command_prints_what_the_page_shows():
    blocks = [token for token in tokens(TUTORIAL) if token.type == "fence" and token.info != "sh"]
    assert any(block.info == "console" for block in blocks)

    for block in blocks:
        if block.info == "console":
            run_console(block.content)
        else:
            name = block.content.splitlines()[0].removeprefix("# ")
            Path(name).write_text(block.content, encoding="utf-8")
