"""What the server refuses, and how long it waits. docs/server.md lists these beside the limits on sampling."""

MAX_HEAD_BYTES = 32 << 10
MAX_HEADERS = 128
MAX_BODY_BYTES = 8 << 20
MAX_BODY_BYTES_WITH_IMAGES = 32 << 20
MAX_JSON_DEPTH = 64
MAX_JSON_CONTAINERS = 200_000
BODY_TIMEOUT_SECONDS = 60

LARGE_BODY_BYTES = 64 << 10
"""Larger requests are prepared one at a time, apart from the others."""

MAX_MESSAGES = 10_000
MAX_TOOLS = 512
MAX_PROMPTS = 256
MAX_TEXTS = 2048
"""To embed or to score."""
MAX_TOKEN_RULES = 1 << 20
"""Entries of `logit_bias` and `stop_token_ids`, which count once per prompt and choice."""
MAX_TOKENIZE_CHARS = 512 << 10
"""Or 8 per token of context, if that is more."""

MAX_OPEN_SEQUENCES = 2048
"""Running and waiting, where a request counts once per prompt and choice."""

KEEP_ALIVE_SECONDS = 5.0
STALLED_CLIENT_SECONDS = 120
STALLED_SENDER_SECONDS = 1.0
"""While others are refused for lack of memory, a request may pause this long on its way in."""
