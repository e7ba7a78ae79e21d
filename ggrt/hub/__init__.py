"""Find and fetch a model on the Hugging Face hub, for `-hf OWNER/NAME[:QUANT]`.

Downloads go to the hub's own cache, which other programs share. ggrt's cache holds the conversions, and a
note of which download answered which request, so that a second run needs no network and no slow imports.
"""

from ggrt.hub.download import Progress
from ggrt.hub.failures import HubUnavailableError
from ggrt.hub.finding import find
from ggrt.hub.repository import Repository
from ggrt.hub.request import DEFAULT_MODEL, ModelRequest, is_hub_name

__all__ = [
    "DEFAULT_MODEL",
    "HubUnavailableError",
    "ModelRequest",
    "Progress",
    "Repository",
    "find",
    "is_hub_name",
]
