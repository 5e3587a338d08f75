"""The six guarantees of docs/guides/deployment.md, through whatever happens in whatever order.

SEQUENCES=300 runs so many sequences of 30 steps.
"""

import json
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import polars as pl
import pytest
import yaml
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import slaterank as sr
from slaterank import clock
from slaterank.deployment import daily, gate, promotion, tidy, versions
from slaterank.deployment.layout import Deployment
from slaterank.deployment.policies import policy_in_force
from slaterank.errors import ConfigError, ModelError
from slaterank.model.folder import is_model
from slaterank.model.storing import read_newer_catalogue, use_catalogue, with_config
from slaterank.serving.service import Service
from slaterank.serving.settings import Settings
from tests import tiny
from tests.deployment.shop import log_of, name, orders_of, write_day

KILLED_AFTER = [
    (daily, "erase_forgotten"),
    (daily, "join_days"),
    (versions, "save_ranker"),
    (Deployment, "update_state"),
    (tidy, "remove_tree"),
]
DAMAGED = ["state.json", "policies.json", "catalogues/*", "logs/*/log.parquet", "models/LIVE/state.json"]
DAMAGED += ["models/LIVE/trained/state.json", "forgotten/*/*.parquet", "servers/*"]
USERS = 8
WATCHED = 0  # the item whose price the catalogue keeps raising
STORED = 1  # and the one whose price the store does


@cache
def day_log(day):
    """`client_id` has the users' ids too, on other people's pages. An old price of the watched item is logged."""
    number = pl.col("page").str.split("-").list.last().cast(int)
    return log_of(day % 3, 40).with_columns(
        pl.col("time").dt.offset_by(f"{day - day % 3}d"),
        page=pl.format("d{}-{}", day, number),
        user=(number + 1).cast(str),
        client_id=(number + 1) % USERS + 1,
    )


def write(place, day, log):
    write_day(place, day, log, orders_of(log).drop("order_id"))  # ids would have each night read all the orders


def without_training(night, held_out, options, scratch):
    """Other weights for other days, and the same for the same."""
    base = with_config(night.base, night.base.config.model_copy(update={"rank": night.config.rank}))
    key = next(key for key in base.training.weights if key.endswith("bias"))
    step = 1e-3 * sum(clock.day_number(day) % 97 + len(part) for day, part in night.plan.parts.items())
    ranker = replace(
        base, training=replace(base.training, weights=base.training.weights | {key: base.training.weights[key] + step})
    )
    use_catalogue(ranker, read_newer_catalogue(ranker, night.items))
    return ranker


def weights_of(ranker):
    return sum(float(weight.sum()) for weight in ranker.training.weights.values())


