"""A page's address. It holds the period, the filters and the page's own choices, so every view is a link."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import unquote, urlencode

from governor.errors import GovernorError
from governor.queries.filters import TEXT_FILTERS, RunFilter, check_choice, parse_time
from governor.queries.terms import LATENCY_BANDS, Cause, Latency

PERIOD = ("since", "until")
SHARED = (*PERIOD, "task", "label")
"""What is kept on the way from one page to another."""
RUN_FILTERS = (*PERIOD, "label", *TEXT_FILTERS, "suspect", "problem", "cause", "step", "latency")
_PAGING = ("page", "after", "cap_page", "customer_page", "amendment_page")
_KNOWN_NAMES = (*RUN_FILTERS, *_PAGING, "q", "order", "column", "by", "unit")
_FORMER_NAMES = {"code": "failure"}
_YEARS = range(1970, 9000)


@dataclass(frozen=True)
class Address:
    """Names go in the query, since a run's id may hold slashes, or be `..`."""

    path: str
    query: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, path: str, query: list[tuple[str, str]]) -> "Address":
        """An empty value is none, as a form sends for a field that was left alone."""
        pairs = ((_FORMER_NAMES.get(name, name), value) for name, value in query if value)
        return cls(path, tuple(dict.fromkeys(pairs)))

    def __str__(self) -> str:
        return f"{self.path}?{urlencode(self.query)}" if self.query else self.path

    def get(self, name: str) -> str | None:
        return dict(self.query).get(name)

    def get_all(self, name: str) -> list[str]:
        return [value for key, value in self.query if key == name]

    @property
    def unknown(self) -> dict[str, str]:
        """What no page reads, such as a misspelt filter."""
        return {name: value for name, value in self.query if name not in _KNOWN_NAMES}

    def choice(self, name: str, *choices: str | None) -> Any:
        """The value, or else the first choice. Raises `GovernorError` for one that is no choice."""
        check_choice(name, value := self.get(name) or choices[0], choices)
        return value

    def to(self, path: str, keep: tuple[str, ...] = SHARED) -> "Address":
        return Address(path, tuple(pair for pair in self.query if pair[0] in keep))

    def changed(self, /, **changes: object) -> "Address":
        """The first page with these values. `None` removes one, and a list repeats it."""
        kept = [pair for pair in self.query if pair[0] not in (*changes, *_PAGING)]
        for name, given in changes.items():
            kept += [(name, _text(each)) for each in (given if isinstance(given, list) else [given]) if each]
        return Address(self.path, tuple(kept))

    @property
    def labels(self) -> dict[str, str]:
        parts = (text.partition("=") for text in self.get_all("label"))
        return {unquote(name): value for name, _, value in parts}

    def with_label(self, name: str, value: str | None) -> "Address":
        labels = {**self.labels, name: value}
        return self.changed(label=[label_text(key, each) for key, each in labels.items() if each is not None])

    def run_filter(self) -> RunFilter:
        """Raises `GovernorError`."""
        for text in self.get_all("label"):
            if "=" not in text:
                raise GovernorError(f"Write a label as NAME=VALUE, such as tenant=acme, not {text!r}.")
        since, until = (self._time(name) for name in PERIOD)
        if since and until and since >= until:
            raise GovernorError("The period ends before it begins. Choose an earlier start or a later end.")
        texts: dict[str, Any] = {name: self.get(name) for name in TEXT_FILTERS}
        code = self.get("cause")
        return RunFilter(
            labels=self.labels,
            suspect=self._flag("suspect"),
            has_cause=self._flag("problem"),
            cause=Cause(code, self.get("step") or "") if code else None,
            latency=self._latency(),
            since=since,
            until=until,
            **texts,
        )

    def _flag(self, name: str) -> bool | None:
        return {"yes": True, "no": False}.get(self.choice(name, None, "yes", "no"))

    def _latency(self) -> Latency | None:
        if (text := self.get("latency")) is None:
            return None
        band, _, tool = text.partition(":")
        check_choice("The MS of latency=MS:TOOL", band, tuple(map(str, LATENCY_BANDS)))
        return Latency(tool, int(band))

    def _time(self, name: str) -> datetime | None:
        if (moment := parse_time(name, self.get(name))) and moment.year not in _YEARS:
            raise GovernorError(f"{name} must be in the years {_YEARS[0]} to {_YEARS[-1]}.")
        return moment


def link(path: str, **query: object) -> str:
    """The URL of a page with these values."""
    return str(Address(path).changed(**query))


def label_text(name: str, value: str) -> str:
    """`NAME=VALUE`, as the commands take it. A name may itself hold an equals sign, so that is escaped."""
    return f"{name.replace('%', '%25').replace('=', '%3D')}={value}"


def _text(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
    return str(value)
