"""Tasks: each owns one request's sequences, and decides what their readings mean."""
