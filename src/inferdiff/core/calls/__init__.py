"""Every request to an engine is a call: typed data that can be stored, changed and made again.

Importing this package registers the built-in kinds, so that ``Call.from_json`` knows them.
"""

from inferdiff.core.calls.base import Call, every_setting
from inferdiff.core.calls.tokens import (
    Converse,
    Crowd,
    Generate,
    GenerateInForm,
    Reuse,
    Score,
    Search,
    Stream,
    TokenCall,
)

__all__ = [
    "Call",
    "Converse",
    "Crowd",
    "Generate",
    "GenerateInForm",
    "Reuse",
    "Score",
    "Search",
    "Stream",
    "TokenCall",
    "every_setting",
]
