"""Token prices, from the model's `price` setting or else from the offline table of genai-prices."""

from collections.abc import Callable
from functools import lru_cache

import msgspec
from msgspec import Struct

from whip.config.models import ModelSettings, Price
from whip.effects.model.response import TokenCounts
from whip.history.effects import Usage


class TokenPricing(Struct, frozen=True):
    source: str
    compute_cost: Callable[[TokenCounts], float]

    def compute_max_cost(self, input: int, output: int) -> float:
        """Return the highest cost of these token counts. Cache writes can cost more than uncached input."""
        return max(
            self.compute_cost(TokenCounts(input, output)),
            self.compute_cost(TokenCounts(input, output, cache_write=input)),
        )


def load_pricing(model: ModelSettings) -> TokenPricing | None:
    """Return the pricing of `model`, or None if it is unknown. The first call is slow, since it loads the table."""
    if price := model.price:
        return TokenPricing("whip.toml", lambda tokens: _compute_configured_cost(price, tokens))
    try:
        import genai_prices
    except ImportError:
        return None
    provider = _find_provider_id(model)

    def compute_cost(tokens: TokenCounts) -> float:
        usage = genai_prices.Usage(
            input_tokens=tokens.input,
            output_tokens=tokens.output,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
            cache_write_1h_tokens=tokens.cache_write_1h,
        )
        # The tier that the server reports takes precedence over the requested one.
        tiers = {name: getattr(tokens, name) or model.params.get(name) for name in ("service_tier", "speed")}
        context = {name: tier for name, tier in tiers.items() if isinstance(tier, str)}
        price = genai_prices.calc_price(usage, model.model, provider_id=provider, price_context=context)
        return float(price.total_price)

    try:
        compute_cost(TokenCounts(1, 1))
    except LookupError:
        return None
    return TokenPricing(f"genai-prices {genai_prices.__version__} ({provider})", compute_cost)


def get_cached_pricing(model: ModelSettings) -> TokenPricing | None:
    return _load_encoded_pricing(msgspec.json.encode(model))


@lru_cache(maxsize=256)
def _load_encoded_pricing(model_json: bytes) -> TokenPricing | None:
    return load_pricing(msgspec.json.decode(model_json, type=ModelSettings))


def build_usage(model: ModelSettings, pricing: TokenPricing | None, tokens: TokenCounts) -> Usage:
    counts = (model.model, tokens.input, tokens.output, tokens.cache_read, tokens.cache_write)
    if pricing is None:
        return Usage(*counts)
    if tokens.input is None or tokens.output is None or not _is_consistent(tokens):
        is_free = pricing.compute_max_cost(1, 1) == 0
        return Usage(*counts, spend=0.0, priced_by=pricing.source) if is_free else Usage(*counts)
    return Usage(*counts, spend=pricing.compute_cost(tokens), priced_by=pricing.source)


def _is_consistent(tokens: TokenCounts) -> bool:
    return tokens.cache_read + tokens.cache_write <= (tokens.input or 0) and tokens.cache_write_1h <= tokens.cache_write


def _find_provider_id(model: ModelSettings) -> str:
    """Return the genai-prices provider id for `model.url`. An unknown URL counts as a gateway to the API's vendor."""
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider(None, None, model.url).id
    except LookupError:
        return model.api


def _compute_configured_cost(price: Price, tokens: TokenCounts) -> float:
    uncached = (tokens.input or 0) - tokens.cache_read - tokens.cache_write
    read = tokens.cache_read * (price.input if price.cache_read is None else price.cache_read)
    written = tokens.cache_write * (price.input if price.cache_write is None else price.cache_write)
    return (uncached * price.input + read + written + (tokens.output or 0) * price.output) / 1e6
