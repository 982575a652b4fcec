"""A real model's first gradient in f32, from transformers and PEFT, for tests/cli/precision.rs.

    python tests/real_gradient.py MODEL SQUAD.json.gz FOLDER

The folder gets a fresh `adapter`, the `ids.json` of eight queries and then of their positives and negatives, and the
`gradient.safetensors` of their loss.
"""

import gzip
import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

QUERIES, TOKENS = 8, 48

name, squad, folder = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
articles = [article["paragraphs"] for article in json.loads(gzip.decompress(squad.read_bytes()))["data"][:QUERIES]]
texts = [paragraphs[0]["qas"][0]["question"] for paragraphs in articles]
texts += [paragraphs[n]["context"] for n in (0, 1) for paragraphs in articles]
ids = [row[:TOKENS] for row in AutoTokenizer.from_pretrained(name)([text.strip() for text in texts])["input_ids"]]
(folder / "ids.json").write_text(json.dumps(ids))

torch.manual_seed(0)
lora = LoraConfig(r=16, lora_alpha=32, target_modules=["q_proj", "v_proj"], task_type="FEATURE_EXTRACTION")
model = get_peft_model(AutoModel.from_pretrained(name, dtype=torch.float32), lora)
model.save_pretrained(folder / "adapter")
last = torch.stack([model(input_ids=torch.tensor([row])).last_hidden_state[0, -1] for row in ids])
vectors = functional.normalize(last, dim=-1)
functional.cross_entropy(vectors[:QUERIES] @ vectors[QUERIES:].T / 0.05, torch.arange(QUERIES)).backward()
gradient = {key.replace(".default", ""): value.grad for key, value in model.named_parameters() if value.requires_grad}
save_file(gradient, folder / "gradient.safetensors")
