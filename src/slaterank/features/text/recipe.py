"""A sentence-transformers folder to the files that we store: its weights, and a recipe for its vectors."""

import json
import os
import re
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from slaterank.errors import ConfigError, ModelError
from slaterank.features.text.bert import ACTIVATIONS, FAMILIES
from slaterank.io.arrays import Arrays, arrays_of, arrays_to_bytes

WEIGHTS = "model.safetensors"
TOKENIZER = "tokenizer.json"
SETTINGS = "config.json"
RECIPE = "recipe.json"
DENSE = "dense.safetensors"
_MOST_TOKENS = 512
_OLDER_POOLING_KEYS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_OLDER_WEIGHT_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
_IS_E5 = re.compile(r"(^|[/-])e5-(small|base|large)(?!.*instruct)")  # their cards ask for prefixes; their files do not

Pooling = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


class Recipe(BaseModel):
    """The defaults are what a model without a recipe was run with."""

    is_assumed: bool = False  # and not read from the model's own files
    pooling: list[Pooling] = ["mean"]
    steps: list[Literal["Normalize", "Tanh", "Identity", "ReLU"]] = []  # a Dense module goes by its activation
    activation: str = "gelu"
    max_tokens: int = 128
    lower_case: bool = False
    query_prompt: str = ""
    document_prompt: str = ""


def extra(module: str) -> ModuleType:
    try:
        return import_module(module)
    except ImportError:
        raise ConfigError(
            'A text feature with `model` needs the `text` extra: pip install "tokenizers>=1,<2" huggingface_hub'
        ) from None


def fetch_files(name: str) -> dict[str, bytes]:
    """From a local folder, or else from Hugging Face."""
    source = _Source(name)
    settings = source.required(SETTINGS)
    recipe, dense = source.recipe(json.loads(settings))
    weights = {}
    for key, array in arrays_of(source.required(WEIGHTS)).items():
        if not key.startswith(("cls.", "lm_head.")):  # a language model's head
            weights[re.sub(r"LayerNorm\.(gamma|beta)$", lambda old: _OLDER_WEIGHT_NAMES[old[0]], key)] = array
    files = {SETTINGS: settings, TOKENIZER: source.required(TOKENIZER), WEIGHTS: arrays_to_bytes(weights)}
    return files | {RECIPE: recipe.model_dump_json().encode(), DENSE: arrays_to_bytes(dense)}


class _Source:
    def __init__(self, name: str) -> None:
        self._name = name

    def recipe(self, settings: dict[str, Any]) -> tuple[Recipe, Arrays]:
        self._check_architecture(settings)
        modules = self._json("modules.json", [])
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if modules and (kinds[:2] != ["Transformer", "Pooling"] or not {*kinds[2:]} <= {"Dense", "Normalize"}):
            raise self._refusal(f"has the modules {', '.join(kinds)}")
        pooling = self._json(f"{modules[1]['path'] if modules else '1_Pooling'}/config.json", {})
        older_modes: Any = [mode for key, mode in _OLDER_POOLING_KEYS.items() if pooling.get(f"pooling_mode_{key}")]
        modes = pooling.get("pooling_mode") or older_modes
        query_prompt, document_prompt = self._prompts(settings)
        if not pooling.get("include_prompt", True):
            raise self._refusal("leaves its prompt out of the pooling")

        steps = []
        dense: Arrays = {}
        for at, (module, kind) in enumerate(zip(modules[2:], kinds[2:], strict=True)):
            dense_config = self._json(f"{module['path']}/config.json", {}) if kind == "Dense" else {}
            if dense_config.get("use_residual"):
                raise self._refusal("has a Dense module with a residual")
            steps.append(
                dense_config.get("activation_function", "Tanh").rpartition(".")[2] if kind == "Dense" else kind
            )
            layer = arrays_of(self.required(f"{module['path']}/{WEIGHTS}")) if kind == "Dense" else {}
            dense |= {f"{at}.{key}": array for key, array in layer.items()}

        options = self._json("sentence_bert_config.json", {})
        length = options.get("max_seq_length") or self._json("tokenizer_config.json", {}).get("model_max_length")
        positions = settings["max_position_embeddings"] - (0 if settings["model_type"] == "bert" else 2)
        try:
            recipe = Recipe(
                pooling=[modes] if isinstance(modes, str) else modes or ["mean"],  # type: ignore[list-item]
                steps=steps,
                activation=settings.get("hidden_act", "gelu"),
                max_tokens=min(length or _MOST_TOKENS, positions, _MOST_TOKENS),
                lower_case=bool(options.get("do_lower_case")),
                query_prompt=query_prompt,
                document_prompt=document_prompt,
            )
        except ValidationError as error:
            raise self._refusal(f"uses {error.errors()[0]['input']}") from None
        return recipe, dense

    def required(self, file: str) -> bytes:
        if (data := self._read(file)) is None:
            raise ModelError(f"The text model '{self._name}' has no {file}. Name a Hugging Face model or its folder.")
        return data

    def _check_architecture(self, settings: dict[str, Any]) -> None:
        if settings.get("model_type") not in FAMILIES:
            raise self._refusal(f"is of type '{settings.get('model_type')}', and not {', '.join(FAMILIES)}")
        if any(name.endswith("ForSequenceClassification") for name in settings.get("architectures") or []):
            raise self._refusal("is a cross-encoder or a classifier, which scores texts and gives no vectors")
        if settings.get("hidden_act", "gelu") not in ACTIVATIONS:
            raise self._refusal(f"uses the activation '{settings['hidden_act']}'")
        if settings.get("position_embedding_type", "absolute") != "absolute":
            raise self._refusal(f"uses {settings['position_embedding_type']} positions")

    def _prompts(self, settings: dict[str, Any]) -> tuple[str, str]:
        options = self._json("config_sentence_transformers.json", {})
        prompts = {name: text for name, text in (options.get("prompts") or {}).items() if text}
        if not prompts and _IS_E5.search(f"{self._name} /{settings.get('_name_or_path', '')}".lower()):
            return "query: ", "passage: "
        default = prompts.get(options.get("default_prompt_name"), "")
        of_documents = (prompts[name] for name in ("document", "passage", "corpus") if name in prompts)
        return prompts.get("query", default), next(of_documents, default)

    def _refusal(self, cause: str) -> ConfigError:
        return ConfigError(
            f"The text model '{self._name}' {cause}. That is not supported."
            " Choose another, or give its vectors as a `vector` column."
        )

    def _json(self, file: str, default: Any) -> Any:
        data = self._read(file)
        return default if data is None else json.loads(data)

    def _read(self, file: str) -> bytes | None:
        if (folder := Path(self._name)).is_dir():
            return (folder / file).read_bytes() if (folder / file).is_file() else None
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # it is read at the import
        hub = extra("huggingface_hub")
        try:
            return Path(hub.hf_hub_download(self._name, file)).read_bytes()
        except hub.errors.LocalEntryNotFoundError:
            known = hub.try_to_load_from_cache(self._name, file)
            if known is not None:  # the cache knows that the model has no such file
                return None
            raise ModelError(
                f"The text model '{self._name}' is not in this machine's cache, and Hugging Face cannot be reached"
                " (or HF_HUB_OFFLINE is set). Download it where it can, and name its folder."
            ) from None
        except hub.errors.EntryNotFoundError:
            return None
        except Exception as error:  # the hub's client has errors of its own, and passes on those of its HTTP library
            raise ModelError(
                f"The text model '{self._name}' is no folder, and could not be downloaded: {error}"
            ) from None
