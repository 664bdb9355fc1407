"""The search box: finds the runs, labels and names that start with a text."""

from collections.abc import Iterator
from typing import NamedTuple

from governor.viewer.address import Address
from governor.viewer.frame import Frame

MAX_MATCHES = 10
"""Of each kind."""
_NAMED_FILTERS = ("task", "tool", "failure", "model", "thread")


class SearchMatch(NamedTuple):
    kind: str
    text: str
    address: Address


def search(frame: Frame, text: str) -> list[SearchMatch]:
    """Each match leads to a run, or adds a filter to the page that was searched from."""
    return list(dict.fromkeys((*_runs(frame, text), *_labels(frame, text), *_names(frame, text))))


def only_match(matches: list[SearchMatch], text: str) -> SearchMatch | None:
    """The match that is surely meant, if there is one."""
    exact = [each for each in matches if text in (each.text, f"{each.kind}={each.text}")]
    return best[0] if len(best := exact or matches) == 1 else None


def _runs(frame: Frame, text: str) -> Iterator[SearchMatch]:
    for run_id in frame.store.run_ids(text, MAX_MATCHES):
        yield SearchMatch("run", run_id, Address("/run").changed(id=run_id))
    if frame.store.find_run_by_span(text.lower().removeprefix("0x")):
        yield SearchMatch("span", text, Address("/run").changed(id=text))


def _labels(frame: Frame, text: str) -> Iterator[SearchMatch]:
    name, equals, value = text.partition("=")
    starts = [(each, text) for each in frame.label_names()] + (
        [(name.strip(), value.strip())] if equals else []
    )
    for name, start in starts:
        for value in _values(frame, ("label", name), start):
            yield SearchMatch(name, value, frame.address.changed(q=None).with_label(name, value))


def _names(frame: Frame, text: str) -> Iterator[SearchMatch]:
    for name in _NAMED_FILTERS:
        page = frame.address if name in frame.page.filters else frame.address.to("/")
        for value in _values(frame, (name,), text.removeprefix(f"{name}=")):
            yield SearchMatch(name, value, page.changed(q=None, **{name: value}))


def _values(frame: Frame, of: tuple[str, ...], start: str) -> Iterator[str]:
    """The index is case-sensitive, so the usual spellings are tried."""
    for spelling in dict.fromkeys((start, start.lower(), start.upper(), start.title())):
        yield from frame.finder.values(*of, starting_with=spelling, limit=MAX_MATCHES)
