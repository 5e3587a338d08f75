import os
import shutil
import tracemalloc

import numpy as np
import polars as pl
import pytest
import safetensors.torch
from fastapi.testclient import TestClient

import slaterank as sr
from slaterank.features.text.pretrained import TextModel
from slaterank.features.text.terms import terms_of
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny
from tests.features.sentence_vectors import TEXTS, VARIANTS, VECTORS, write_variant

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
COLOURS = ["red", "blue", "green", "black", "white"]
THINGS = ["shoes", "jacket", "lamp", "table", "phone", "watch"]
ITEMS = pl.DataFrame({"title": [f"{colour} {thing}" for colour in COLOURS for thing in THINGS]}).with_row_index("item")


def searches(pages):
    rng = np.random.default_rng(0)
    rows = []
    for page in range(pages):
        items = rng.permutation(len(ITEMS))[:6].tolist()
        query = ITEMS["title"][items[rng.integers(6)]].split()[page % 2]
        rows += [{"page": page, "item": item, "query": query, "click": query in ITEMS["title"][item]} for item in items]
    return pl.DataFrame(rows)


def train(pages, spec):
    groups = {"query": {"query": spec}, "item": {"title": spec}}
    config = sr.Config(
        columns={"page": "page", "item": "item"},
        labels=["click"],
        groups=groups,
        model={"width": 16},
        train={"epochs": 3},
    )
    return sr.train(config, searches(pages), items=ITEMS)


@pytest.fixture(scope="module")
def searcher(tmp_path_factory):
    train(500, "text").save(folder := tmp_path_factory.mktemp("searcher"))
    return folder


@pytest.mark.parametrize(
    ("query", "titles"),
    [
        ("running sock", ["wool hat", "Running Socks", "steel pan"]),
        ("รองเท้าวิ่ง", ["เสื้อยืดสีดำ", "รองเท้าวิ่งผู้ชายลดราคา", "กระเป๋าหนัง"]),
        ("跑步鞋", ["黑色皮包", "男士跑步鞋新款", "无线耳机"]),
        ("dien thoai", ["Áo khoác nữ", "Điện thoại cũ", "Nồi cơm"]),
        ("headphnoes", ["wool hat", "headphones", "steel pan"]),
    ],
)
def test_new_items_are_matched_in_any_script_and_files_python_and_http_agree(cli, searcher, tmp_path, query, titles):
    items = pl.DataFrame({"item": list("abc"), "title": titles})
    page = pl.DataFrame({"page": 0, "query": query, "item": list("abc")})
    items.write_csv(tmp_path / "items.csv")
    page.write_csv(tmp_path / "page.csv")
    cli("rank", searcher, tmp_path / "page.csv", "--items", tmp_path / "items.csv", "--out", tmp_path / "out.parquet")
    ranked = sr.load(searcher).rank(page.join(items, "item"))
    answer = TestClient(create_app(Settings(searcher))).post(
        "/rank", json={"context": {"query": query}, "items": items.to_dicts()}
    )
    assert ranked["item"][0] == "b"
    for other in (pl.read_parquet(tmp_path / "out.parquet"), pl.DataFrame(answer.json()["items"])):
        assert other["item"].equals(ranked["item"]) and other["value"].to_list() == pytest.approx(
            ranked["value"].to_list(), abs=1e-5
        )


def test_bm25_prefers_the_rare_word_and_the_short_title(searcher):
    model = sr.load(searcher)
    titles = ["lamp red", "lamp blue", "kettle blue", "lamp red with a very long list of other words"]
    items = [{"item": f"new{at}", "title": title} for at, title in enumerate([*titles, "nothing"])]
    field = next(field for field in model.internal.encoder.layout.fields if field.group == "@matches")
    both, common, rare, long, none = tiny.encode(model, items, query="red lamp kettle").inputs.dense[:, field.start]
    assert both > long > none == 0 and rare > common


