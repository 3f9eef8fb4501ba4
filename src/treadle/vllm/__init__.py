"""A Sampler whose work is done by vLLM servers, over HTTP. vLLM itself is never imported."""
