from importlib import import_module

import pytest

from governor.budget.output_limits import max_output_tokens


@pytest.mark.slow
@pytest.mark.parametrize("package", ["openai", "anthropic", "google_genai", "aws"])
def test_a_known_limit_is_the_one_in_langchains_profile(package):
    profiles = import_module(f"langchain_{package}.data._profiles")._PROFILES
    theirs = {name: profile.get("max_output_tokens") for name, profile in profiles.items()}
    ours = {name: limit for name in theirs if theirs[name] and (limit := max_output_tokens(name))}
    assert len(ours) >= 10
    assert ours == {name: theirs[name] for name in ours}


@pytest.mark.parametrize(
    ("model", "limit"),
    [
        ("gpt-4o-2024-05-13", 4_096),
        ("gpt-4o-2024-08-06", 16_384),
        ("openai/GPT-4o-mini", 16_384),
        ("openai:gpt-4.1", 32_768),
        ("gpt-5-pro-2025-10-06", 272_000),
        ("gpt-5-chat-latest", 16_384),
        ("anthropic/claude-sonnet-4.5", 64_000),
        ("claude-sonnet-4-5@20250929", 64_000),
        ("claude-opus-4-20250514", 32_000),
        ("arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-opus-4-6-v1", 128_000),
        ("models/gemini-2.5-pro", 65_536),
        ("gpt-4o-64k-output-alpha", None),
        ("gpt-4-32k", None),
        ("gpt-9", None),
        ("claude-opus-4-9", None),
        ("openai/gpt-oss-120b", None),
        ("my-deployment", None),
        ("", None),
    ],
)
def test_a_name_is_matched_whole_without_its_route_or_date(model, limit):
    assert max_output_tokens(model) == limit
