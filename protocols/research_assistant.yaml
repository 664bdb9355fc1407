# yaml-language-server: $schema=protocol.schema.json
#
# An agent that searches the web and reads pages, on two dollars a run.
# Its tools are web_search(query) and fetch_url(url).
version: "1.0"
task: research_assistant

budget:
  total: 2.00
  allocations:
    llm:
      max_per_call: 0.05
    tool:
      web_search: {cost_per_call: 0.002}
      fetch_url: {cost_per_call: 0.001}

tools:
  web_search:
    description: Finds pages. Hits from other domains are dropped before the model reads them.
    idempotent: true
    spec:
      input:
        type: object
        required: [query]
        properties:
          query: {type: string, minLength: 1}
    constraints:
      max_calls_per_task: 10
      rate_limit: 1 call per 2 seconds
      allowed_domains: &sources
        - "*.wikipedia.org"
        - "*.arxiv.org"
        - "*.nature.com"
    on_failure:
      - code: NETWORK_ERROR
        retry_policy: {max_attempts: 3}
        fallback_action: use_cached_if_available
      - code: RATE_LIMITED
        fallback_action: pause_and_continue
        backoff_seconds: 5

  fetch_url:
    description: Reads one page. A page that does not answer is not asked for again.
    idempotent: true
    constraints:
      timeout_seconds: 10
      allowed_domains: *sources
    on_failure:
      - {code: TIMEOUT, fallback_action: mark_unreachable_and_continue}
      - {code: NETWORK_ERROR, fallback_action: mark_unreachable_and_continue}
