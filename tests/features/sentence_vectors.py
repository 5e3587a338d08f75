"""Text models with different pooling, and sentence-transformers' own vectors for them.

That library needs another version of `tokenizers`, so run this file in an environment of its own to write them again.
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import save_file

BASE = "sentence-transformers/all-MiniLM-L6-v2"
VECTORS = Path(__file__).with_suffix(".npy")
TEXTS = ["red kettle", "A warm wool hat for long winter walks. " * 20]
VARIANTS = {
    "mean": {},
    "cls, with a prompt": {"pooling": {"pooling_mode": "cls"}, "prompt": "product: "},
    "max and Dense, with ReLU": {"pooling": {"pooling_mode_max_tokens": True}, "dense": True, "hidden_act": "relu"},
}


def write_variant(folder, pooling=None, prompt=None, dense=False, hidden_act="gelu"):
    def write(name, content):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))

    for name in ("tokenizer.json", "tokenizer_config.json", "sentence_bert_config.json"):
        shutil.copy(hf_hub_download(BASE, name), folder)
    (folder / "model.safetensors").symlink_to(hf_hub_download(BASE, "model.safetensors"))
    write(
        "config.json", json.loads(Path(hf_hub_download(BASE, "config.json")).read_text()) | {"hidden_act": hidden_act}
    )
    write("1_Pooling/config.json", {"word_embedding_dimension": 384} | (pooling or {"pooling_mode_mean_tokens": True}))
    if prompt:
        write("config_sentence_transformers.json", {"prompts": {"document": prompt}})
    modules = {"Transformer": "", "Pooling": "1_Pooling"}
    if dense:
        modules["Dense"] = "2_Dense"
        activation = "torch.nn.modules.activation.Tanh"
        write("2_Dense/config.json", {"in_features": 384, "out_features": 384, "activation_function": activation})
        powers = (np.arange(385 * 384) ** 1.5).astype(np.float32)  # a float32 power differs between processors
        weights = np.sin(powers % 7).reshape(385, 384) / 20
        save_file({"linear.weight": weights[1:], "linear.bias": weights[0]}, folder / "2_Dense/model.safetensors")
    listed = enumerate(modules.items())
    prefix = "sentence_transformers.models"
    write("modules.json", [{"name": str(at), "path": path, "type": f"{prefix}.{kind}"} for at, (kind, path) in listed])
    return folder


if __name__ == "__main__":
    from sentence_transformers import SentenceTransformer

    vectors = []
    for options in VARIANTS.values():
        with tempfile.TemporaryDirectory() as folder:
            model = SentenceTransformer(str(write_variant(Path(folder), **options)))
            vectors.append(model.encode_document(TEXTS, normalize_embeddings=True))
    np.save(VECTORS, np.array(vectors, np.float16))
