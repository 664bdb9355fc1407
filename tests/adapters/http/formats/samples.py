"""For each API, an exchange in which 100 tokens of input get "Hello", cut off at 50 tokens of output."""

import json
from base64 import b64encode
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from tests.adapters.http.formats.wire import HI

OPENAI = "https://api.openai.com/v1"
ANTHROPIC = "https://api.anthropic.com/v1/messages"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/models"
BEDROCK = "https://bedrock-runtime.us-east-1.amazonaws.com/model"
OLLAMA = "http://localhost:11434/api"
CLAUDE = "us.anthropic.claude-sonnet-4-5-20250929-v1%3A0"


class Sample(NamedTuple):
    url: str
    body: dict  # with a limit of 900
    events: list  # one, for a whole body
    headers: Mapping = MappingProxyType({})


def chunks(*payloads):
    return [{"chunk": {"bytes": b64encode(json.dumps(each).encode()).decode()}} for each in payloads]


COUNTS = {"prompt_tokens": 100, "completion_tokens": 50, "total_tokens": 150}
CHAT = {"model": "gpt-4o", "messages": HI, "max_completion_tokens": 900}
CHAT_REPLY = {
    "id": "chatcmpl-1",
    "model": "gpt-4o-2024-08-06",
    "choices": [
        {"index": 0, "message": {"role": "assistant", "content": "Hello"}, "finish_reason": "length"}
    ],
    "usage": COUNTS,
    "service_tier": "default",
}
CHAT_EVENTS = [
    {"id": "", "model": "", "choices": [], "prompt_filter_results": []},
    {"id": "chatcmpl-1", "choices": [{"index": 0, "delta": {"content": "Hel"}}], "usage": None},
    {"id": "chatcmpl-1", "choices": [{"index": 0, "delta": {"content": "lo"}, "finish_reason": "length"}]},
    {"id": "chatcmpl-1", "choices": [], "usage": COUNTS},
]

RESPONSES = {"model": "gpt-5", "input": "hi", "max_output_tokens": 900}
RESPONSE = {
    "id": "resp_1",
    "status": "incomplete",
    "error": None,
    "incomplete_details": {"reason": "max_output_tokens"},
    "output": [
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Hello"}]}
    ],
    "usage": {"input_tokens": 100, "output_tokens": 50, "total_tokens": 150},
}
RESPONSE_EVENTS = [
    {
        "type": "response.created",
        "response": {"id": "resp_1", "status": "in_progress", "output": [], "usage": None},
    },
    {"type": "response.output_text.delta", "delta": "Hello"},
    {"type": "response.output_text.done", "text": "Hello"},
    {"type": "response.output_item.done", "output_index": 0, "item": RESPONSE["output"][0]},
    {"type": "response.incomplete", "response": RESPONSE},
]

MESSAGES = {"model": "claude-sonnet-4-5", "messages": HI, "max_tokens": 900}
HOSTED_MESSAGES = {"anthropic_version": "2023-05-31", "messages": HI, "max_tokens": 900}
MESSAGE = {
    "id": "msg_1",
    "type": "message",
    "model": "claude-sonnet-4-5-20250929",
    "content": [{"type": "text", "text": "Hello"}],
    "stop_reason": "max_tokens",
    "usage": {"input_tokens": 100, "output_tokens": 50, "service_tier": "standard"},
}
MESSAGE_EVENTS = [
    {
        "type": "message_start",
        "message": MESSAGE
        | {"content": [], "stop_reason": None, "usage": {"input_tokens": 100, "output_tokens": 1}},
    },
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "ping"},
    {"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": "Hello"}},
    {
        "type": "message_delta",
        "delta": {"stop_reason": "max_tokens"},
        "usage": {"input_tokens": None, "output_tokens": 50},
    },
]

CONTENTS = {
    "contents": [{"role": "user", "parts": [{"text": "hi"}]}],
    "generationConfig": {"maxOutputTokens": 900},
}


def candidate(text, tokens, **more):
    return {
        "candidates": [{"content": {"role": "model", "parts": [{"text": text}]}, **more}],
        "usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": tokens},
        "modelVersion": "gemini-2.5-pro",
    }


CONVERSE = {
    "messages": [{"role": "user", "content": [{"text": "hi"}]}],
    "inferenceConfig": {"maxTokens": 900},
}
CONVERSE_COUNTS = {"inputTokens": 100, "outputTokens": 50, "totalTokens": 150}
CONVERSE_REPLY = {
    "output": {"message": {"role": "assistant", "content": [{"text": "Hello"}]}},
    "stopReason": "max_tokens",
    "usage": CONVERSE_COUNTS,
}
CONVERSE_EVENTS = [
    {"messageStart": {"role": "assistant"}},
    {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"text": "Hello"}}},
    {"messageStop": {"stopReason": "max_tokens"}},
    {"metadata": {"usage": CONVERSE_COUNTS, "metrics": {"latencyMs": 1}}},
]
HEADERS = {"x-amzn-bedrock-input-token-count": "100", "x-amzn-bedrock-output-token-count": "50"}
METRICS = {"amazon-bedrock-invocationMetrics": {"inputTokenCount": 100, "outputTokenCount": 50}}
DONE = {"model": "qwen3", "done": True, "done_reason": "length", "prompt_eval_count": 100, "eval_count": 50}
STREAM = {"stream": True}

