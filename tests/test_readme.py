"""The README's examples run, and its first command works from a wheel, outside the checkout."""

import json
import os
import re
import shlex
import shutil
import zipfile
from pathlib import Path

import pytest

from tests import tiny
from tests.serving.test_process import serving

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text("utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.S)


@pytest.mark.slow
def test_the_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, frame in {
        "log": tiny.log(),
        "next-day": tiny.log(50, seed=1),
        "candidates": tiny.log(5, seed=2),
        "items": tiny.catalogue(),
    }.items():
        frame.rename({"item": "item_id"}).write_parquet(f"{name}.parquet")
    lines = [
        shlex.split(line, comments=True) for block in blocks("sh") for line in block.replace("\\\n", "").splitlines()
    ]
    commands = [line[1:] for line in lines if line[0] == "slaterank"]
    (serve,) = (command for command in commands if command[0] == "serve")
    for command in (command for command in commands if command != serve):
        code, _, err = cli(*command)
        assert code == 0, err
    with serving(*serve[1:]) as (_, client):
        (curl,) = (line for line in lines if line[0] == "curl")
        assert len(client.post("/rank", json=json.loads(curl[-1])).json()["items"]) == 2
    (script,) = blocks("python")
    exec(script, names := {})
    assert names["pages"]["rank"].min() == 1


@pytest.mark.slow
def test_the_demo_runs_from_a_wheel_and_prints_what_the_readme_shows(tmp_path):
    shutil.copytree(ROOT / "src", tmp_path / "source/src", ignore=shutil.ignore_patterns("*.egg-info", "*.so"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    built = tiny.python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "source")
    assert built.returncode == 0, built.stderr
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    assert (tmp_path / "site/slaterank/py.typed").exists()
    for compiled, is_built in {
        "decoding/native": tiny.COMPILES_THE_SEARCH,
        "features/kernels": shutil.which("cc"),
    }.items():
        assert bool(list(tmp_path.glob(f"site/slaterank/{compiled}/*.so"))) == bool(is_built)
    done = tiny.python("-m", "slaterank", "demo", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert done.returncode == 0, done.stderr
    printed, shown = (
        re.search(r"^best trees +\S+ +\S+ +([\d.]+).*\nslaterank +([\d.]+) +([\d.]+) +([\d.]+)", text, re.M)
        for text in (done.stdout, README)
    )
    assert list(map(float, printed.groups())) == pytest.approx(list(map(float, shown.groups())), rel=0.02)
    assert (tmp_path / "slaterank-demo/report.html").exists()
    assert len((done.stdout + done.stderr).splitlines()) <= 40 and "Warning" not in done.stderr
