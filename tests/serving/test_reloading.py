import mmap

import polars as pl
import pytest

import slaterank as sr
from slaterank.serving import mapping, reloading
from slaterank.serving.reloading import FollowedModel
from slaterank.serving.settings import Settings
from tests import tiny
from tests.serving.test_routes import PAGE

ITEMS = tiny.as_text(tiny.catalogue())


def settled(followed):
    """A change is taken up once it has stood still for a poll."""
    assert followed.poll() is None
    return followed.poll()


def test_a_half_written_config_is_refused_and_a_whole_edit_changes_the_version(served):
    followed = FollowedModel(served, Settings(served))
    text = (served / "config.yaml").read_text()
    first = followed.ranker.version
    for end in (len(text) // 3, text.index("  rules:"), text.index("\ntrain:")):
        (served / "config.yaml").write_text(text[:end])
        assert settled(followed) == "failed" and followed.ranker.version == first
    (served / "config.yaml").write_text(text)
    tiny.with_rank(served, value={"click": 1})
    assert settled(followed) == "ok" and followed.ranker.version != first


@pytest.mark.parametrize("source", ["items/a.csv", "items", "items/*.csv"])
def test_a_catalogue_is_followed_in_any_form_and_refused_while_half_written(exported, tmp_path, source):
    (tmp_path / "items").mkdir()
    (file := tmp_path / "items/a.csv").write_text(text := ITEMS.write_csv())
    followed = FollowedModel(exported, Settings(exported, tmp_path / source))
    first = followed.ranker.version
    file.write_text(ITEMS[:10].write_csv())
    assert settled(followed) == "failed" and followed.ranker.version == first
    file.write_text(text.replace("b1", "b2"))
    assert settled(followed) == "ok" and followed.ranker.version != first


def test_a_large_catalogue_is_mapped_and_gives_the_same_pages(exported, tmp_path, monkeypatch):
    for module in (mapping, reloading):
        monkeypatch.setattr(module, "LARGE_BYTES", 1)
    mapped = []
    real = mmap.mmap
    monkeypatch.setattr(mmap, "mmap", lambda *given, **named: mapped.append(given) or real(*given, **named))
    ITEMS.with_columns(brand=pl.lit("b0")).write_csv(items := tmp_path / "items.csv")
    followed = FollowedModel(exported, Settings(exported, items, cache=tmp_path / "cache"))
    assert mapped and sr.Model(followed.ranker).rank(PAGE).equals(sr.load(exported, items).rank(PAGE))