SAMPLES = {
    "chat": Sample(f"{OPENAI}/chat/completions", CHAT, [CHAT_REPLY]),
    "chat stream": Sample(f"{OPENAI}/chat/completions", CHAT | STREAM, CHAT_EVENTS),
    "completions": Sample(
        f"{OPENAI}/completions",
        {"model": "gpt-3.5-turbo-instruct", "prompt": "hi", "max_tokens": 900},
        [{"choices": [{"text": "Hello", "finish_reason": "length"}], "usage": COUNTS}],
    ),
    "responses": Sample(f"{OPENAI}/responses", RESPONSES, [RESPONSE]),
    "responses stream": Sample(f"{OPENAI}/responses", RESPONSES | STREAM, RESPONSE_EVENTS),
    "messages": Sample(f"{ANTHROPIC}?beta=true", MESSAGES, [MESSAGE]),
    "messages stream": Sample(ANTHROPIC, MESSAGES | STREAM, MESSAGE_EVENTS),
    "vertex messages stream": Sample(
        "https://aiplatform.googleapis.com/v1/projects/p/locations/global/publishers/anthropic/models/"
        "claude-sonnet-4-5@20250929:streamRawPredict",
        HOSTED_MESSAGES | STREAM,
        MESSAGE_EVENTS,
    ),
    "gemini": Sample(
        f"{GEMINI}/gemini-2.5-pro:generateContent",
        CONTENTS,
        [candidate("Hello", 50, finishReason="MAX_TOKENS")],
    ),
    "gemini stream": Sample(
        f"{GEMINI}/gemini-2.5-pro:streamGenerateContent?alt=sse",
        CONTENTS,
        [candidate("Hel", 20), candidate("lo", 50, finishReason="MAX_TOKENS")],
    ),
    "converse": Sample(f"{BEDROCK}/{CLAUDE}/converse", CONVERSE, [CONVERSE_REPLY]),
    "converse stream": Sample(f"{BEDROCK}/{CLAUDE}/converse-stream", CONVERSE, CONVERSE_EVENTS),
    "invoke claude": Sample(f"{BEDROCK}/{CLAUDE}/invoke", HOSTED_MESSAGES, [MESSAGE], HEADERS),
    "invoke claude stream": Sample(
        f"{BEDROCK}/{CLAUDE}/invoke-with-response-stream", HOSTED_MESSAGES, chunks(*MESSAGE_EVENTS)
    ),
    "invoke nova stream": Sample(
        f"{BEDROCK}/amazon.nova-pro-v1%3A0/invoke-with-response-stream",
        CONVERSE | {"inferenceConfig": {"max_new_tokens": 900}},
        chunks(*CONVERSE_EVENTS),
    ),
    "invoke chat": Sample(
        f"{BEDROCK}/mistral.mistral-large-2407-v1%3A0/invoke",
        {"messages": HI, "max_tokens": 900},
        [{"choices": CHAT_REPLY["choices"]}],
        HEADERS,
    ),
    "invoke llama stream": Sample(
        f"{BEDROCK}/meta.llama3-8b-instruct-v1%3A0/invoke-with-response-stream",
        {"prompt": "hi", "max_gen_len": 900},
        chunks(
            {"generation": "Hel", "stop_reason": None},
            {"generation": "lo", "stop_reason": "length", **METRICS},
        ),
    ),
    "invoke mistral": Sample(
        f"{BEDROCK}/mistral.mistral-7b-instruct-v0%3A2/invoke",
        {"prompt": "hi", "max_tokens": 900},
        [{"outputs": [{"text": "Hello", "stop_reason": "length"}]}],
        HEADERS,
    ),
    "invoke titan": Sample(
        f"{BEDROCK}/amazon.titan-text-express-v1/invoke",
        {"inputText": "hi", "textGenerationConfig": {"maxTokenCount": 900}},
        [{"results": [{"outputText": "Hello", "completionReason": "LENGTH"}]}],
        HEADERS,
    ),
    "ollama chat stream": Sample(
        f"{OLLAMA}/chat",
        {"model": "qwen3", "messages": HI, "options": {"num_predict": 900}},
        [{"message": {"role": "assistant", "content": "Hello"}, "done": False}, DONE],
    ),
    "ollama generate": Sample(
        f"{OLLAMA}/generate",
        {"model": "qwen3", "prompt": "hi", "stream": False, "options": {"num_predict": 900}},
        [DONE | {"response": "Hello"}],
    ),
}

EMBEDDINGS = {
    "openai": Sample(
        f"{OPENAI}/embeddings",
        {"model": "e", "input": ["hi"]},
        [{"usage": {"prompt_tokens": 100, "total_tokens": 100}}],
    ),
    "voyage": Sample(
        "https://api.voyageai.com/v1/embeddings",
        {"model": "e", "input": "hi"},
        [{"usage": {"total_tokens": 100}}],
    ),
    "gemini": Sample(
        f"{GEMINI}/gemini-embedding-001:batchEmbedContents",
        {"requests": [{"content": {"parts": [{"text": "hi"}]}}]},
        [{"embeddings": [{"values": [0.1]}], "usageMetadata": {"promptTokenCount": 100}}],
    ),
    "vertex": Sample(
        "https://aiplatform.googleapis.com/v1/publishers/google/models/text-embedding-005:predict",
        {"instances": [{"content": "hi"}, {"content": "there"}]},
        [{"predictions": [{"embeddings": {"statistics": {"token_count": n}}} for n in (40, 60.0)]}],
    ),
    "titan": Sample(
        f"{BEDROCK}/amazon.titan-embed-text-v2%3A0/invoke",
        {"inputText": "hi"},
        [{"inputTextTokenCount": 100}],
    ),
    "cohere": Sample(
        f"{BEDROCK}/cohere.embed-english-v3/invoke",
        {"texts": ["hi"], "input_type": "search_query"},
        [{"embeddings": [[0.1]], "texts": ["hi"]}],
        {"x-amzn-bedrock-input-token-count": "100"},
    ),
    "ollama": Sample(f"{OLLAMA}/embed", {"model": "e", "input": "hi"}, [{"prompt_eval_count": 100}]),
}
