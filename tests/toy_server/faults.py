"""The toy server's models: a healthy one, and one for each fault."""

HEALTHY = "healthy"
DROPS_SYSTEM_MESSAGES = "drops-system-messages"
SHOWS_STOP_STRINGS = "shows-stop-strings"
CUTS_LONG_PROMPTS = "cuts-long-prompts"
STREAM_LOSES_A_CHARACTER = "stream-loses-a-character"
CACHE_KEEPS_A_TOKEN_TOO_MANY = "cache-keeps-a-token-too-many"

MODELS = (
    HEALTHY,
    DROPS_SYSTEM_MESSAGES,
    SHOWS_STOP_STRINGS,
    CUTS_LONG_PROMPTS,
    STREAM_LOSES_A_CHARACTER,
    CACHE_KEEPS_A_TOKEN_TOO_MANY,
)
