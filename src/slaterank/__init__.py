"""slaterank learns from a shop's impression log and builds the page that earns most, slot by slot."""

from slaterank.api import convert, evaluate, join, prepare, train
from slaterank.config import Config
from slaterank.errors import SlaterankError
from slaterank.model.model import Model, load

__version__ = "0.2.0"
__all__ = ["Config", "Model", "SlaterankError", "convert", "evaluate", "join", "load", "prepare", "train"]
