"""The ways in which LangChain saves a message. Inside them it has OpenAI's fields, or a provider's blocks."""

from typing import Any

from governor.tuning.history.messages import ROLES, as_dict


def unwrap(item: Any) -> Any:
    """The message's fields with its `role`. What is not LangChain's is returned as it is."""
    match item:
        case [str(role), content] if role in ROLES:
            return {"role": role, "content": content}
        case {"lc": _, "id": [*_, kind]}:  # dumpd
            data = as_dict(item.get("kwargs"))
        case {"role": role} if role:
            return item
        case {"type": kind, "data": dict(data)}:  # messages_to_dict
            pass
        case {"type": kind}:  # model_dump
            data = item
        case _:
            return item
    role = str(data.get("role") or kind).lower().removesuffix("chunk").removesuffix("message")
    if role == "remove":
        return {"type": role}
    # A tool definition or a log entry may have such a `type` too.
    is_message = role in ROLES and not data.keys().isdisjoint(("content", "output", "tool_calls"))
    return {**data, "role": role} if is_message or data.get("role") else item