class Shop(RuleBasedStateMachine):
    def __init__(self, first, is_real):
        super().__init__()
        self.stack = ExitStack()
        self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.place = shutil.copytree(first / "shop", self.folder / "shop")
        self.deployment = Deployment(self.place)
        self.models = [first / "model", first / "other"]
        self.judged = {weights_of(sr.load(model).internal) for model in self.models}
        self.set_time = self.stack.enter_context(clock.simulated(self.folder / "clock"))
        self.stack.enter_context(patch.object(tidy, "ROLLBACKS", 1))
        judge = gate.judge if is_real else lambda *_: []

        def noting(deployment, new, live, held_out, workers):
            if held_out:
                self.judged.add(weights_of(new))
            return judge(deployment, new, live, held_out, workers)

        self.stack.enter_context(patch.object(gate, "judge", noting))
        if not is_real:
            self.stack.enter_context(patch.object(promotion, "train_candidate", without_training))
            self.stack.enter_context(patch.object(versions, "_exported", lambda _, trained: trained))
            self.stack.enter_context(patch.object(daily, "write_reports"))
        self.is_real = is_real
        self.next_day = 5
        self.broken = set()
        self.good = set()
        self.forgotten = set()
        self.recalled = {}  # items, by the policy that holds
        self.prices = {WATCHED: 5.25, STORED: None}
        self.offered_price = 5.25
        self.checked_live = None
        self.config = yaml.safe_load((self.place / "config.yaml").read_text())
        self.config["data"] = {"items": str(self.folder / "items.parquet")}
        self.write_catalogue(1)
        self.write_config(self.config)
        self.set_time(tiny.START + 6.1 * 86_400)

    def teardown(self):
        self.stack.close()

    def write_catalogue(self, factor):
        price = pl.when(item=WATCHED).then(self.offered_price).otherwise(5.25 + pl.col("item"))
        tiny.catalogue().with_columns(price=factor * price).write_parquet(self.folder / "items.parquet")
        self.is_catalogue_sound = factor == 1

    def write_config(self, raw):
        (self.place / "config.yaml").write_text(yaml.safe_dump(raw, sort_keys=False))

    def night(self):
        """Guarantees 2 and 6."""
        result = sr.daily(self.place)
        if self.is_catalogue_sound and not any("config" in refusal for refusal in result["refused"]):
            self.prices[WATCHED] = self.offered_price
        state = self.deployment.state()
        learned = state.learned_days(state.live)
        undone = {day for day in self.good if state.days[name(day)].decision == "rolled back"}
        assert all(state.days[name(day)].is_good for day in self.good - undone)
        assert all(state.days[name(day)].problem and name(day) not in learned for day in self.broken)
        if result["outcome"] == "promoted":
            assert {name(day) for day in self.good - undone} <= learned.keys()
        for day in self.good:
            logged = pl.read_parquet(self.place / "served" / name(day) / "pages.parquet", columns=["user"])
            assert set(logged["user"]) == set(day_log(day)["user"]) - self.forgotten

    def add_day(self, log=None):
        day = self.next_day
        self.next_day += 1
        write(self.place, day, day_log(day) if log is None else log)
        self.set_time(tiny.START + (day + 2.1) * 86_400)
        return day

    @rule()
    def good_day(self):
        self.good.add(self.add_day())
        self.night()

    @rule(is_unreadable=st.booleans())
    def broken_day(self, is_unreadable):
        self.broken.add(day := self.add_day(day_log(self.next_day).with_columns(pl.col("price") * 100)))
        if is_unreadable:
            (self.place / "served" / name(day) / "pages.parquet").write_bytes(b"PAR1" + bytes(1_000))
        self.night()

    @precondition(lambda self: self.broken)
    @rule()
    def repair(self):
        self.broken.remove(day := min(self.broken))
        self.good.add(day)
        write(self.place, day, day_log(day))
        self.night()

    @rule(pattern=st.sampled_from(DAMAGED), deletes=st.booleans())
    def damage(self, pattern, deletes):
        state = self.deployment.state()
        forms = [self.place / "models" / state.live / form / "state.json" for form in ("", "trained")]
        if "LIVE" in pattern and not all(file.exists() and file.stat().st_size > 10 for file in forms):
            return  # with both forms gone, a deployment's only version is lost
        for file in sorted(self.place.glob(pattern.replace("LIVE", state.live)))[-1:]:
            file.unlink() if deletes else file.write_bytes(file.read_bytes()[:7])
        self.night()

    @rule(
        edit=st.sampled_from(
            [{"train": {"epoch": 3}}, {"labels": "click"}, {"columns": {"page": "p", "item": "sku"}}, {}]
        )
    )
    def edit_config(self, edit):
        self.write_config(self.config | edit)

    @rule(weights=st.lists(st.integers(1, 4), min_size=1, max_size=4, unique=True))
    def change_a_setting_and_change_it_back(self, weights):
        for weight in [*weights, weights[0]]:
            self.config["rank"] = {"value": {"gmv": weight}}
            self.write_config(self.config)
            self.night()

    @rule(item=st.integers(2, 5), arm=st.sampled_from(["live", "upstream", "mistyped", "margin", "unreadable"]))
    def edit_policy(self, item, arm):
        if arm == "unreadable":
            self.start_a_server()  # which accepts the edit before this one
            (self.place / "policy.yaml").write_text("rules: [")
            return
        self.recalled = {item}
        defined = {"live": {"model": self.deployment.state().live}, "margin": {"value": {"order": 1}}}.get(
            arm, {"model": arm}
        )
        policy = {"rules": [{"column": "item", "exclude": [item]}], "arms": {"other": defined | {"share": 0.5}}}
        (self.place / "policy.yaml").write_text(json.dumps(policy))

    @rule(factor=st.sampled_from([1, 1, 100]))
    def new_catalogue(self, factor):
        self.offered_price += factor == 1
        self.write_catalogue(factor)

    @rule()
    def write_to_the_store(self):
        self.prices[STORED] = (self.prices[STORED] or 7) + 1
        sr.push(self.place, items=pl.DataFrame({"item": [STORED], "price": [self.prices[STORED]]}))

    @rule(model=st.integers(0, 1), challenger=st.booleans())
    def deploy(self, model, challenger):
        sr.deploy(self.models[model], self.place, challenger=challenger)

    @rule()
    def rollback(self):
        with suppress(ConfigError):  # there is no earlier version
            sr.rollback(self.place)

    @rule(user=st.integers(1, USERS))
    def forget(self, user):
        service = Service(Settings(str(self.place)))
        service.forget(str(user))
        service.stop()
        self.forgotten.add(str(user))
        self.night()

    @rule(step=st.sampled_from(KILLED_AFTER))
    def kill(self, step):
        def then_die(*arguments, **options):
            done(*arguments, **options)
            raise KeyboardInterrupt

        self.good.add(self.add_day())
        done = getattr(*step)
        with patch.object(*step, then_die), suppress(KeyboardInterrupt):
            sr.daily(self.place)
        self.the_live_version_opens_and_was_judged()
        self.night()

    @rule()
    def clock_jump(self):
        now = clock.now()
        self.set_time(now + 365 * 86_400)
        self.night()
        self.set_time(now)

    @rule()
    def start_a_server(self):
        """Guarantees 4 and 5."""
        service = Service(Settings(str(self.place)))
        for arm in service.arms.shares:
            request = {"arm": arm, "items": [{"item": item} for item in range(6)]}
            answer = service.reply(json.dumps(request).encode()).answer
            prices = dict(zip((entry["item"] for entry in answer.items), answer.money["price"], strict=True))
            assert prices.keys() == set(range(6)) - set(self.recalled)
            assert self.prices[WATCHED] <= prices[WATCHED] <= self.offered_price
            assert prices[STORED] == (self.prices[STORED] or 6.25)
            self.prices[WATCHED] = prices[WATCHED]
        service.beat()

    @invariant()
    def the_live_version_opens_and_was_judged(self):
        """Guarantees 1 and 3."""
        state = self.deployment.state()
        named = {arm.own_model for arm in policy_in_force(self.deployment, state).policy.arms.values()} - {None}
        assert all(is_model(self.place / "models" / version) for version in (state.live, *named))
        if state.live != self.checked_live:
            live = self.deployment.open_version(state.live)
            with suppress(ModelError):  # a damaged trained form is passed over
                live = self.deployment.open_version(state.live, trained=True)
            assert not live.training or weights_of(live) in self.judged
            self.checked_live = state.live


