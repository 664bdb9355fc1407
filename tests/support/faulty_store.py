"""Makes a Governor's real store fail, lose its replies, or hear no more from a process that has been killed."""

import contextlib
import functools

from governor import StoreError

WRITES = ("put", "put_if", "swap", "drop", "write", "hold", "settle")
READS = ("get", "get_all", "summary", "report", "summaries")


class Faults:
    """`decide(method, args)` returns `None`, `"refuse"` or `"lose reply"` for each request."""

    def __init__(self, gov):
        self.decide, self.requests = lambda method, args: None, []
        self.store, self._client = gov._engine.store, gov._engine.client
        for name in (*WRITES, *READS):
            setattr(self.store, name, functools.partial(self._request, name, getattr(self.store, name)))

    def _request(self, name, send, *args, **kwargs):
        self.requests.append((name, args))
        if (fault := self.decide(name, args)) != "refuse":
            result = send(*args, **kwargs)
            if fault is None:
                return result
        raise StoreError("The store failed, as the test asked.")

    def refuse(self, methods=(*WRITES, *READS)):
        self.decide = lambda method, args: "refuse" if method in methods else None

    def recover(self):
        self.decide = lambda method, args: None
        self._client.call(self._client.probe)

    @contextlib.contextmanager
    def refusing(self, methods=(*WRITES, *READS)):
        self.refuse(methods)
        try:
            yield
        finally:
            self.recover()


def is_claim(method, args):
    return method == "put_if" and any(b'"ended": false' in (value or b"") for value in args[3].values())
