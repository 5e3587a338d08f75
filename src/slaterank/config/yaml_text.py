"""Reading a config's YAML text and its `--set` overrides, within the stated limits."""

import io
from typing import IO, Any, Literal, Protocol

import yaml

from slaterank import limits
from slaterank.errors import ConfigError


class _TextLoader(yaml.CSafeLoader):
    """Leaves scalars as text for Pydantic to type, so that a column named `no` or `2026` stays a name."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1}: the key '{key.value}' appears twice")
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class File(Protocol):
    def open(self, mode: Literal["rb"], /) -> IO[bytes]: ...


def read_text(path: File, advice: str) -> str:
    try:
        with io.TextIOWrapper(path.open("rb"), encoding="utf-8-sig") as file:
            return file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. {advice}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def read_yaml(text: str, origin: str) -> Any:
    if len(text) > limits.CONFIG_BYTES:
        raise ConfigError(f"{origin} is over the limit of {limits.CONFIG_BYTES:,} bytes. Is it a config?")
    try:
        _check_size(text)
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{origin} cannot be read as YAML: {error}") from None


def apply_override(raw: dict[str, Any], override: str) -> None:
    """Set `dotted.key=value` in place. A key that exists may itself hold dots, as a column's name can."""
    key, equals, text = override.partition("=")
    if not equals:
        raise ConfigError(f"--set {override}: write KEY=VALUE, such as model.width=64.")
    node = raw
    key = key.strip()
    while "." in key and key not in node:
        head = next((name for name in map(str, node) if key.startswith(f"{name}.")), key.partition(".")[0])
        child = node.get(head) or {}
        if not isinstance(child, dict | str):
            raise ConfigError(f"--set {override}: '{head}' is a list. Set the whole of it.")
        node[head] = {"kind": child} if isinstance(child, str) else dict(child)
        node = node[head]
        key = key[len(head) + 1 :]
    node[key] = read_yaml(text, f"--set {override}")


def _check_size(text: str) -> None:
    """Measure nesting and size with aliases expanded, before anything is built."""
    values = 0
    opened: list[tuple[str | None, int]] = []
    anchor_sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchor_sizes[anchor] = values - before
        values += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > limits.CONFIG_DEPTH or values > limits.CONFIG_VALUES:
            raise yaml.YAMLError(f"over the limit of {limits.CONFIG_DEPTH} levels or {limits.CONFIG_VALUES:,} values")