def first_deployment(folder, set_clock):
    roles = {role: role for role in ("page", "item", "position", "user", "time", "price")}
    items = tiny.catalogue().with_columns(price=5.25 + pl.col("item"))
    for seed, model in enumerate(("model", "other")):
        config = tiny.config(f"columns={roles}", "model={width: 8, heads: 2}", f"train.seed={seed}")
        sr.train(config, tiny.log(), items=items).save(folder / model)
    set_clock(5)
    sr.deploy(folder / "model", folder / "shop")
    return folder


def run(first, is_real, sequences, steps):
    options = {"suppress_health_check": list(HealthCheck), "phases": [Phase.generate]}
    run_state_machine_as_test(
        lambda: Shop(first, is_real), settings=settings(max_examples=sequences, stateful_step_count=steps, **options)
    )


@pytest.mark.slow
def test_the_guarantees_hold(tmp_path, set_clock):
    with patch.object(versions, "_exported", lambda _, trained: trained):
        first = first_deployment(tmp_path, set_clock)
    run(first, is_real=False, sequences=int(os.environ.get("SEQUENCES", 4)), steps=30)


@pytest.mark.slow
def test_the_guarantees_hold_with_nothing_stood_in_for(tmp_path, set_clock, real_tracing):
    shop = Shop(first_deployment(tmp_path, set_clock), is_real=True)
    steps = [
        shop.good_day,
        lambda: shop.edit_policy(3, "live"),
        lambda: shop.new_catalogue(1),
        lambda: shop.broken_day(True),
    ]
    steps += [lambda: shop.kill(KILLED_AFTER[2]), shop.rollback, lambda: shop.forget(2), shop.repair]
    steps += [lambda: shop.damage("models/LIVE/state.json", False), shop.good_day]
    with shop.stack:
        for step in steps:
            step()
            shop.start_a_server()
            shop.the_live_version_opens_and_was_judged()
