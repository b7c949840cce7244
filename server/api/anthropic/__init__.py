"""Anthropic's `POST /v1/messages`, and its `count_tokens`."""
