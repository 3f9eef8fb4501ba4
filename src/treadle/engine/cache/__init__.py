"""The KV cache: which pages hold which tokens, and the memory behind them."""
