"""Says which of a protocol's rules cannot be enforced for a function, or for the agent around it."""

from collections.abc import Iterator

from governor.engine.policy import CompiledProtocol
from governor.functions.call import FunctionDefinition
from governor.functions.signature import FunctionSignature


def unenforced_rules(target: FunctionDefinition) -> Iterator[str]:
    """A warning for each."""
    runtime, name = target.runtime, target.name
    protocol = runtime.engine.policies.current
    if not protocol.enforces:
        return
    policy, config = protocol.policy("tool", name, target.declared), protocol.config
    if policy.may_ask and runtime.engine.approver is None:
        yield (
            f"{name} may need a person, and a plain function cannot pause, so such a call will be refused. "
            "Pass Governor(approver=...) a function that asks."
        )
    signature = FunctionSignature(target.function)  # The target's own must not read its annotations yet.
    for argument in (path.split(".")[0] for path in policy.constraints.grounded):
        if not signature.accepts(argument):
            others = f"only {', '.join(signature.named)}" if signature.named else "nor any other"
            yield f"`grounded` checks nothing for {name}: it has no argument {argument!r}, {others}."
    if name in protocol.called_tools and signature.passed_through:
        yield (
            f"When the protocol calls {name}, its parameter {next(iter(signature.passed_through))!r} gets what "
            "another governed function of that run was last given for one, or else None."
        )
    if config.nodes and not runtime.engine.policies.nodes:
        yield "The rules under `nodes` apply to no function. Put a function's rules under `tools`."
    if rules := list(_rules_that_replace_model_calls(protocol)):
        yield (
            f"{' and '.join(rules)} cannot be applied to the requests of a client that gov.wrap has not wrapped, "
            "since Governor cannot make those again. A limit that is reached still ends the run."
        )
    if not runtime.sees_requests:
        yield (
            "With http=False, Governor does not see the model calls of an agent that is not wrapped. They have no "
            "budget or step limit, and `grounded` cannot read the user's messages. Leave http on."
        )


def _rules_that_replace_model_calls(protocol: CompiledProtocol) -> Iterator[str]:
    switches = any(each.use_model for cap in protocol.shared_caps for each in cap.at)
    if "wrap_up" in protocol.used_actions:
        yield "wrap_up"
    if "use_model" in protocol.used_actions or switches:
        yield "use_model"
    if any(rule.fallback_action == "use_value" for rule in protocol.config.llm.on_failure):
        yield "use_value for a model"
