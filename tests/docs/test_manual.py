"""The manual's examples run, and its links lead somewhere."""

import re
import sys
from pathlib import Path
from types import ModuleType
from urllib.parse import unquote, urlsplit

import pytest

from governor.protocol import parse
from tests.docs.pages import PAGES, TUTORIAL, run_console, tokens
from tests.docs.replies import REPLIES, serve


def blocks(page, language):
    """Each with blank lines before it, so that an error gives its line in the page."""
    fences = [token for token in tokens(page) if token.type == "fence" and token.info.strip() == language]
    return [(token.map[0], "\n" * (token.map[0] + 1) + token.content) for token in fences]


def anchors(page):
    """As GitHub makes them from headings."""
    found = tokens(page)
    titles = [found[place + 1] for place, token in enumerate(found) if token.type == "heading_open"]
    texts = ["".join(part.content for part in title.children) for title in titles]
    return {re.sub(r"[^\w\- ]", "", text).lower().replace(" ", "-") for text in texts}


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and (blocks(page, "python") or blocks(page, "yaml"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, monkeypatch, request):
    if page.name in REPLIES:
        serve(request.getfixturevalue("provider"), REPLIES[page.name], monkeypatch)
    module = ModuleType("manual_page")  # A real one, as pydantic and dataclasses look classes up by module.
    monkeypatch.setitem(sys.modules, module.__name__, module)
    files = []
    for line, text in blocks(page, "yaml"):
        parse(text, name=str(page))
        if named := re.match(r"\n*# ([\w.-]+\.ya?ml)\n", text):
            files.append((line, Path(named[1]), text.lstrip("\n")))
    consoles = dict(blocks(page, "console"))
    for line, code in sorted([*blocks(page, "python"), *consoles.items()]):
        # Of several versions of a file, the code sees the last above it, or else the first.
        for place, file, text in files:
            if place < line or not file.exists():
                file.write_text(text, encoding="utf-8")
        if line in consoles:
            run_console(code)
        else:
            exec(compile(code, page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    parts = [part for token in tokens(page) for part in token.children or ()]
    links = [urlsplit(link) for part in parts if (link := part.attrs.get("href") or part.attrs.get("src"))]

    def resolves(link):
        target = page.parent / unquote(link.path) if link.path else page
        if not target.exists():
            return False
        return not link.fragment or target.suffix != ".md" or unquote(link.fragment) in anchors(target)

    assert [link.geturl() for link in links if not link.scheme and not resolves(link)] == []
