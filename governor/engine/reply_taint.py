"""Carries taint from a model's reply to the tool calls that it requests, where no run or thread joins the two.

That is so in an application's own loop of a wrapped model and wrapped tools, outside `gov.run()`.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

from governor.engine.state import TaintSource
from governor.util.serialization import to_payload

MAX_REQUESTS = 10_000


class ReplyTaint:
    has_untrusted_output = False
    """An untrusted step has ended with no run or thread to keep its taint."""

    def __init__(self) -> None:
        self._requests: OrderedDict[str, dict[str, TaintSource] | None] = OrderedDict()
        """By call id, and by name and arguments: the taint of the latest reply that requested it, if known."""
        self._lock = threading.Lock()

    def add(
        self, ids: Iterable[str], calls: Iterable[tuple[str, Any]], taint: dict[str, TaintSource]
    ) -> None:
        """A reply with no taint may have read untrusted output in a form that does not show it."""
        known = taint if taint or not self.has_untrusted_output else None
        with self._lock:
            for key in (*ids, *(to_payload(each).hash for each in calls)):
                self._requests[key] = known
                self._requests.move_to_end(key)
            while len(self._requests) > MAX_REQUESTS:
                self._requests.popitem(last=False)

    def find(self, call_id: str | None, name: str, args: Any) -> dict[str, TaintSource] | None:
        """The taint of the reply that requested a call, or `None` if that is not known."""
        key = call_id if call_id in self._requests else to_payload((name, args)).hash
        return self._requests.get(key or "")
