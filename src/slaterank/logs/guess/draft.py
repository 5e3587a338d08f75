"""Guessing a first config for a log: its roles, labels and feature groups, and what to warn of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import polars as pl

from slaterank.config import Columns, Config, Feature
from slaterank.errors import ConfigError
from slaterank.io.formats.raw import find_name, fold
from slaterank.io.reading import Source, describe, is_stored
from slaterank.io.storage import Place, locate
from slaterank.logs.audit import Audit
from slaterank.logs.currencies import currency_column, currency_warning
from slaterank.logs.guess import features, roles
from slaterank.logs.guess.features import LogShape
from slaterank.logs.guess.labels import check_label, find_labels, guess_gains
from slaterank.logs.guess.layouts import refuse_nested, refuse_other_text_layouts
from slaterank.logs.guess.sample import Guess, Sample, read_sample
from slaterank.logs.pages import FIRST, Pages

_GROUP_ORDER = (
    "user",
    "query",
    "context",
    "item",
    "item_text",
    "item_statistics",
    "cross",
    "upstream",
    "behaviour",
    "vectors",
)
_PAGES_PER_USER = 5  # from which a user's id is worth an embedding


@dataclass
class Draft:
    sources: dict[str, Source]
    roles: dict[str, str]
    labels: list[str]
    rows: int
    gains: dict[str, dict[float, float]] = field(default_factory=dict)
    groups: dict[str, list[Guess]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    unshown_rows: int = 0  # in the sample
    possible_revenue: str | None = None

    @property
    def revenue_advice(self) -> str:
        if not self.possible_revenue:
            return ""
        return (
            f"If '{self.possible_revenue}' is what each row really earned, run `init` again with --revenue"
            f" {self.possible_revenue}. Quantities, discounts and refunds then count in training and in the gate."
        )

    @property
    def upstream_advice(self) -> str:
        if "upstream_rank" in self.roles or "position" not in self.roles:
            return ""
        if "shuffled" in self.roles:
            return (
                "To use what your live ranker knows, log its rank in a column of its own,"
                " and run `init` again with --upstream-rank and that column."
            )
        return (
            "If the log is in your live ranker's order, and slaterank will re-rank that ranker's output, run"
            " `init` again with --upstream-rank upstream_rank: its rank then becomes a feature."
        )

    @property
    def files(self) -> dict[str, Place]:
        """A config cannot name a table in memory, which `train` must be given again."""
        return {key: source for key, source in self.sources.items() if is_stored(source)}


def draft_config(where: Mapping[str, Source], named: Mapping[str, str | None], labels: Sequence[str] = ()) -> Draft:
    """`where` has `train`, and may have `valid` and `items`. `named` gives columns by role; the rest is guessed."""
    is_empty = {key: source is None or (isinstance(source, str) and not source) for key, source in where.items()}
    sources = {key: source for key, source in where.items() if not is_empty[key]}
    sources |= {key: locate(source) for key, source in sources.items() if is_stored(source)}
    given = {role: name for role, name in named.items() if name}

    def shows(role: str, names: set[str]) -> bool:
        return fold(given[role]) in names if role in given else bool(roles.named(role, names))

    if is_stored(sources["train"]) and not {"page", "item"} <= given.keys():
        refuse_other_text_layouts(sources["train"])
    log = read_sample(sources["train"], lambda names: shows("page", names) and shows("item", names))
    items = read_sample(sources["items"], lambda names: shows("item", names)) if "items" in sources else None
    listed = {name: g for name, g in items.columns.items() if not find_name(name, list(log.columns))} if items else {}
    labels = [roles.spelled(label, "label", list(log.columns)) for label in labels]
    try:
        found = roles.find_roles(log, listed, given, labels)
    except ConfigError:
        kinds = {log.columns[name].kind for name in roles.named("item", log.columns)}
        if "item" not in given and kinds.isdisjoint(("category", "number")):
            refuse_nested(describe(sources["train"]), log)
        raise
    draft = Draft(sources, found, labels or find_labels(log, found.values()), log.rows)
    draft.gains = {label: gains for label in draft.labels if (gains := guess_gains(log.columns[label]))}
    for label in draft.labels:
        check_label(log.columns[label], label in draft.gains)
    log = _shown_rows(draft, log)
    shape = _shape(draft, log, items)
    guessed_price = None if "price" in given else log.columns.get(found.get("price", ""))
    if guessed_price and features.follows_outcome(guessed_price, shape):
        del found["price"]
    draft.warnings += _audit(draft, log, shape)
    _choose_features(draft, log, items, listed, shape)
    _check_money(draft, log, items, shape)
    return draft


def _shown_rows(draft: Draft, log: Sample) -> Sample:
    """Rows with no position and hardly any positives were retrieved, and never shown."""
    if "position" not in draft.roles:
        return log
    is_unshown = _numbers(log, draft.roles["position"]).is_null()
    is_positive = _numbers(log, draft.labels[0]).fill_null(0) > 0
    rates = [int(is_positive.filter(rows).sum()) / max(int(rows.sum()), 1) for rows in (is_unshown, ~is_unshown)]
    if not is_unshown.any() or rates[0] > rates[1] / 10:
        return log
    draft.unshown_rows = int(is_unshown.sum())
    draft.warnings.append(
        f"{describe(draft.sources['train'])}: {draft.unshown_rows:,} of the {len(is_unshown):,} rows read have no"
        " position, so they seem to have been retrieved and not shown. data.skip_unshown leaves them out."
    )
    columns = {name: replace(guess, values=guess.values.filter(~is_unshown)) for name, guess in log.columns.items()}
    return replace(log, columns=columns, raw={name: raw.filter(~is_unshown) for name, raw in log.raw.items()})


def _check_money(draft: Draft, log: Sample, items: Sample | None, shape: LogShape) -> None:
    price = draft.roles.get("price")
    if price is None:
        if "revenue" in draft.roles:
            raise ConfigError("--revenue needs a price, from which pages are built. Name it with --price.")
        return
    for table in filter(None, (log, items)):
        if (name := currency_column(table.columns)) and price in table.columns:
            draft.warnings += filter(None, [currency_warning(name, table.ids(name), price, _numbers(table, price))])
    if "revenue" not in draft.roles:
        leaks = (name for name in draft.left_out if name in log.columns)
        revenues = (name for name in leaks if features.may_be_revenue(log.columns[name], shape))
        draft.possible_revenue = next(revenues, None)


def _choose_features(
    draft: Draft, log: Sample, items: Sample | None, listed: dict[str, Guess], shape: LogShape
) -> None:
    groups = {group: list[Guess]() for group in _GROUP_ORDER} | _role_features(draft.roles, log, shape)
    taken = {*draft.labels, *(name for role, name in draft.roles.items() if role != "price")}
    for name, guess in (log.columns | listed).items():
        if items and name not in (*listed, *taken) and guess.values.is_null().all():  # the catalogue fills it
            guess = listed[name] = items.columns.get(name, guess)
        log_shape = None if name in listed else shape
        if log_shape and name not in taken:
            guess = features.as_history(guess, log.raw[name], log_shape) or guess
        if guess.kind and guess.problem:
            draft.warnings.append(f"Training will stop at the column '{name}': {guess.problem}.")
        if name in taken:
            continue
        is_filled = items and find_name(name, list(items.columns)) and (not log_shape or guess.values.has_nulls())
        if is_filled and features.sums_up_outcomes(guess):
            draft.left_out[name] = features.OUTCOME_IN_THE_CATALOGUE
        elif reason := features.reason_to_drop(guess, log_shape, (log if log_shape or not items else items).whole):
            draft.left_out[name] = reason
        else:
            groups["item" if name == draft.roles.get("price") else features.group_of(guess, log_shape)].append(guess)
    if sum(map(len, groups.values())) > 1 and items is None and not shape.item.is_duplicated().any():
        del groups["item"][0]  # no item comes twice, so its id has nothing to teach
    draft.groups = features.split_large(groups)


def _role_features(found: dict[str, str], log: Sample, shape: LogShape) -> dict[str, list[Guess]]:
    groups = {"item": [Guess(found["item"], "category", shape.item)]}
    if "product" in found:  # so that the model can learn what a second variant on a page is worth
        groups["item"].append(Guess(found["product"], "category", shape.item))
    if shape.user is not None and "time" in found and shape.page.n_unique() >= _PAGES_PER_USER * shape.user.n_unique():
        groups["user"] = [Guess(found["user"], "category", shape.user)]
    if log.columns[found["page"]].kind == "text":
        groups["query"] = [log.columns[found["page"]]]
    if "surface" in found:
        groups["context"] = [Guess(found["surface"], "category", shape.page)]
    if "upstream_rank" in found:
        groups["upstream"] = [Guess(found["upstream_rank"], "number", shape.page)]
    return groups


def _shape(draft: Draft, log: Sample, items: Sample | None) -> LogShape:
    found = draft.roles
    known = set((item := log.ids(found["item"])).drop_nulls())
    if items:
        if not (key := find_name(found["item"], list(items.columns))):
            raise ConfigError(
                f"{describe(draft.sources['items'])} has no column '{found['item']}'. Give its id column that name."
            )
        known |= set(items.ids(key).drop_nulls())
    labels = [_numbers(log, label).to_numpy() for label in draft.labels]
    positives = [
        values >= min(draft.gains[label]) if label in draft.gains else values > 0
        for label, values in zip(draft.labels, labels, strict=True)
    ]
    user = log.ids(found["user"]) if "user" in found else None
    position, time = (_numbers(log, found[role]) if role in found else None for role in ("position", "time"))
    return LogShape(
        log.ids(found["page"]),
        item,
        user,
        position,
        time,
        positives,
        known,
        log.partition_keys,
        "served_value" in log.columns,
        roles.grid_columns(log),
    )


def _numbers(log: Sample, name: str) -> pl.Series:
    return log.columns[name].values.cast(pl.Float64, strict=False)


def _audit(draft: Draft, log: Sample, shape: LogShape) -> list[str]:
    """What training would say of the sample's pages, positions and labels."""
    found = draft.roles
    if found.get("position", "") in shape.grid_columns[:1]:
        row, column = shape.grid_columns
        return [
            f"'{row}' serves as the position, and the file's order decides within a row. For exact slots, add a column"
            f" with '{row}' times the grid's width plus '{column}', and name it with --position."
        ]
    config = Config.model_construct(
        columns=Columns(page=found["page"], item=found["item"], position=found.get("position")),
        labels=draft.labels,
        gains=draft.gains,
        groups={"item": {found["item"]: Feature(kind="category")}},
    )
    columns = {"page": shape.page, **{f"label:{label}": _numbers(log, label).fill_null(0) for label in draft.labels}}
    columns |= {} if shape.position is None else {f"number:{found['position']}": shape.position}
    order = [name for name in columns if not name.startswith("label:")]
    frame = pl.DataFrame(columns).sort(order, nulls_last=True, maintain_order=True)
    audit = Audit(config)
    starts_page = pl.col("page").ne_missing(pl.col("page").shift(1)) | (pl.int_range(pl.len()) == 0)
    audit.add(Pages(frame.with_columns(starts_page.alias(FIRST))))
    return [f"{describe(draft.sources['train'])}: {finding}" for finding in audit.findings()]
