"""A first config for a log, as short, commented YAML."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from slaterank.errors import ConfigError
from slaterank.io.cast import find_name
from slaterank.io.files import fold
from slaterank.logs.guess import features, roles
from slaterank.logs.guess.features import Shape
from slaterank.logs.guess.sample import Guess, Sample, read_sample

_WIDTHS = ((20_000, 32), (3_000_000, 64), (30_000_000, 128))  # below so many rows, this width; above, 256
_GROUP_ORDER = ("user", "context", "item", "item_statistics", "cross", "behaviour", "vectors")
_PAGES_PER_USER = 5


@dataclass
class Draft:
    sources: dict[str, Path]
    roles: dict[str, str]
    labels: list[str]
    rows: int
    groups: dict[str, list[Guess]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)

    def to_yaml(self, folder: Path) -> str:
        lines = ["# Written by `slaterank init`. It trains as it is; do check the roles and the groups.", "data:"]
        lines += [f"  {key}: {_quoted(_relative(path, folder))}" for key, path in self.sources.items()]
        lines += ["  # Without `valid`, a tenth of the pages is held out."] * ("valid" not in self.sources)
        lines += ["columns:", *(f"  {role}: {_quoted(name)}" for role, name in self.roles.items())]
        lines += ["  # Without `position`, the row order counts as the shown order."] * ("position" not in self.roles)
        lines += [f"labels: [{', '.join(map(_quoted, self.labels))}]  # a funnel: each implies those before it"]
        lines += ["groups:  # one token each. Kinds: number, category, tags, history, vector"]
        for group, members in self.groups.items():
            lines += [f"  {_quoted(group)}:", *(f"    {_quoted(guess.name)}: {_spec(guess)}" for guess in members)]
        width = next((width for rows, width in _WIDTHS if self.rows < rows), 256)
        lines += ["model:", f"  width: {width}  # for about {self.rows:,} rows"]
        lines += [f"# Left out {name!r}: {reason}." for name, reason in self.left_out.items()]
        return "\n".join(lines) + "\n"


def draft_config(sources: dict[str, Path], given: dict[str, str], labels: Sequence[str] = ()) -> Draft:
    """`sources` has `train`, and may have `valid` and `items`. `given` names columns by role; the rest is guessed."""

    def shows(role: str, names: set[str]) -> bool:
        return fold(given[role]) in names if role in given else bool(roles.named(role, names))

    log = read_sample(sources["train"], lambda names: shows("page", names) and shows("item", names))
    items = read_sample(sources["items"], lambda names: shows("item", names)) if "items" in sources else None
    listed = {name: g for name, g in items.columns.items() if not find_name(name, list(log.columns))} if items else {}
    labels = [roles.spelled(label, "label", list(log.columns)) for label in labels]
    found = _roles(log, listed, given, labels)
    draft = Draft(sources, found, labels or roles.find_labels(log, found.values()), log.rows)
    shape = _shape(draft, log, items)
    if (
        "price" not in given
        and (price := log.columns.get(found.get("price", "")))
        and features.follows_outcome(price, shape)
    ):
        del found["price"]

    groups: dict[str, list[Guess]] = {group: [] for group in _GROUP_ORDER}
    groups["item"].append(Guess(found["item"], "category", shape.item, []))
    if shape.user is not None and "time" in found and shape.page.n_unique() >= _PAGES_PER_USER * shape.user.n_unique():
        groups["user"].append(Guess(found["user"], "category", shape.user, []))
    taken = {*draft.labels, *(name for role, name in found.items() if role != "price")}
    for name, guess in (log.columns | listed).items():
        if guess.kind and guess.problem:
            draft.problems[name] = guess.problem
        if name in taken:
            continue
        if (
            items and name not in listed and guess.values.is_null().all()
        ):  # the catalogue fills what the log leaves empty
            guess = listed[name] = items.columns.get(name, guess)
        own = None if name in listed else shape
        if reason := features.reason_to_drop(guess, own, (log if own or not items else items).whole):
            draft.left_out[name] = reason
            continue
        if own and features.is_history(guess, own):
            guess.kind = "history"
        groups["item" if name == found.get("price") else features.group_of(guess, own)].append(guess)
    draft.groups = features.split_large(groups)
    return draft


def _roles(log: Sample, listed: dict[str, Guess], given: dict[str, str], labels: list[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    taken = {fold(name) for name in (*given.values(), *labels)}
    for role in roles.NAMES:
        columns = log.columns | listed if role == "price" else log.columns
        names = [name for name in columns if fold(name) not in taken and roles.fits(role, columns[name])]
        if role in given:
            found[role] = roles.spelled(given[role], role, list(columns))
        elif likely := roles.named(role, names):
            found[role] = likely[0]
            if role == "page":  # an impression id may name a row or a page
                found[role] = next((name for name in likely if log.raw[name].is_duplicated().any()), likely[0])
            taken.add(fold(found[role]))
        elif role == "position" and (
            slots := [n for n in names if roles.counts_slots(columns[n], log.ids(found["page"]))]
        ):
            found[role] = slots[0]
        elif role in ("page", "item"):
            raise ConfigError(
                f"No {role} column was recognised. Name it with --{role}, among: {', '.join(list(columns)[:40])}."
            )
    return found


def _shape(draft: Draft, log: Sample, items: Sample | None) -> Shape:
    found = draft.roles
    known = set((item := log.ids(found["item"])).drop_nulls())
    if items:
        if not (key := find_name(found["item"], list(items.columns))):
            raise ConfigError(
                f"{draft.sources['items']} has no column '{found['item']}'. Give its id column that name."
            )
        known |= set(items.ids(key).drop_nulls())
    outcomes = [log.columns[label].values.cast(pl.Float64, strict=False).to_numpy() > 0 for label in draft.labels]
    user = log.ids(found["user"]) if "user" in found else None
    position = log.columns[found["position"]].values.cast(pl.Float64, strict=False) if "position" in found else None
    return Shape(log.ids(found["page"]), item, user, position, np.any(outcomes, axis=0), known)


def _spec(guess: Guess) -> str:
    if guess.kind == "tags" and (longest := max(map(len, guess.lists), default=0)) <= 16:
        return f"{{kind: tags, max_length: {max(4, 2 * longest)}}}"
    return str(guess.kind)


def _relative(path: Path, folder: Path) -> str:
    return str(path) if path.is_absolute() else os.path.relpath(path, folder.resolve())


def _quoted(text: str) -> str:
    plain = re.fullmatch(r"[\w./][\w./-]*", text) and text.lower() not in (
        "null",
        "true",
        "false",
        "yes",
        "no",
        "on",
        "off",
    )
    return text if plain else json.dumps(text, ensure_ascii=not text.isprintable())
