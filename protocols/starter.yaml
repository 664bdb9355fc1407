# A Governor protocol. Every key is optional; run `governor check` on this file after an edit.
version: "1.0"
task: my_agent

execution:
  max_steps: 25               # model calls in one run
  timeout_seconds: 300

budget:
  total: 1.00                 # USD for one run; the model needs a known price
  # prices:                   # for one that has none: USD for a million tokens
  #   my-model: {input: 0.10, output: 0.40}

tools:
  "*":                        # every tool
    constraints:
      max_repeats: 3          # break a loop of the same call with the same result

  # search:                   # one tool, by its name
  #   idempotent: true
  #   spec:
  #     output: {type: array, minItems: 1}
  #   constraints:
  #     max_calls_per_task: 8
  #     timeout_seconds: 20
  #   on_failure:
  #     - code: NETWORK_ERROR
  #       retry_policy: {max_attempts: 3}
