"""Helpers for tests of the planner."""

from governor import Governor
from governor.operations import AtomicOperation

INPUTS = {"user_id": 7}
TEXT, NUMBER = {"type": "string"}, {"type": "number"}


def governor(**protocol):
    return Governor(protocol, store="memory://")


def asked(model, number=0):
    return model.requests[number].messages[-1].text


def api(name, takes, gives=None, result=None, description="An operation.", optional=(), ran=None):
    """An operation that returns `result`, or else its arguments, and lists its calls in `ran`."""

    def run(self, **arguments):
        if ran is not None:
            ran.append((name, arguments))
        return arguments if result is None else result

    required = [key for key in takes if key not in optional]
    attributes = {
        "name": name,
        "description": description,
        "input_schema": {"type": "object", "properties": takes, "required": required},
        "output_schema": {"type": "object", "properties": gives} if gives else {},
        "run": run,
    }
    return type("Api", (AtomicOperation,), attributes)()


def shop(ran=None):
    order = {"customer": TEXT, "total": NUMBER, "tax": NUMBER, "Ship To": TEXT, "items": {"type": "array"}}
    found = {"customer": "c-1", "total": 40, "tax": 4, "Ship To": "Leeds", "items": [{"id": 1}, {"id": 2}]}
    return [
        api("get_order", {"id": TEXT}, order, found, "Looks up an order.", ran=ran),
        api("get_email", {"customer": TEXT}, {"email": TEXT}, {"email": "c@example.org"}, ran=ran),
        api("refund", {"amount": NUMBER, "reason": TEXT}, optional=["reason"], ran=ran),
        api("send", {"to": TEXT, "text": TEXT}, description="Sends a mail.", ran=ran),
        api("echo", {"value": {}}, ran=ran),
    ]
