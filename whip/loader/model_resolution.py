"""Resolves a program's `provider` names to configured models, applying `--model` overrides."""

import os
from collections.abc import Iterable, Sequence

from whip.config.models import FIXTURE, ModelSettings
from whip.config.settings import Settings
from whip.errors import WhipError, suggest_name
from whip.loader.dependencies.keys import MODEL_OVERRIDE, format_model_override, parse_model_override

_ALL_PROVIDERS = ""


class ModelResolver:
    def __init__(self, settings: Settings, used_providers: tuple[str, ...], overrides: Sequence[str]) -> None:
        self.used_providers = used_providers
        self._models = {"fixture": FIXTURE, **settings.models}
        self._overrides: dict[str, str] = {}
        for override in overrides:
            provider, equals, name = (part.strip() for part in override.rpartition("="))
            if not name or (equals and not provider):
                raise WhipError(f"`--model {override}` names no model", "write --model NAME or --model PROVIDER=NAME")
            if self._overrides.setdefault(provider, name) != name:
                raise WhipError(f"`--model` gives both `{self._overrides[provider]}` and `{name}` for the same calls")

    @property
    def has_overrides(self) -> bool:
        return bool(self._overrides)

    def validate_overrides(self, client_sources: Sequence[bytes]) -> None:
        """Raise if an override names an unknown model or an unused provider, since it would silently have no effect.

        `client_sources` are the program's Python sources if they may call a model through a library, else empty.
        """
        for provider, name in self._overrides.items():
            self.get_model(name)
            self._require_swappable_call(provider, name, client_sources)

    def _require_swappable_call(self, provider: str, name: str, client_sources: Sequence[bytes]) -> None:
        """Raise unless the override of `provider` with the model `name` applies to a call that the program may make."""
        if client_sources and name != FIXTURE.name:
            model_ids = (*os.environ.values(), *(model.model for model in self._models.values()))
            if provider in model_ids or any(provider.encode() in source for source in client_sources):
                return
        if provider == _ALL_PROVIDERS and not self.used_providers:
            if client_sources:
                raise WhipError("`--model fixture` cannot answer a call through an SDK", "name a model in whip.toml")
            raise WhipError(f"`--model {name}` has nothing to swap: the program makes no model call", "leave it out")
        if provider != _ALL_PROVIDERS and provider not in self.used_providers:
            hint = "write the model id that its code requests" if client_sources else "it makes no model call"
            hint = f"it uses `{'`, `'.join(self.used_providers)}`" if self.used_providers else hint
            raise WhipError(
                f"the program uses no provider `{provider}`", suggest_name(provider, self.used_providers) or hint
            )

    def resolve_model(self, provider: str) -> ModelSettings:
        return self.get_model(self._resolve_name(provider))

    def get_model(self, name: str) -> ModelSettings:
        name = name or "default"
        if name in self._models:
            return self._models[name]
        hint = (
            f'add [models.{name}] to whip.toml, with api = "openai" or "anthropic" and a model; or try --model fixture'
        )
        raise WhipError(f"no model `{name}` is configured", suggest_name(name, list(self._models)) or hint)

    def hash_model(self, provider: str) -> str:
        model = self._models.get(self._resolve_name(provider))
        return model.compute_digest() if model else ""

    def list_models(self) -> Iterable[ModelSettings]:
        return self._models.values()

    def find_override(self, api: str, model_id: str) -> ModelSettings | None:
        """Return the model that `--model` substitutes for `model_id` in a call through an SDK, or None.

        An override of all models does not apply to an embedding model.
        """
        name = self._overrides.get(model_id) or (api != "embeddings" and self._overrides.get(_ALL_PROVIDERS))
        return self.get_model(name) if name else None

    def build_override_key(self, api: str, model_id: str) -> str:
        """Return the dependency key that makes an SDK call of `model_id` stale when its `--model` override changes."""
        override = self.find_override(api, model_id)
        return format_model_override(api, model_id, override.compute_digest() if override else "")

    def find_changed_overrides(self, reads: Iterable[str]) -> list[str]:
        keys = (key for key in reads if key.startswith(MODEL_OVERRIDE))
        return [key for key in keys if key != self.build_override_key(*parse_model_override(key))]

    def hash_models(self, *, imports_sdk: bool) -> dict[str, str]:
        """Return the hash of each provider's model, and of each override that applies to calls through an SDK."""
        may_use_sdk = imports_sdk or not self.used_providers
        other_providers = [name for name in self._overrides if name != _ALL_PROVIDERS or may_use_sdk]
        return {provider: self.hash_model(provider) for provider in (*self.used_providers, *other_providers)}

    def _resolve_name(self, provider: str) -> str:
        provider = provider or "default"
        return self._overrides.get(provider) or self._overrides.get(_ALL_PROVIDERS, provider)
