"""slaterank learns from a shop's impression log and builds the page that earns most, slot by slot."""

from slaterank.api.deployments import abtest, apply, daily, deploy, push, rollback, status
from slaterank.api.logs import convert, init, join, simulate
from slaterank.api.models import ablate, evaluate, export, load, predict, prepare, rank, train
from slaterank.config import Config
from slaterank.errors import SlaterankError
from slaterank.model.model import Model

__version__ = "0.5.0"
__all__ = [
    "Config",
    "Model",
    "SlaterankError",
    "ablate",
    "abtest",
    "apply",
    "convert",
    "daily",
    "deploy",
    "evaluate",
    "export",
    "init",
    "join",
    "load",
    "predict",
    "prepare",
    "push",
    "rank",
    "rollback",
    "simulate",
    "status",
    "train",
]
