"""The typed config: what the log holds, and how to learn and rank from it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from slaterank import limits
from slaterank.errors import ConfigError, nearest, shown

Kind = Literal["number", "category", "tags", "history", "vector"]
Gate = Literal["x", "q", "k", "out"]
Derived = Literal["matches", "rates", "relative", "above"]
Count = Annotated[int, Field(ge=1, lt=2**31)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        for key in raw:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'. {nearest(str(key), cls.model_fields)}")
        return {key: value for key, value in raw.items() if value is not None}


class Csv(Section):
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None


class Data(Section):
    train: Path | None = None
    valid: Path | None = None
    items: Path | None = None
    csv: Csv = Csv()


class Columns(Section):
    page: str
    item: str
    position: str | None = None
    user: str | None = None
    time: str | None = None
    price: str | None = None
    weight: str | None = None
    boost: str | None = None


class Feature(Section):
    kind: Kind
    encoding: Literal["piecewise", "linear", "bucket"] = "piecewise"
    bins: Annotated[int, Field(ge=2, le=256)] = 8
    binning: Literal["quantile", "width"] = "quantile"
    dim: Annotated[int, Field(ge=1, le=1024)] = 16
    max_length: Annotated[int, Field(ge=1, le=limits.USED_LIST_LENGTH)] = 50
    min_count: Count = 5
    max_ids: Count = 1_000_000

    @model_validator(mode="before")
    @classmethod
    def _kind_alone(cls, raw: Any) -> Any:
        return {"kind": raw} if isinstance(raw, str) else raw


class Architecture(Section):
    width: Annotated[int, Field(ge=1, le=4096)] = 256
    layers: Annotated[int, Field(ge=0, le=24)] = 2
    heads: Count = 4
    ffn: Annotated[int, Field(ge=1, le=65536)] | None = None
    tokenizer: Literal["group", "field", "flat"] = "group"
    mixer: Literal["linear", "attention", "group_attention", "rankmixer"] = "linear"
    energy_norm: bool = True
    funnel: bool = True
    gates: list[Gate] = ["x", "q", "k"]
    tokens: dict[str, Annotated[int, Field(ge=1, le=16)]] = {}
    derived: list[Derived] = ["matches", "rates", "relative", "above"]

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads})")
        return self

    @property
    def hidden(self) -> int:
        return self.ffn or 4 * self.width


class Train(Section):
    epochs: Count = 10
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    order: Literal["shuffled", "time"] = "shuffled"
    checkpoint_steps: Count = 500
    batch_size: Count = 768
    learning_rate: Annotated[float, Field(gt=0)] = 0.003
    patience: Count = 2


class Rule(Section):
    column: str
    at_most: Count
    within: Count


class Rank(Section):
    value: dict[str, float] = {}
    rules: list[Rule] = []


class Config(Section):
    """Everything that defines a model. docs/config.md describes each key."""

    data: Data = Data()
    columns: Columns
    labels: Annotated[list[str], Field(min_length=1, max_length=16)]
    groups: Annotated[dict[str, dict[str, Feature]], Field(min_length=1)]
    model: Architecture = Architecture()
    train: Train = Train()
    rank: Rank = Rank()

    @classmethod
    def load(cls, path: str | Path, overrides: Iterable[str] = ()) -> Config:
        """Read a YAML file. Each override is `dotted.key=value`. Data paths are relative to the file."""
        path = Path(path)
        try:
            with path.open(encoding="utf-8-sig") as file:
                text = file.read(limits.CONFIG_BYTES + 1)
        except OSError as error:
            raise ConfigError(f"{path}: {error.strerror}. `slaterank init` writes a config.") from None
        except UnicodeDecodeError:
            raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        config = cls._parse(text, str(path), overrides)
        for key in ("train", "valid", "items"):
            if source := getattr(config.data, key):
                setattr(config.data, key, path.absolute().parent / source.expanduser())
        return config

    @classmethod
    def _parse(cls, text: str, origin: str, overrides: Iterable[str] = ()) -> Config:
        raw = _read_yaml(text, origin)
        if not isinstance(raw, dict):
            raise ConfigError(f"{origin} must be a mapping with the keys data, columns, labels and groups.")
        for override in overrides:
            _override(raw, override)
            origin += f" --set {override}"
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            raise ConfigError(f"{origin}: " + "\n".join(map(_describe, error.errors()[:10]))) from None

    @property
    def features(self) -> dict[str, Feature]:
        return {name: feature for group in self.groups.values() for name, feature in group.items()}

    @property
    def value(self) -> dict[str, float]:
        return self.rank.value or {"gmv" if self.columns.price else self.labels[-1]: 1.0}

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        self._check_groups()
        if len(set(self.labels)) < len(self.labels):
            raise ValueError("labels: a label is listed twice")
        if "gmv" in self.labels and self.columns.price:
            raise ValueError("labels: 'gmv' is reserved for price × the last label. Rename that column")
        if self.columns.page == self.columns.item:
            raise ValueError("columns: page and item must be different columns")
        terms = [*self.labels, *(["gmv"] if self.columns.price else [])]
        for term in self.rank.value:
            if term not in terms:
                fix = "Set columns.price." if term == "gmv" else nearest(term, terms)
                raise ValueError(f"rank.value: '{term}' is not available. {fix}")
        for rule in self.rank.rules:
            if (feature := self.features.get(rule.column)) and feature.kind not in ("category", "number"):
                raise ValueError(f"rank.rules: '{rule.column}' is {feature.kind}; a rule needs one value per item")
        if self.train.order == "time" and not self.columns.time:
            raise ValueError("train.order: time needs columns.time")
        return self

    def _check_groups(self) -> None:
        seen: set[str] = set()
        for group, features in self.groups.items():
            if group.startswith("@"):
                raise ValueError(f"groups: '{group}' starts with @, which marks derived groups. Rename it")
            if not features:
                raise ValueError(f"groups.{group} is empty. Give it a feature or remove it")
            for name, feature in features.items():
                if name in seen:
                    raise ValueError(f"groups.{group}: '{name}' is in two groups. Keep it in one")
                if name in self.labels or name == self.columns.position:
                    raise ValueError(f"groups.{group}: '{name}' is not known before a page is shown. Remove it")
                if name == self.columns.item and feature.kind != "category":
                    raise ValueError(f"groups.{group}: the item column '{name}' must be a category")
                seen.add(name)
        names = [*self.groups, "@matches", "@rates", "@relative"]
        for group in self.model.tokens:
            if group not in names:
                raise ValueError(f"model.tokens: there is no group '{group}'. {nearest(group, names)}")


def resolve(config: Config) -> Config:
    """A checked copy with every default written out, so that later defaults cannot change a stored model."""
    raw = config.model_dump(mode="json")
    raw["model"]["ffn"], raw["rank"]["value"] = config.model.hidden, config.value
    try:
        return Config.model_validate(raw)
    except ValidationError as error:
        raise ConfigError(_describe(error.errors()[0])) from None


def _describe(problem: Any) -> str:
    where = ".".join(map(str, problem["loc"]))
    text = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", problem["ctx"]["expected"])
        text = f"{shown(problem['input'])} is not a choice. {nearest(str(problem['input']), choices)}"
    elif problem["type"] not in ("value_error", "missing"):
        text += f", not {shown(problem['input'])}"
    return f"{where}: {text}" if where else text


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for Pydantic to type, so that a column named `no` or `2026` stays a name."""

    yaml_implicit_resolvers = {  # noqa: RUF012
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


def _read_yaml(text: str, origin: str) -> Any:
    if len(text) > limits.CONFIG_BYTES:
        raise ConfigError(f"{origin} is over the limit of {limits.CONFIG_BYTES:,} bytes. Is it a config?")
    try:
        _check_size(text)
        return yaml.load(text, _TextLoader)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"{origin} cannot be read as YAML: {error}") from None


def _check_size(text: str) -> None:
    """Measure nesting and size, aliases expanded, before anything is built."""
    values = 0
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    for event in yaml.parse(text, _TextLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > limits.CONFIG_DEPTH or values > limits.CONFIG_VALUES:
            raise yaml.YAMLError(f"over the limit of {limits.CONFIG_DEPTH} levels or {limits.CONFIG_VALUES:,} values")


def _override(raw: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals:
        raise ConfigError(f"--set {override}: write KEY=VALUE, such as model.width=64.")
    node, key = raw, key.strip()
    while "." in key and key not in node:
        head = next((name for name in map(str, node) if key.startswith(f"{name}.")), key.partition(".")[0])
        child = node.get(head) or {}
        if not isinstance(child, dict | str):
            raise ConfigError(f"--set {override}: '{head}' is a list. Set the whole of it.")
        node[head] = {"kind": child} if isinstance(child, str) else dict(child)
        node, key = node[head], key[len(head) + 1 :]
    node[key] = _read_yaml(text, f"--set {override}")
