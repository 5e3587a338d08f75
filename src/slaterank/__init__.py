"""slaterank learns from a shop's impression log and builds the page that earns most, slot by slot."""

from pathlib import Path

from slaterank.config import Config
from slaterank.errors import SlaterankError
from slaterank.evaluation.evaluate import evaluate
from slaterank.io.files import Source
from slaterank.model.model import Model, load

__all__ = ["Config", "Model", "SlaterankError", "evaluate", "load", "train"]


def train(
    config: Config | str | Path,
    train: Source = None,
    valid: Source = None,
    items: Source = None,
    *,
    start: Model | None = None,
) -> Model:
    """Train a model. A path or table given here replaces the config's own. `start` continues from an earlier model."""
    from slaterank.training.run import Sources, run  # imports torch

    config = config if isinstance(config, Config) else Config.load(config)
    return run(config, Sources.of(config, train, valid, items), start)
