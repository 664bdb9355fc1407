# Uses every section, built-in failure code and action. Its hash is pinned, so do not edit it.
version: 1.0
task: pinned
mode: shadow
unlisted_tools: deny
execution: {max_steps: 12, max_refusals: 3, timeout_seconds: 2 minutes}
budget:
  total: "$2.00"
  max_tokens: 400_000
  estimate: typical
  warn_at: 75%
  on_store_error: allow
  credits: {total: 50, per_1k_input: 0.5, per_1k_output: 2}
  prices:
    local: {input: 0.10, output: 0.40, cache_read: 0.01, cache_write: 0.2}
  allocations:
    llm: {total: 1.50, max_per_call: 1e-1, max_calls: 20, max_output_tokens: 900, min_output_tokens: 64, provider: openai, model: local}
    tool:
      "search_*": {cost_per_call: 0.002, total: 0.10}
  shared:
    - {per: tenant, window: day, total: 20, max_tokens: 1_000_000, credits: 500}
llm:
  on_failure:
    - {code: RATE_LIMITED, retry_policy: {}, fallback_action: use_model, target: "openai:gpt-4o-mini"}
    - {code: LLM_RESPONSE_MALFORMED, fallback_action: retry_or_degrade}
tools:
  "*":
    constraints: {timeout_seconds: 500 ms, max_wait_seconds: 30}
  search_web:
    description: Finds pages.
    idempotent: yes
    spec:
      input: {type: object, required: [query]}
      output: {type: array, minItems: 1}
    error_when: size(result) > 100
    sets: {query: args.query}
    cache: {scope: task, max_age_seconds: 1 hour}
    circuit_breaker: {failures: 3, reset_seconds: 10}
    slo: {p95_ms: 800, max_failure_rate: 1%}
    constraints: {max_calls: 5, rate_limit: 30/minute, max_concurrent: 2, max_repeats: 2, allowed_domains: "*.example.org"}
    on_failure:
      - code: TOOL_CALL_NETWORK_ERROR
        retry_policy: {max_attempts: 2, backoff_seconds: 1, backoff_factor: 3}
        fallback_action: use_cached_if_available
      - {code: TOOL_CALL_RATE_LIMITED, fallback_action: pause_and_continue, backoff_seconds: 2}
      - {code: TOOL_CALL_TIMEOUT, fallback_action: mark_unreachable_and_continue}
      - {code: TOOL_UNAVAILABLE, fallback_action: use_tool, target: search_archive, args: {query: args.query}}
      - {code: OUTPUT_INVALID, fallback_action: use_value, target: [none]}
  search_archive:
    constraints: {max_calls_per_task: 1, rate_limit_seconds: 2}
  publish:
    enters: DONE
    constraints: {after: search_web, grounded: url, requires: vars.query != "", ensures: text != "", approval: true}
nodes:
  summarise:
    on_failure:
      - {code: INPUT_INVALID, fallback_action: continue_with_log}
rules:
  - {after: search_web, when: size(result) == 1, consecutive: 2, raise: TOO_FEW}
failure_states:
  definitions:
    - {code: TOO_FEW, level: warning, message: "{step} found little.", action: call_tool, target: publish, args: {url: failure.message}}
    - {code: BUDGET_EXCEEDED, action: ask_human}
    - {code: MAX_ITERATIONS_REACHED, action: finish}
  escalation_policy: {on_fatal: finish, on_error: stop_and_report, on_warning: continue_with_log}
  transitions:
    - {from: RUNNING, on: TOO_FEW, to: LIMITED}
    - {on: APPROVAL_DENIED, to: LIMITED}
    - {on: BUDGET_EXCEEDED_LLM, to: LIMITED}
    - {on: BUDGET_EXCEEDED_TOOL, to: LIMITED}
    - {on: BUDGET_LOW, to: LIMITED}
    - {on: EXECUTION_ERROR, to: LIMITED}
    - {on: LABEL_MISSING, to: LIMITED}
    - {on: LOOP_DETECTED, to: LIMITED}
    - {on: NETWORK_ERROR, to: LIMITED}
    - {on: OUTPUT_CLAMPED, to: LIMITED}
    - {on: PRICE_UNKNOWN, to: LIMITED}
    - {on: RUN_TIMEOUT, to: LIMITED}
    - {on: SLO_BREACHED, to: LIMITED}
    - {on: STOPPED_BY_OPERATOR, to: LIMITED}
    - {on: STORE_UNAVAILABLE, to: LIMITED}
    - {on: TIMEOUT, to: LIMITED}
    - {on: TOO_MANY_REFUSALS, to: LIMITED}
    - {on: TOOL_CALL_INVALID, to: LIMITED}
    - {on: TOOL_DRIFTED, to: LIMITED}
  states:
    LIMITED: {allow_tools: [publish]}
    DONE: {final: true}
planning:
  max_steps: 10
  max_repairs: 1
  macros:
    - match: report
      tasks: [Search, Publish]
      plan: 'digraph { A [label="search_web\ninput: {query}\noutput: pages"]; }'
telemetry: {capture: full, span_content: true, redact: [pin], retention: 2 weeks}
