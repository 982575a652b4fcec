"""Loads exports with sentence-transformers and PEFT, for tests/cli/export.rs.

    python tests/load_exports.py FOLDER...

Each folder holds the exports `merged`, `adapter` and `cut`, and `texts.txt`. It gets `loaded.json`: for each way of loading, the
token ids that reached the model and the f32 vectors that came out, for the texts as queries and then as documents.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from transformers import AutoModel


def encode(model: SentenceTransformer, texts: list[str]) -> dict[str, Any]:
    """Each role's texts go in one padded batch."""
    rows = model.encode_query(texts, output_value=None) + model.encode_document(texts, output_value=None)
    return {
        "ids": [row["input_ids"][row["attention_mask"].bool()].tolist() for row in rows],
        "vectors": torch.cat([row["sentence_embedding"] for row in rows]).tolist(),
    }


def load(folder: Path) -> dict[str, Any]:
    texts, adapter = (folder / "texts.txt").read_text(encoding="utf-8").splitlines(), folder / "adapter"
    out: dict[str, Any] = {}
    for form in ("cut", "adapter", "merged"):
        model = SentenceTransformer(str(folder / form), device="cpu", model_kwargs={"dtype": torch.float32})
        out[form] = encode(model, texts)
    cut: dict[str, Any] = {"truncate_dim": len(out["cut"]["vectors"]) // (2 * len(texts)), "normalize_embeddings": True}
    parts = [encode_as(texts, **cut).flatten().tolist() for encode_as in (model.encode_query, model.encode_document)]
    out["truncated"] = parts[0] + parts[1]

    # The merged folder's tokenizer and pooling, around other weights.
    base = AutoModel.from_pretrained(PeftConfig.from_pretrained(adapter).base_model_name_or_path, dtype=torch.float32)
    model[0].model = base
    out["base"] = encode(model, texts)
    model[0].model = PeftModel.from_pretrained(base, adapter)
    used, saved = get_peft_model_state_dict(model[0].model), load_file(adapter / "adapter_model.safetensors")
    torch.testing.assert_close(used, saved, rtol=0, atol=0)
    return out | {"peft": encode(model, texts)}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        Path(name, "loaded.json").write_text(json.dumps(load(Path(name))), encoding="utf-8")
