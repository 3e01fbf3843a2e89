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

# The models of reader.py. The first four are healthy.
READER = "reader"
READER_ONLY_OF_CHATS = "reader-only-of-chats"
READER_WHOSE_RECALL_FADES = "reader-whose-recall-fades"
READER_FOND_OF_LINE_BREAKS = "reader-fond-of-line-breaks"
WEIGHTS_ARE_SPOILED = "weights-are-spoiled"
FORGETS_ITS_START = "forgets-its-start"
STUTTERS = "stutters"
STREAMS_ARE_SCRAMBLED = "streams-are-scrambled"

READERS = (
    READER,
    READER_ONLY_OF_CHATS,
    READER_WHOSE_RECALL_FADES,
    READER_FOND_OF_LINE_BREAKS,
    WEIGHTS_ARE_SPOILED,
    FORGETS_ITS_START,
    STUTTERS,
    STREAMS_ARE_SCRAMBLED,
)
