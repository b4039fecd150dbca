"""The providers that a spec can name, and how each is reached."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Final, Literal
from urllib.parse import urlsplit

from acp_host.backends.errors import SpecError
from acp_host.toolkit import INTERNAL_ERROR, RpcError, is_loopback

if TYPE_CHECKING:
    from httpx2 import AsyncClient
    from pydantic_ai.models import Model

Api = Literal["anthropic", "responses", "chat"]


@dataclass(frozen=True, slots=True)
class Provider:
    api: Api
    prefix: str  # of its _API_KEY and _BASE_URL variables
    url: str
    local: bool = False  # a server that users run themselves, and that needs no key


OLLAMA_WINDOW: Final = 4096  # its smallest default
_OPENAI: Final = "https://api.openai.com/v1"
PROVIDERS: Final = {
    "anthropic": Provider("anthropic", "ANTHROPIC", "https://api.anthropic.com"),
    "openai": Provider("responses", "OPENAI", _OPENAI),
    "openai-chat": Provider("chat", "OPENAI", _OPENAI),
    "openai-responses": Provider("responses", "OPENAI", _OPENAI),
    "ollama": Provider("chat", "OLLAMA", "http://127.0.0.1:11434/v1", local=True),
    "llamacpp": Provider("chat", "LLAMACPP", "http://127.0.0.1:8080/v1", local=True),
    "vllm": Provider("chat", "VLLM", "http://127.0.0.1:8000/v1", local=True),
}


def parse_models(spec: str) -> list[str]:
    """Each `PROVIDER:NAME` in a list with commas. A bare name has the provider before it."""
    models: list[str] = []
    provider = ""
    for entry in map(str.strip, spec.split(",")):
        head, colon, name = entry.partition(":")
        if colon and head.lower() in PROVIDERS:
            provider = head.lower()
        else:
            name = entry
        if not provider or not name.strip():
            raise SpecError(
                f"{spec!r} names no model. Use model:PROVIDER:NAME, where PROVIDER is one of "
                f"{', '.join(PROVIDERS)}. For any other OpenAI-compatible server, use "
                "model:openai:NAME and set OPENAI_BASE_URL"
            )
        models.append(f"{provider}:{name.strip()}")
    return models


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A model, and where one user's environment says that it is."""

    api: Api
    prefix: str
    name: str
    url: str = field(repr=False)
    key: str = field(repr=False)
    official: bool

    @classmethod
    def find(cls, model: str, env: Mapping[str, str]) -> Endpoint:
        provider_name, _, name = model.partition(":")
        provider = PROVIDERS[provider_name]
        prefix = provider.prefix
        key = env.get(f"{prefix}_API_KEY", "").strip()
        url = env.get(f"{prefix}_BASE_URL", "").strip().rstrip("/") or provider.url
        official = url == provider.url and not provider.local
        if not url.lower().startswith(("http://", "https://")):
            raise RpcError(INTERNAL_ERROR, f"{prefix}_BASE_URL must begin with http:// or https://")
        if official and not key:
            raise RpcError(
                INTERNAL_ERROR,
                f"{model} needs a key. Set {prefix}_API_KEY in the environment that your editor "
                "gives this agent, and restart the agent.",
            )
        if not (key.isascii() and key.isprintable()):
            raise RpcError(INTERNAL_ERROR, f"{prefix}_API_KEY has a character that no key has")
        if provider.local and not urlsplit(url).path:
            url += "/v1"
        # Compatible servers all have Chat Completions, and few have Responses.
        api = "chat" if provider_name == "openai" and not official else provider.api
        return cls(api, prefix, name, url, key, official)

    def connect(self) -> tuple[Model, AsyncClient]:
        """The model, and the client to close after it. This imports an SDK, so use a thread."""
        import httpx2

        # A proxy has no business with a conversation that stays on this machine.
        http = httpx2.AsyncClient(
            timeout=httpx2.Timeout(600, connect=10),
            trust_env=not is_loopback(urlsplit(self.url).hostname),
        )
        # Given no key, the SDKs would send one from this process's environment.
        access: dict[str, Any] = {"base_url": self.url, "api_key": self.key or "none"}
        access["http_client"] = http
        model = self._anthropic(access) if self.api == "anthropic" else self._openai(access)
        _ = model.profile  # loads the table of context windows
        return model, http

    def _anthropic(self, access: dict[str, Any]) -> Model:
        from pydantic_ai.models.anthropic import AnthropicModel
        from pydantic_ai.providers.anthropic import AnthropicProvider

        provider = AnthropicProvider(**access)
        _ = provider.client.beta.messages  # imported on first use
        return AnthropicModel(self.name, provider=provider, settings={"cache": True})

    def _openai(self, access: dict[str, Any]) -> Model:
        from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
        from pydantic_ai.profiles.openai import OpenAIModelProfile
        from pydantic_ai.providers.ollama import OllamaProvider
        from pydantic_ai.providers.openai import OpenAIProvider
        from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

        provider: OpenAIProvider | OllamaProvider | OpenAICompatibleProvider
        if self.official or self.api == "responses":
            provider = OpenAIProvider(**access)
        elif self.prefix == "OLLAMA":
            provider = OllamaProvider(**access)
        else:
            provider = OpenAICompatibleProvider("compatible", **access)
        _ = provider.client.chat, provider.client.responses  # imported on first use
        if self.api == "responses":
            return OpenAIResponsesModel(self.name, provider=provider)
        profile = OpenAIModelProfile(openai_chat_streaming_requires_finish_reason=True)
        return OpenAIChatModel(self.name, provider=provider, profile=profile)

    async def served_window(self, http: AsyncClient) -> tuple[int | None, bool]:
        """The context size that a compatible server uses, if it says, and whether it is Ollama."""
        import httpx2

        size, is_ollama = None, self.prefix == "OLLAMA"
        if self.official or self.api != "chat":
            return size, is_ollama
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        with suppress(httpx2.HTTPError, ValueError, LookupError, TypeError, AttributeError):
            if not is_ollama:
                listed = (await http.get(f"{self.url}/models", headers=headers, timeout=5)).json()
                # llama.cpp serves its one model under any name.
                (entry,) = [m for m in listed["data"] if m["id"] in self._names] or listed["data"]
                if not (is_ollama := entry.get("owned_by") == "library"):
                    given = entry.get("max_model_len") or entry.get("context_length")
                    size = int(given or entry["meta"]["n_ctx"])
            if is_ollama:
                size = await self._ollama_window(http, headers)
        return size or None, is_ollama

    @property
    def _names(self) -> tuple[str, ...]:
        return self.name, f"{self.name}:latest"

    async def _ollama_window(self, http: AsyncClient, headers: dict[str, str]) -> int:
        """It settles on one only as it loads the model, which a request with no prompt does."""
        api = f"{self.url.removesuffix('/v1')}/api"
        await http.post(f"{api}/generate", json={"model": self.name}, headers=headers)
        loaded = (await http.get(f"{api}/ps", headers=headers, timeout=5)).json()["models"]
        return int([each["context_length"] for each in loaded if each["name"] in self._names].pop())
