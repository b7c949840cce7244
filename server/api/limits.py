"""What one HTTP request may ask for. Each limit is above real use, and bounds our memory."""

MAX_BODY_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 200_000  # arrays and objects
MAX_PROMPTS = 2048
MAX_CANDIDATES = 4096  # prompts times `best_of` or `n`
