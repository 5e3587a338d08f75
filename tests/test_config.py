import pytest

import slaterank as sr
from tests import tiny

BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 8)}]\n" for n in range(1, 12)
)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.widht=8", "Did you mean 'width'"),
        ("lables=[click]", "Did you mean 'labels'"),
        ("groups.user.age.kind=nmber", "Did you mean 'number'"),
        ("groups.user.country.dimm=4", "Did you mean 'dim'"),
        ("model.tokens={itme: 2}", "Did you mean 'item'"),
        ("rank.value={ordr: 1}", "Did you mean 'order'"),
        ("model.width=15", "multiple of heads"),
        ("groups.@mine={x: number}", "starts with @"),
        ("groups.user.click=number", "not known before a page is shown"),
        ("groups.user.price=number", "in two groups"),
        ("train.order=time", "needs columns.time"),
        ("train.epochs=many", "train.epochs.*'many'"),
        ("train.epochs", "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(sr.SlaterankError, match=message):
        tiny.config(override)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (tiny.CONFIG + "labels: [click]", "appears twice"),
        (tiny.CONFIG.replace("  user:", "\tuser:"), "cannot be read as YAML"),
        ("[" * 5_000, "over the limit|maximum nesting"),
        (BOMB, "over the limit"),
        ("#" * 2_000_000, "over the limit"),
        ("!!python/object/apply:print [1]", "cannot be read as YAML"),
        ("", "must be a mapping"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(sr.SlaterankError, match=f"(?s)c.yaml.*({message})"):
        sr.Config.load(tmp_path / "c.yaml")


def test_a_config_made_in_python_raises_our_own_error():
    with pytest.raises(sr.SlaterankError, match=r"columns\.item"):
        sr.Config(columns={"page": "page"}, labels=["click"], groups={"g": {"x": "number"}})


def test_a_config_saved_on_windows_is_the_same_and_its_paths_are_its_own(tmp_path):
    (tmp_path / "c.yaml").write_bytes(("\ufeff" + tiny.CONFIG + "rank:\n").replace("\n", " \r\n").encode())
    assert sr.Config.load(tmp_path / "c.yaml") == tiny.config()
    assert sr.Config.load(tmp_path / "c.yaml", ["data.train=log.csv"]).data.train == tmp_path / "log.csv"
