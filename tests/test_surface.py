"""The public surface. A line that is taken from surface.txt needs an upgrade step in the changelog."""

import inspect
import re
from pathlib import Path

import typer.main
from fastapi.testclient import TestClient

import slaterank as sr
import slaterank.nn
from slaterank.cli import commands
from slaterank.model.request import RankRequest
from slaterank.serving.app import create_app
from slaterank.serving.settings import Settings
from tests import tiny

ROOT = Path(__file__).parents[1]


def signature(name, function):
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values() if p.name != "self"
    ]
    return f"python {name}{inspect.Signature(parameters)}"


def surface(folder):
    for module in (sr, slaterank.nn):
        for name in module.__all__:
            member = getattr(module, name)
            takes_arguments = inspect.isfunction(member) or module is slaterank.nn
            yield signature(f"{module.__name__}.{name}", member) if takes_arguments else f"python slaterank.{name}"
            if module is slaterank.nn:
                yield signature(f"{module.__name__}.{name}.forward", member.forward)
    for method in (
        sr.Config.load,
        sr.Model.predict,
        sr.Model.rank,
        sr.Model.save,
        slaterank.nn.PageDecoder.step,
        slaterank.nn.PageDecoder.empty_cache,
    ):
        yield signature(method.__qualname__, method)
    yield from (f"command {parameter.opts[0]}" for parameter in typer.main.get_command(commands.app).params)
    for name, command in typer.main.get_command(commands.app).commands.items():
        yield from (f"command {name} {parameter.opts[0]}" for parameter in command.params)
    schema = sr.Config.model_json_schema()
    for section, fields in {"Config": schema, **schema["$defs"]}.items():
        for key, field in fields["properties"].items():
            choices = field.get("enum") or field.get("items", {}).get("enum") or [""]
            yield from (f"config {section}.{key} {choice}".strip() for choice in choices)
    app = create_app(Settings(folder))
    yield from (f"route {method} {route.path}" for route in app.routes for method in route.methods)
    yield from (f"request {name}" for name in RankRequest.model_fields)
    client = TestClient(app)
    rules = [{"column": "absent", "exclude": [1]}]
    answer = client.post("/rank", json={"items": [{"item": 1}], "rules": rules, "explain": True}).json()
    yield from (f"answer {name}" for name in answer)
    yield from (f"answer items.{name}" for name in answer["items"][0])
    yield from (
        f"metric {name}" for name in re.findall(r"# TYPE (\w+) (?:counter|histogram)", client.get("/metrics").text)
    )


def is_kept(line, offered):
    """A signature may have gained keyword-only parameters."""
    return line in offered or any(
        other.startswith(line.removesuffix(")") + (", " if "*" in line else ", *, ")) for other in offered
    )


def test_the_surface_is_as_pinned(folder):
    offered = set(surface(folder))
    pinned = (ROOT / "tests/surface.txt").read_text().splitlines()
    assert [line for line in pinned if not is_kept(line, offered)] == []
    assert sorted(offered - set(pinned)) == []


def test_the_docs_name_every_config_key_and_flag():
    docs = "".join(path.read_text() for path in (ROOT / "docs").rglob("*.md"))
    names = re.findall(r"^config \w+\.(\w+)|^command \w+ (--.+)", (ROOT / "tests/surface.txt").read_text(), re.M)
    assert [key or flag for key, flag in names if not re.search(rf"`(\w+\.)*{key}[`:]" if key else flag, docs)] == []


def test_importing_brings_no_torch_and_changes_nothing():
    script = "import sys, logging, slaterank.cli; print('torch' in sys.modules, logging.getLogger().handlers)"
    assert tiny.python("-c", script).stdout.strip() == "False []"
