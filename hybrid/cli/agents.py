"""Sets up each coding agent for a server, by its arguments and environment. No file of the user's changes."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

MAX_OUTPUT = 16_384  # tokens
TIMEOUT_MS = 3_600_000  # a first prompt of 20,000 tokens takes a large model many minutes on a CPU


def output_limit(context_length: int) -> int:
    """Returns the most tokens for one reply. Agents compact that much earlier, so it is a small share."""
    return min(context_length // 8, MAX_OUTPUT)


@dataclass(frozen=True)
class Target:
    url: str
    key: str = field(repr=False)
    model: str
    context_length: int
    folder: Path  # private, and deleted when the agent ends

    @property
    def output(self) -> int:
        return output_limit(self.context_length)

    def write(self, settings: object) -> str:
        (path := self.folder / "settings.json").write_text(json.dumps(settings))
        return str(path)


Setup = tuple[list[str], dict[str, str]]  # arguments, and environment variables


def claude(target: Target) -> Setup:
    roles = (f"ANTHROPIC_DEFAULT_{role}_MODEL" for role in ("FABLE", "OPUS", "SONNET", "HAIKU"))
    providers = (
        f"CLAUDE_CODE_USE_{each}" for each in ("BEDROCK", "VERTEX", "FOUNDRY", "ANTHROPIC_AWS", "GATEWAY")
    )
    env = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_AUTH_TOKEN": target.key,
        **dict.fromkeys(["ANTHROPIC_API_KEY", *providers], ""),
        **dict.fromkeys(
            ["ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL", *roles],
            target.model,
        ),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_length),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        **dict.fromkeys(["API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS"], str(TIMEOUT_MS)),
    }
    # An `env` in the user's settings beats the environment, and only `--settings` beats that.
    return ["--settings", target.write({"env": env})], env


def codex(target: Target) -> Setup:
    provider = {
        "name": "hybrid",
        "base_url": f"{target.url}/v1",
        "wire_api": "responses",
        "env_key": "HYBRID_API_KEY",
        "stream_idle_timeout_ms": TIMEOUT_MS,
    }
    config = {
        "model": target.model,
        "model_provider": "hybrid",
        "model_context_window": target.context_length,
        "model_auto_compact_token_limit": target.context_length - target.output,
        "web_search": "disabled",  # OpenAI's own service
        **{f"model_providers.hybrid.{key}": value for key, value in provider.items()},
    }
    pairs = (("-c", f"{key}={json.dumps(value, ensure_ascii=False)}") for key, value in config.items())
    return [word for pair in pairs for word in pair], {"HYBRID_API_KEY": target.key}


def opencode(target: Target) -> Setup:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": target.key, "timeout": TIMEOUT_MS},
        "models": {target.model: {"limit": {"context": target.context_length, "output": target.output}}},
    }
    config = dict.fromkeys(("model", "small_model"), f"hybrid/{target.model}") | {
        "provider": {"hybrid": provider}
    }
    return [], {"OPENCODE_CONFIG_CONTENT": json.dumps(config)}


def qwen(target: Target) -> Setup:
    generation = {"contextWindowSize": target.context_length, "timeout": TIMEOUT_MS}
    settings = {
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": target.model, "generationConfig": generation},
    }
    return ["--auth-type", "openai", "--model", target.model], {
        "OPENAI_BASE_URL": f"{target.url}/v1",
        "OPENAI_API_KEY": target.key,
        "OPENAI_MODEL": target.model,
        "QWEN_CODE_MAX_OUTPUT_TOKENS": str(target.output),
        "QWEN_CODE_SYSTEM_SETTINGS_PATH": target.write(settings),  # which beat the user's
    }


class Agent(NamedTuple):
    package: str  # on npm
    set_up: Callable[[Target], Setup]


AGENTS = {
    "claude": Agent("@anthropic-ai/claude-code", claude),
    "codex": Agent("@openai/codex", codex),
    "opencode": Agent("opencode-ai", opencode),
    "qwen": Agent("@qwen-code/qwen-code", qwen),
}
