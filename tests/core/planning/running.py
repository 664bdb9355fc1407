"""What the tests of running plans share."""

import json
import threading

import pytest

from governor import Governor, PlanFailed
from governor.operations import AtomicOperation

BOOKING = {"type": "object", "properties": {"what": {}, "after": {}}, "required": ["what"]}


def dot(*steps, arrows=""):
    """Each step is `id: operation(inputs) -> output`, or that with its args."""
    lines = []
    for step in steps:
        text, args = step if isinstance(step, tuple) else (step, None)
        id, _, text = text.partition(": ")
        text, _, output = text.partition(" -> ")
        operation, _, inputs = text.removesuffix(")").partition("(")
        label = [
            operation,
            *([f"input: {inputs}"] if inputs else []),
            *([f"output: {output}"] if output else []),
        ]
        given = "" if args is None else f", args={json.dumps(json.dumps(args))}"
        lines.append(f"{id} [label={json.dumps(chr(10).join(label))}{given}];")
    return "\n".join(["digraph G {", *lines, arrows, "}"])


class Runner:
    """A Governor, called sync or async."""

    def __init__(self, drive, protocol=None, store="memory://"):
        self.gov, self._drive = Governor(protocol, store=store), drive

    def execute(self, *args, **kwargs):
        if self._drive.is_async:
            return self._drive.run(self.gov.aexecute(*args, **kwargs))
        return self.gov.execute(*args, **kwargs)

    def abandon(self, *args, **kwargs):
        if self._drive.is_async:
            return self._drive.run(self.gov.aabandon(*args, **kwargs))
        return self.gov.abandon(*args, **kwargs)

    def raises(self, kind, *args, match=None, **kwargs):
        with pytest.raises(kind, match=match) as caught:
            self.execute(*args, **kwargs)
        return caught.value

    def fails(self, *args, **kwargs):
        return self.raises(PlanFailed, *args, **kwargs)

    @property
    def report(self):
        return self.gov.report("last")

    @property
    def steps(self):
        return {step.id: step for step in self.report.steps}

    @property
    def checkpoints(self):
        return self.gov._engine.store.spaces('["plan')


class Shop:
    """Tools that note their calls. Those named in `broken` raise."""

    def __init__(self, *broken):
        self.calls, self.broken = [], set(broken)
        shop = self

        class Book(AtomicOperation):
            """Books something."""

            name = "book"
            input_schema = BOOKING
            output_schema = dict

            def run(self, what, after=None):
                return shop.note(f"book {what}", {"ref": f"{what}-1"})

            def undo(self, result, what, after=None):
                shop.note(f"cancel {result['ref']}")

        def price(item: str = "pen"):
            return self.note(f"price {item}", len(item))

        def pay(amount: int):
            return self.note(f"pay {amount}", {"paid": amount})

        def ship(receipt):
            return self.note("ship", f"shipped for {receipt['paid']}")

        def post(receipt):
            return self.note("post", f"posted for {receipt['paid']}")

        self.operations = [price, pay, ship, post, Book()]

    def note(self, call, result=None):
        self.calls.append(call)
        if call in self.broken:
            raise ValueError(f"cannot {call}")
        return result


ORDER = ("A: price({item}) -> amount", "B: pay(amount) -> receipt", "C: ship(receipt) -> parcel")
PEN = {"item": "pen"}


def wait_for(event: threading.Event):
    assert event.wait(10), "it never came"
