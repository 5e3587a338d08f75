"""Reading a config or a policy from a local path or from object storage."""

from pathlib import Path

from slaterank.config import Config, parse_config
from slaterank.config.policy import Policy, parse_policy
from slaterank.config.yaml_text import read_text
from slaterank.errors import ConfigError
from slaterank.io.storage import Place, locate


def load_policy(where: str | Place) -> Policy:
    if not isinstance(where, str | Place):
        raise ConfigError(f"A policy is the path of a YAML file, not a {type(where).__name__}. Write it to a file.")
    return parse_policy(read_text(locate(where), "A policy is a YAML file with `rules` or `values`."), str(where))


def config_at(place: Place, text: str) -> Config:
    """The config that this text is at that place. Its relative paths start from the place's folder."""
    if isinstance(place, Path):
        return Config.of_file(text, place)
    config = parse_config(text, str(place))
    config.anchor_paths(lambda path: path if path.is_absolute() else str(place.parent / path.as_posix()))
    return config