@pytest.fixture(scope="module")
def minilm():
    try:
        return TextModel.fetch(MINILM)
    except sr.SlaterankError as error:
        pytest.skip(f"MiniLM cannot be had here: {error}")


def test_minilm_gives_the_similarities_of_its_own_documentation(minilm):
    texts = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
    vectors = minilm.embed(texts, "text")
    assert (vectors @ vectors.T / minilm.width)[[0, 0, 1], [1, 2, 2]] == pytest.approx(
        [0.6660, 0.1046, 0.1411], abs=1e-3
    )


@pytest.mark.slow
def test_an_exported_folder_holds_its_text_model_and_embeds_only_changed_rows(minilm, tmp_path, monkeypatch):
    (model := tiny.exported(train(100, {"kind": "text", "model": MINILM}))).save(tmp_path / "model")
    searches(3).write_parquet(tmp_path / "log.parquet")
    script = "import sys; sys.modules.update(torch=None, huggingface_hub=None); import slaterank as sr; "
    script += "print(sr.load('model').rank('log.parquet')['value'].sum())"
    done = tiny.python("-c", script, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert float(done.stdout) == pytest.approx(model.rank(searches(3))["value"].sum(), rel=1e-4), done.stderr

    embedded = []
    run = TextModel._run
    monkeypatch.setattr(TextModel, "_run", lambda own, texts, column: embedded.extend(texts) or run(own, texts, column))
    minilm._recent.clear()
    sr.load(tmp_path / "model", ITEMS.with_columns(pl.col("title").replace("red lamp", "pink lamp")))
    assert embedded == ["pink lamp"]
    shutil.rmtree(tmp_path / "model")  # it is large


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_models_vectors_are_those_of_sentence_transformers(minilm, tmp_path, variant):
    model = TextModel.fetch(str(write_variant(tmp_path, **VARIANTS[variant])))
    vectors = model.embed([model.recipe.document_prompt + text for text in TEXTS], "title") / model.width**0.5
    assert (vectors * np.load(VECTORS)[list(VARIANTS).index(variant)]).sum(axis=1).min() > 0.999


def test_older_names_and_bfloat16_load_and_a_cross_encoder_is_refused(minilm, tmp_path):
    weights = safetensors.torch.load_file(file := write_variant(tmp_path) / "model.safetensors")
    file.unlink()
    renamed = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): own
        for name, own in weights.items()
    }
    safetensors.torch.save_file({f"bert.{name}": own.bfloat16() for name, own in renamed.items()}, file)
    vectors = TextModel.fetch(str(tmp_path)).embed(TEXTS[:1], "title")
    assert (vectors * minilm.embed(TEXTS[:1], "title")).mean() > 0.999
    (config := tmp_path / "config.json").write_text(
        config.read_text().replace("BertModel", "BertForSequenceClassification")
    )
    with pytest.raises(sr.SlaterankError, match="cross-encoder"):
        TextModel.fetch(str(tmp_path))
    file.unlink()  # it is large


def test_offline_the_message_names_the_cause(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(sr.SlaterankError, match="cannot be reached"):
        TextModel.fetch("someone/not-cached")


@pytest.mark.parametrize(
    ("query", "title"),
    [
        ("kx-44", "KX44"),
        ("りんご", "リンゴ"),
        ("양말", "남성양말세트"),
        ("عسل", "عَسَل"),
        ("عسل", "عـسـل"),
        ("ارز", "أرز"),
        ("vela", "Vela™"),
    ],
)
def test_spellings_are_folded_but_not_for_a_stored_model(query, title):
    assert set(terms_of(query)) <= set(terms_of(title))
    assert not set(terms_of(query, folding=1)) <= set(terms_of(title, folding=1))


def test_the_cache_of_terms_is_bounded_in_bytes():
    rng = np.random.default_rng(0)
    tracemalloc.start()
    for _ in range(150):
        terms_of("".join(map(chr, rng.integers(0x4E00, 0x9FFF, 2_000))))
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert used < 25 << 20
