"""Every request to an engine is a call: typed data that can be stored, changed and made again.

Importing this package registers the built-in kinds, so that ``Call.from_json`` knows them.
"""

from inferdiff.core.calls.base import Call, every_setting
from inferdiff.core.calls.chat import Chat, ChatSettings, RenderPrompt, TokenizePrompt
from inferdiff.core.calls.constrained import FirstBanned, GenerateConstrained
from inferdiff.core.calls.lora import GenerateWithLora
from inferdiff.core.calls.sampling import DecodeWithOptions, GenerateWithOptions, Sample, SearchWithOptions
from inferdiff.core.calls.serving import Schedule, ScheduledRequest, ScorePrompt, SendAlone
from inferdiff.core.calls.sessions import InSession
from inferdiff.core.calls.tokens import (
    Converse,
    Crowd,
    Generate,
    GenerateInForm,
    Reuse,
    Score,
    Search,
    Stagger,
    Stream,
    TokenCall,
)

__all__ = [
    "Call",
    "Chat",
    "ChatSettings",
    "Converse",
    "Crowd",
    "DecodeWithOptions",
    "FirstBanned",
    "Generate",
    "GenerateConstrained",
    "GenerateInForm",
    "GenerateWithLora",
    "GenerateWithOptions",
    "InSession",
    "RenderPrompt",
    "Reuse",
    "Sample",
    "Schedule",
    "ScheduledRequest",
    "Score",
    "ScorePrompt",
    "Search",
    "SearchWithOptions",
    "SendAlone",
    "Stagger",
    "Stream",
    "TokenCall",
    "TokenizePrompt",
    "every_setting",
]
