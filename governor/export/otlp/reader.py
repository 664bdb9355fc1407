"""Finds Governor's spans in a file of OTLP JSON: one request, or many, as a collector writes them."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from governor.errors import GovernorError
from governor.export.otlp.run_builder import Json, RunBuilder, decode_attributes
from governor.records import RunReport

MAX_BYTES = 1 << 30
_NON_SPACE = re.compile(r"\S")
_HINT = "Use a file from `governor export --format otlp` or a collector's file exporter (format: json)."


def read(path: str | os.PathLike[str]) -> list[RunReport]:
    """The runs in the file, newest first. Spans of other programs are ignored."""
    text = _read_text(Path(path))
    runs: defaultdict[str, RunBuilder] = defaultdict(RunBuilder)
    seen = 0
    for start, request in _parse_documents(path, text):
        subject = "it"
        try:
            for span in _spans(request):
                seen += 1
                values = decode_attributes(span)
                if (run_id := values.get("governor.run.id")) is not None:
                    subject = f"the span {span.get('name')!r}"
                    runs[str(run_id)].add(span, values)
                    subject = "it"
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            line = text.count("\n", 0, start) + 1
            raise GovernorError(f"{path}, line {line}: {subject} {_describe_error(error)}. {_HINT}") from None
    if not runs:
        why = f"Its {seen:,} spans lack the attribute governor.run.id." if seen else "It has no OTLP spans."
        raise GovernorError(f"{path} holds no run. {why} {_HINT}")
    reports = (builder.build(run_id) for run_id, builder in runs.items() if builder.steps or builder.segments)
    return sorted(reports, key=lambda report: report.started_at, reverse=True)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so what is read is limited too.
            too_big = path.stat().st_size > MAX_BYTES or len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES
        if too_big:
            raise GovernorError(f"{path} is over the limit of 1 GB. Split it between lines.")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise GovernorError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise GovernorError(
            f"{path} is not UTF-8 text: it may be compressed, protobuf or in another encoding. {_HINT}"
        ) from None


def _parse_documents(path: object, text: str) -> Iterator[tuple[int, Any]]:
    decoder, end = json.JSONDecoder(), 0
    while first := _NON_SPACE.search(text, end):
        try:
            document, end = decoder.raw_decode(text, first.start())
        except json.JSONDecodeError as error:
            truncated = end and "\n" not in text[first.start() :].rstrip()
            hint = "If the last line was cut short, remove it." if truncated else _HINT
            raise GovernorError(
                f"{path}, line {error.lineno}, column {error.colno}: not JSON ({error.msg}). {hint}"
            ) from None
        except (RecursionError, ValueError):
            raise GovernorError(
                f"{path} has JSON too deep, or a number too long, to be OTLP. {_HINT}"
            ) from None
        for request in document if isinstance(document, list) else [document]:
            yield first.start(), request


def _spans(request: Json) -> Iterator[Json]:
    for resource in request.get("resourceSpans") or ():
        for scope in resource.get("scopeSpans") or ():
            yield from scope.get("spans") or ()


def _describe_error(error: Exception) -> str:
    match error:
        case ValidationError():
            first = error.errors()[0]
            return f"has a bad {'.'.join(map(str, first['loc'])) or 'value'} ({first['msg']})"
        case KeyError():
            return f"lacks {error.args[0]}"
        case ValueError():
            return f"has a bad value ({error})"
    return "does not have the shape of OTLP JSON"
