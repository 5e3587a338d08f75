"""The typed config: what the log holds, and how to learn and rank from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationError, model_validator

from slaterank import limits
from slaterank.config.checks import check_config
from slaterank.config.events import Event
from slaterank.config.rules import Rule
from slaterank.config.section import Competition, Count, PathOrUrl, Section, describe_problems
from slaterank.config.yaml_text import apply_override, read_text, read_yaml
from slaterank.errors import ConfigError

Kind = Literal["number", "category", "tags", "history", "vector", "text"]  # each names a module of features/kinds
Gate = Literal["x", "q", "k", "out"]
Derived = Literal["matches", "rates", "relative", "above", "crosses"]


class Csv(Section):
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None


class Data(Section):
    train: PathOrUrl | None = None
    valid: PathOrUrl | None = None
    items: PathOrUrl | None = None
    csv: Csv = Csv()
    skip_unshown: bool = False


class Columns(Section):
    page: str
    item: str
    position: str | None = None
    user: str | None = None
    time: str | None = None
    price: str | None = None
    weight: str | None = None
    boost: str | None = None
    upstream_rank: str | None = None
    shuffled: str | None = None
    revenue: str | None = None
    product: str | None = None
    visitor: str | None = None
    surface: str | None = None


class Feature(Section):
    kind: Kind
    encoding: Literal["piecewise", "linear", "bucket"] = "piecewise"
    bins: Annotated[int, Field(ge=2, le=256)] = 8
    binning: Literal["quantile", "width"] = "quantile"
    dim: Annotated[int, Field(ge=1, le=1024)] = 16
    max_length: Annotated[int, Field(ge=1, le=limits.USED_LIST_LENGTH)] = 50
    min_count: Count = 5
    max_ids: Count = 1_000_000
    model: str | None = None
    prompt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _kind_alone(cls, raw: Any) -> Any:
        return {"kind": raw} if isinstance(raw, str) else raw

    @model_validator(mode="after")
    def _model_embeds_text(self) -> Self:
        if self.model and self.kind != "text":
            raise ValueError(f"`model` embeds text, and this feature is a {self.kind}. Set kind: text")
        if self.prompt is not None and not self.model:
            raise ValueError("`prompt` goes before the text that a `model` embeds, and this feature names no model")
        return self


class Architecture(Section):
    width: Annotated[int, Field(ge=1, le=4096)] = 256
    layers: Annotated[int, Field(ge=0, le=24)] = 1
    heads: Count = 4
    ffn: Annotated[int, Field(ge=1, le=65536)] | None = None
    tokenizer: Literal["group", "field", "flat"] = "group"
    mixer: Literal["linear", "attention", "group_attention", "rankmixer"] = "linear"
    energy_norm: bool = True
    funnel: bool = True
    gates: list[Gate] = ["x", "q", "k"]
    tokens: dict[str, Annotated[int, Field(ge=1, le=16)]] = {}
    derived: list[Derived] = ["matches", "rates", "relative", "above", "crosses"]
    factors: Annotated[int, Field(ge=0, le=256)] = 16
    residual: bool = True
    position_bias: Annotated[list[Annotated[float, Field(gt=0)]], Field(max_length=limits.PAGE_ITEMS)] | None = None

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"width {self.width} must be a multiple of heads ({self.heads})")
        return self

    @property
    def hidden(self) -> int:
        return self.ffn or 2 * self.width


class Train(Section):
    epochs: Count = 10
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    order: Literal["shuffled", "time"] = "shuffled"
    checkpoint_steps: Count = 500
    batch_size: Count = 768
    learning_rate: Annotated[float, Field(gt=0)] = 0.003
    weight_decay: Annotated[float, Field(ge=0, le=100)] = 0.4
    patience: Count = 2


class Rank(Section):
    value: dict[str, float] = {}
    rules: list[Rule] = []
    depth: Count = 100
    competition: Competition = "auto"


class Check(Section):
    """One condition of the gate."""

    label: str
    metric: Literal["lift", "ndcg@10", "auc", "gauc", "page_auc", "logloss", "calibration"]
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0
    by: str | None = None


class Config(Section):
    """Everything that defines a model. docs/reference/config.md describes each key."""

    data: Data = Data()
    columns: Columns
    labels: Annotated[list[str], Field(min_length=1, max_length=16)]
    gains: dict[str, dict[float, Annotated[float, Field(ge=0)]]] = {}
    amounts: dict[str, str] = {}
    groups: Annotated[dict[str, dict[str, Feature]], Field(min_length=1)]
    model: Architecture = Architecture()
    train: Train = Train()
    rank: Rank = Rank()
    gate: list[Check] = []
    events: dict[str, Event] = {}

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise ConfigError(describe_problems(error)) from None

    @classmethod
    def load(cls, path: str | Path, overrides: Iterable[str] = ()) -> Config:
        """Read a YAML file. Each override is `dotted.key=value`. Data paths are relative to the file."""
        path = Path(path)
        return cls.of_file(read_text(path, "`slaterank init` writes a config."), path, overrides)

    @staticmethod
    def of_file(text: str, path: Path, overrides: Iterable[str] = ()) -> Config:
        config = parse_config(text, str(path), overrides)
        folder = path.absolute().parent
        config.anchor_paths(lambda relative: folder / relative.expanduser())
        for feature in config.features.values():
            if feature.model and (folder / Path(feature.model).expanduser()).is_dir():
                feature.model = str(folder / Path(feature.model).expanduser())
        return config

    def anchor_paths(self, anchored: Callable[[Path], str | Path]) -> None:
        sources = [(self.data, key) for key in ("train", "valid", "items")]
        for section, key in (*sources, *((event, "source") for event in self.events.values())):
            if isinstance(path := getattr(section, key), Path):
                setattr(section, key, anchored(path))

    @property
    def features(self) -> dict[str, Feature]:
        return {name: feature for group in self.groups.values() for name, feature in group.items()}

    @property
    def value(self) -> dict[str, float]:
        return self.rank.value or {"gmv" if self.columns.price else self.labels[-1]: 1.0}

    @property
    def money(self) -> dict[str, str]:
        """The column of each kind of money that an order brings."""
        return ({"gmv": self.columns.price} if self.columns.price else {}) | self.amounts

    @property
    def histories(self) -> dict[str, str]:
        """The label whose events fill each history column."""
        return {event.history: label for label, event in self.events.items() if event.history}

    @property
    def checks(self) -> list[Check]:
        """The gate's. The lift needs position bias; without it there are the items' order and their probabilities."""
        goal = next((name for name in self.money if self.value.get(name)), self.labels[-1])
        lift = Check(label=goal, metric="lift", tolerance=0.025)
        ndcg = Check(label=goal, metric="ndcg@10", tolerance=0.02)
        logloss = Check(label=self.labels[-1], metric="logloss", tolerance=0.02)
        return self.gate or [lift if self.columns.shuffled or self.model.position_bias else ndcg, logloss]

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        _add_surface(self)
        check_config(self)
        return self


def parse_config(text: str, origin: str, overrides: Iterable[str] = ()) -> Config:
    raw = read_yaml(text, origin)
    if not isinstance(raw, dict):
        raise ConfigError(f"{origin} must be a mapping with the keys data, columns, labels and groups.")
    for override in overrides:
        apply_override(raw, override)
        origin += f" --set {override}"
    try:
        return Config(**{str(key): value for key, value in raw.items()})
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None


def resolve(config: Config) -> Config:
    """A checked copy with every default written out, so that later defaults cannot change a stored model."""
    raw = config.model_dump(mode="json")
    raw["model"]["ffn"] = config.model.hidden
    raw["rank"]["value"] = config.value
    return Config(**raw)


def with_sizes_of(earlier: Architecture, config: Config) -> Config:
    """A warm start keeps its model's sizes, unless the config names others. `ffn` goes with the width."""
    named = config.model.model_fields_set
    sizes = {"width": earlier.width, "layers": earlier.layers, "heads": earlier.heads, "ffn": earlier.hidden}
    if "width" in named and config.model.width != earlier.width:
        sizes = {"layers": earlier.layers}
    model = config.model.model_copy(update={key: size for key, size in sizes.items() if key not in named})
    return config.model_copy(update={"model": model})


def changed(config: Config, **sections: dict[str, Any]) -> Config:
    """A resolved copy with some keys of some sections replaced."""
    update = {name: getattr(config, name).model_copy(update=values) for name, values in sections.items()}
    return resolve(config.model_copy(update=update))


def _add_surface(config: Config) -> None:
    """It is a feature too, since surfaces differ in their rates as well as in their position bias."""
    name = config.columns.surface
    if name and name not in config.features:
        config.groups.setdefault("context", {})[name] = Feature(kind="category")
    if name and config.features[name].kind != "category":
        raise ValueError(
            f"columns.surface: '{name}' is a {config.features[name].kind} in its group. Make it a category"
        )
