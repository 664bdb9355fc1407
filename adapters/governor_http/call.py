"""A request in a provider's format, presented to the pipeline."""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from governor.adapter import (
    NOTHING,
    Attachment,
    Call,
    Passage,
    Prompt,
    PromptEstimator,
    Reply,
    RequestCall,
    RequestedCall,
    Runtime,
    StepHandle,
    provider_of,
)
from governor.records import StepStatus
from governor.util.serialization import fix_surrogates, to_payload
from governor_http.formats.base import ApiRequest, ProviderError
from governor_http.framing import END_OF_STREAM, reader_for
from governor_http.passages import answered_calls, passages_in, system_prompt
from governor_http.recorded import RecordedResponse

MAX_STORED_RESPONSES = 10_000
MAX_MESSAGES_LINKED = 256
_DEFINITION_KEYS = ("tools", "functions", "toolConfig")
"""These extras are large, come with every request, and have no attachments."""
_CONTAINERS = (list, dict)

_stored_tokens: OrderedDict[str, int] = OrderedDict()
"""By id, the tokens of each recent response with its input, which a later request may continue from."""
_lock = threading.Lock()


class HttpCall(RequestCall):
    """`api` is the request as its client wrote it, and `sent` the one that went out, which has the response."""

    has_output = False
    """The response has started to arrive."""
    delivered: RecordedResponse | None = None
    """What the client has been given of the response, if the call `keeps_response`."""

    def __init__(self, runtime: Runtime, api: ApiRequest, parent: StepHandle | None, *, signed: bool) -> None:
        self.runtime, self.api, self.sent = runtime, api, api
        self._framework: Call = parent.call if parent else Call()  # type: ignore[abstract]
        self.namespace, self.args = self._framework.namespace, {}
        self.address, self.billed_by = api.url.netloc, provider_of(api.url.geturl())
        self.provider, self.model = self.billed_by or api.provider, api.model and fix_surrogates(api.model)
        self.name = self.model or api.provider
        self.embeds, self.streams, self.choices = api.embeds, api.streams, api.choices
        self.max_tokens, self.min_tokens = api.max_tokens, api.min_tokens
        self.tier, self.billed_as, self.web_searches = api.tier, api.billed_as, api.web_searches
        self.clampable = api.clampable and not (api.embeds or signed)

    # The request

    @property
    def extras(self) -> Mapping[str, Any]:
        api = self.api
        token_ids = api.body.get("input", api.body.get("prompt")) if api.input_tokens else None
        return {**api.extras, "stream": api.streams, "input": token_ids}

    def measure_prompt(self, estimator: PromptEstimator) -> Prompt:
        api, attachments = self.api, list[Attachment]()
        earlier = _stored_tokens.get(api.continues or "")
        extras = {
            key: value if key in _DEFINITION_KEYS else self._without_attachments(value, attachments)
            for key, value in api.extras.items()
        }
        by_message: dict[int, tuple[Any, list[Attachment]]] = {}

        def read(message: Any) -> tuple[Any, list[Attachment]]:
            if id(message) not in by_message:
                found: list[Attachment] = []
                by_message[id(message)] = self._without_attachments(message, found), found
            return by_message[id(message)]

        prompt = estimator.measure(
            list(api.messages),
            lambda message: read(message)[0],
            lambda message: (read(message)[1], 0),
            provider=api.provider,
            model=self.name,
            extras=extras,
            transient_bytes=0,
            extra_attachments=attachments,
            extra_tokens=api.input_tokens + (earlier or 0),
            hidden_input=api.continues is not None and earlier is None,
            template=not api.embeds,
        )
        if text := system_prompt(api):
            prompt.record_system_prompt(text)
        return prompt

    def new_passages(self, step: StepHandle, prompt: Prompt | None) -> Iterable[Passage]:
        if prompt is None or self.embeds:
            return ()
        start = len(self.api.messages) - len(prompt.new_messages)
        # Outside any step, the messages are the caller's own.
        return passages_in(self.api, start, "message" if step.parent else "inherited")

    def answered_calls(self, prompt: Prompt | None) -> Iterable[RequestedCall]:
        count = min(len(prompt.new_messages if prompt else self.api.messages), MAX_MESSAGES_LINKED)
        return answered_calls(self.api, len(self.api.messages) - count)

    def _without_attachments(self, value: Any, found: list[Attachment]) -> Any:
        if isinstance(value, list):
            return [self._without_attachments(item, found) for item in value]
        if not isinstance(value, dict):
            return value
        if (attachment := self.api.attachment_in(value)) is not None:
            found.append(attachment)
            return {attachment.kind: to_payload(value).hash}
        return {
            key: self._without_attachments(item, found) if isinstance(item, _CONTAINERS) else item
            for key, item in value.items()
        }

    # The response

    def value(self, result: Any) -> Any:
        response = self.sent.response
        if self.embeds:
            return None
        calls = {"tool_calls": [{"name": name} for _, name in response.tool_calls]}
        return {"role": "ai", "content": "".join(response.text), **(calls if response.tool_calls else {})}

    def requests_in(self, result: Any) -> tuple[str, Iterable[str]] | None:
        response = self.sent.response
        return str(response.id), [key for call in response.tool_calls for key in call if key]

    def requested_calls(self) -> Sequence[RequestedCall]:
        response = self.sent.response
        return [
            RequestedCall(call_id, name, _parse_arguments(response.arguments.get(place, ())))
            for place, (call_id, name) in enumerate(response.tool_calls)
        ]

    def parse_reply(self, result: Any) -> Reply:
        """`result` is the status of the response."""
        response = self.sent.response
        usage, is_exact = response.usage, response.usage is not None and response.usage_is_final
        if usage is not None and response.id is not None:
            with _lock:
                _stored_tokens[response.id] = usage.input + usage.output
                if len(_stored_tokens) > MAX_STORED_RESPONSES:
                    _stored_tokens.popitem(last=False)
        return Reply(
            usage,
            response.model and fix_surrogates(response.model),
            truncated=response.truncated,
            free=result >= 300,  # a redirect
            calls_tools=bool(response.tool_calls),
            output=None
            if is_exact
            else "".join([*response.text, *response.other_output]).encode(errors="replace"),
            unlimited_output=response.unlimited_output,
            pending=response.pending,
            malformed=self._why_malformed(),
        )

    def _why_malformed(self) -> str | None:
        if self.sent.response.truncated and self.clamp is not None:
            return None  # The budget cut it, and reports that itself.
        # Without an id, the pieces of one streamed call may have been taken for several calls.
        invalid = (each.name for each in self.requested_calls() if each.args is None and each.id)
        return next((f"the arguments of its call to {name} are not valid JSON" for name in invalid), None)

    def on_start(self, step: StepHandle) -> None:
        self._run = step.invocation.run

    def skipped_result(self) -> Any:
        """A reply that cannot be parsed is left to the client, unless the run has ended over it."""
        return 200 if self._run.stop is None and self._why_malformed() else NOTHING

    def reply_in(self, error: BaseException) -> Reply | None:
        """A provider stops writing when its stream is closed or fails. After a lost connection it may go on."""
        response = self.sent.response
        if isinstance(error, ProviderError):
            known = bool(response.usage or response.text or response.other_output)
        else:
            known = self.streams and self.has_output and not isinstance(error, Exception)
        return self.parse_reply(200) if known or response.usage_is_final else None

    # Recording

    def has_response(self, error: BaseException | None) -> bool:
        return self.delivered is not None and isinstance(error, ProviderError | GeneratorExit | None)

    def dump_response(self, redact: Callable[[str], str]) -> Any:
        assert self.delivered is not None
        response = self.sent.response
        # A secret that is spread over a stream's events would not be found in any one of them.
        texts = map("".join, (response.text, response.other_output)) if self.streams else ()
        return NOTHING if any(redact(text) != text for text in texts) else self.delivered.dump()

    def load_response(self, data: Any) -> RecordedResponse:
        recorded = RecordedResponse.load(data)
        body = bytes(recorded.body)
        reader = reader_for(recorded.headers.get("content-type", ""), body, streams=self.streams)
        for event in (*reader.feed(body), *reader.finish()) if recorded.status < 400 else ():
            if event is not END_OF_STREAM:
                self.sent.read(event)  # for the step's output
        return recorded

    # Leaving through the framework that the client was called from

    def stop_error(self, step: StepHandle) -> BaseException:
        return self._framework.stop_error(step)

    def pause_error(self, questions: Mapping[str, Any]) -> BaseException:
        return self._framework.pause_error(questions)

    def control_flow_status(self, error: BaseException) -> StepStatus | None:
        return self._framework.control_flow_status(error)


def _parse_arguments(pieces: Iterable[str]) -> dict[str, Any] | None:
    try:
        parsed = json.loads("".join(pieces).strip() or "{}", strict=False)
    except (ValueError, RecursionError):
        return None
    return parsed if isinstance(parsed, dict) else {} if parsed is None else None
