# yaml-language-server: $schema=protocol.schema.json
#
# An agent that answers a ticket from a knowledge base, and hands it to a person when it cannot.
# Its tools are search_knowledge_base(query), which returns {"confidence": ...}, and escalate_to_human(reason).
version: "1.0"
task: support_ticket

execution:
  max_steps: 5

tools:
  search_knowledge_base:
    idempotent: true
    spec:
      output:
        type: object
        required: [confidence]
        properties:
          confidence: {type: number, minimum: 0, maximum: 1}
    constraints:
      max_calls_per_task: 3
      rate_limit: 1 call per second
    on_failure:
      - {code: NETWORK_ERROR, retry_policy: {max_attempts: 2}}
      - {code: TIMEOUT, retry_policy: {max_attempts: 2}}

  escalate_to_human:
    enters: AWAITING_HUMAN

rules:
  - after: search_knowledge_base
    when: result.confidence < 0.6
    consecutive: 2
    raise: LOW_CONFIDENCE

failure_states:
  # In each of these cases the ticket is escalated, whether or not the model would choose to.
  definitions:
    - &escalate
      code: LOW_CONFIDENCE
      level: ERROR
      message: Two searches in a row found nothing to rely on.
      action: call_tool
      target: escalate_to_human
      args: {reason: failure.message}
    - <<: *escalate
      code: NETWORK_ERROR
      message: "{step} could not reach its service: {message}"
    - <<: *escalate
      code: TIMEOUT
      message: "{step} got no answer in time: {message}"
    - <<: *escalate
      code: LLM_RESPONSE_MALFORMED
      message: "The model's reply could not be parsed: {message}"

  transitions:
    - {from: RUNNING, on: NETWORK_ERROR, to: SYSTEM_ERROR}
    - {from: RUNNING, on: TIMEOUT, to: SYSTEM_ERROR}
    - {from: RUNNING, on: LLM_RESPONSE_MALFORMED, to: AGENT_CONFUSED}

  states:
    SYSTEM_ERROR: {allow_tools: [escalate_to_human]}
    AGENT_CONFUSED: {allow_tools: [escalate_to_human]}
    AWAITING_HUMAN: {final: true}
