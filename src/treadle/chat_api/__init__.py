"""The chat APIs of OpenAI and Anthropic, as the server and the gateway both speak them."""
