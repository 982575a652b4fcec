"""Writes tests/fixtures: tiny models, and what transformers, PEFT and sentence-transformers compute with them.

    python tests/make_fixtures.py [FAMILY...]

The one input is fixtures/triplets.jsonl (model-written). Every reference tensor comes from the f32 model.

The yardstick beside them is PyTorch's own bf16 error: |bf16 - f32| / |f32| over a named group, with the base in bf16
under autocast and the adapters in f32. Each is the root mean square over equally valid evaluations: eager and sdpa
attention and, for decoders, positions counted from each of STARTS. RoPE sees only distances, so the start changes the
rounding and leaves the f32 result alone. An error over a handful of numbers is mostly luck, so every group is large:
losses are kept for each query, and clipping is seen through AdamW's first moments, not through the gradients' norms.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from fixture_models import CONFIGS, Json, write_json, write_model, write_modules
from fixture_tokenizers import INDIC, byte_level, unigram, word_piece
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from tokenizers import Tokenizer
from torch import Tensor

Tensors = dict[str, Tensor]

os.chdir(Path(__file__).parent.parent)
ROOT = Path("tests/fixtures")  # relative, because PEFT records the base model's path
ROWS = [json.loads(line) for line in (ROOT / "triplets.jsonl").read_text(encoding="utf-8").splitlines()]
COLUMNS = ("query", "positive", "negative")
TEXTS = [row[column] for column in COLUMNS for row in ROWS]
MAX_TOKENS, BATCH, SCALE, LEARNING_RATE, CLIP = 140, 6, 20.0, 1e-2, 1.0
BATCHES = [ROWS[i : i + BATCH] for i in range(0, len(ROWS), BATCH)]
ATTENTIONS, STARTS = ("eager", "sdpa"), (0, 50, 100, 150)
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ENCODER_PROJECTIONS = ["query", "key", "value", "intermediate.dense", "output.dense"]  # the last names two
STAGES: dict[str, Json] = {
    "stage1": {"targets": ["q_proj", "v_proj"], "rank": 4, "warmup_steps": 1},
    "stage2": {"targets": ["o_proj", "up_proj", "down_proj"], "rank": 2, "warmup_steps": 0},
}
ENCODERS: dict[str, Json] = {
    "bert": {"pooling": "cls", "max_tokens": 100, "prompts": {}},
    "xlm-roberta": {"pooling": "mean", "max_tokens": 140, "prompts": {"query": "query: ", "document": "passage: "}},
}


class Subject:
    """One evaluation of a family's model in sentence-transformers."""

    def __init__(self, family: str, dtype: torch.dtype = torch.float32, attention: str = "sdpa", start: int = 0):
        folder, options = str(ROOT / family / "model"), {"dtype": dtype, "attn_implementation": attention}
        if family in ENCODERS:
            self.model = SentenceTransformer(folder, device="cpu", model_kwargs=options)
        else:
            body = modules.Transformer(folder, model_kwargs=options)
            pooling = modules.Pooling(body.model.config.hidden_size, pooling_mode="lasttoken")
            self.model = SentenceTransformer(modules=[body, pooling], device="cpu")
        self.family, self.start, self.body = family, start, self.model.eval()[0]
        self.autocast = torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16)
        # transformers swaps the pre-tokenizer of CohereTokenizerFast and of qwen2, so ids come from the file itself.
        self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.tokenizer.enable_truncation(self.model.max_seq_length if family in ENCODERS else MAX_TOKENS)

    def ids(self, row: Json, column: str) -> Tensor:
        prompt = self.model.prompts["query" if column == "query" else "document"] or ""
        return torch.tensor(self.tokenizer.encode(prompt + row[column]).ids)

    def embed(self, rows: list[Json], column: str) -> Tensor:
        """Each text goes alone: padding would triple the work of a CPU's slow bf16 products."""
        vectors = []
        for row in rows:
            ids = self.ids(row, column)[None]
            features = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            if self.start:
                features["position_ids"] = self.start + torch.arange(ids.shape[1])[None]
            vectors.append(self.model(features)["sentence_embedding"])
        return torch.cat(vectors)

    def vectors(self) -> Tensor:
        with torch.no_grad(), self.autocast:
            pooled = torch.cat([self.embed(ROWS, column) for column in COLUMNS])
        return torch.nn.functional.normalize(pooled.float())

    def backward(self, rows: list[Json]) -> Tensor:
        """Back-propagates the library's loss, and returns each query's share of it."""
        criterion = losses.MultipleNegativesRankingLoss(self.model, scale=SCALE)
        with self.autocast:
            vectors = [self.embed(rows, column) for column in COLUMNS]
            loss = criterion.compute_loss_from_embeddings(vectors, None)
            scores = SCALE * criterion.similarity_fct(vectors[0], torch.cat(vectors[1:]))
            shares = torch.nn.functional.cross_entropy(scores, torch.arange(len(rows)), reduction="none")
        assert torch.isclose(shares.mean(), loss.float(), rtol=max(1e-5, 2 * torch.finfo(scores.dtype).eps))
        loss.backward()
        return shares.detach()

    @contextmanager
    def adapter(self, name: str) -> Iterator[Any]:
        """Attaches an adapter, in f32, and merges it at the end: added in f32 and rounded once."""
        self.body.model = PeftModel.from_pretrained(self.body.model, ROOT / self.family / name, is_trainable=True)
        yield self.body.model
        self.body.model = self.body.model.merge_and_unload()


def write_adapter(family: str, name: str, targets: list[str], rank: int, b_scale: float) -> None:
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, task_type="FEATURE_EXTRACTION")
    model = get_peft_model(Subject(family).body.model, config)
    for key, weight in model.named_parameters():
        if "lora_B" in key and b_scale:
            torch.nn.init.normal_(weight, std=b_scale)
    model.peft_config["default"].target_modules = targets  # a set's order changes from run to run
    model.save_pretrained(ROOT / family / name)
    (ROOT / family / name / "README.md").unlink()


def gradients(subject: Subject) -> Tensors:
    with subject.adapter("adapter") as model:
        out = {"adapted_vectors": subject.vectors(), "losses": torch.cat([subject.backward(b) for b in BATCHES])}
        summed = {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}
        return out | {f"gradient.{name}": grad for name, grad in get_peft_model_state_dict(model, summed).items()}


def two_stages(subject: Subject) -> Tensors:
    out: Tensors = {}
    run_losses = []
    for stage, settings in STAGES.items():
        with subject.adapter(stage) as model:
            weights = [weight for weight in model.parameters() if weight.requires_grad]
            optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE, weight_decay=0.0)
            schedule = transformers.get_linear_schedule_with_warmup(optimizer, settings["warmup_steps"], len(BATCHES))
            for rows in BATCHES:
                run_losses.append(subject.backward(rows))
                assert torch.nn.utils.clip_grad_norm_(weights, CLIP) > CLIP
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            out |= {f"{stage}.{name}": weight for name, weight in get_peft_model_state_dict(model).items()}
            means = {name: optimizer.state[w]["exp_avg"] for name, w in model.named_parameters() if w.requires_grad}
            out |= {f"{stage}_means.{name}": mean for name, mean in get_peft_model_state_dict(model, means).items()}
    return out | {"run_losses": torch.cat(run_losses), "run_vectors": subject.vectors()}


def evaluate(family: str, *how: Any) -> Tensors:
    out = {"vectors": Subject(family, *how).vectors()} | gradients(Subject(family, *how))
    if (ROOT / family / "stage1").exists():
        out |= two_stages(Subject(family, *how))
    return out


def groups(family: str, results: Tensors) -> Tensors:
    """What errors are taken over: each tensor, all gradients together, and each stage's change and moments."""
    out = {name: value for name, value in results.items() if not name.startswith("stage")}
    out["gradient"] = torch.cat([value.flatten() for name, value in out.items() if name.startswith("gradient.")])
    for stage in STAGES if "run_losses" in results else ():
        start = load_file(ROOT / family / stage / "adapter_model.safetensors")
        out[stage] = torch.cat([(results[f"{stage}.{name}"] - value).flatten() for name, value in start.items()])
        out[f"{stage}_means"] = torch.cat([results[f"{stage}_means.{name}"].flatten() for name in start])
    return out


def error(got: Tensor, expected: Tensor) -> float:
    return float((got - expected).norm() / expected.norm())


def mistakes(family: str) -> dict[str, Callable[[Any], None]]:
    """Edits that make a transformers model compute what a plausible bug would."""
    model = Subject(family).body.model

    def window(change: int) -> Callable[[Any], None]:
        return lambda m: setattr(m.config, "sliding_window", m.config.sliding_window + change)

    def dropped(suffix: str) -> Callable[[Any], None]:
        def edit(m: Any) -> None:
            for name, weight in m.named_parameters():
                if name.endswith(suffix):
                    weight.data.fill_(0 if suffix.endswith("bias") else 1)

        return edit

    def other_rope_layout(m: Any) -> None:
        for name, weight in m.named_parameters():
            if any(part in name for part in ("q_proj", "k_proj", "q_norm", "k_norm")):
                halves = weight.data.unflatten(0, (-1, 2, m.layers[0].self_attn.head_dim // 2))
                weight.data = halves.transpose(1, 2).flatten(0, 2)

    def unscaled(m: Any) -> None:
        m.rotary_emb.inv_freq = m.rotary_emb.compute_default_rope_parameters(m.config)[0]

    # Without RoPE a key's bias cancels in the softmax, and nothing reads the pooler.
    names = [name for name, weight in model.named_parameters() if weight.ndim == 1]
    suffixes = {name.split(".0.")[-1] for name in names if ".1." not in name and ".2." not in name}
    out = {f"no {s}": dropped(s) for s in sorted(suffixes) if "self.key" not in s and "pooler" not in s}
    if family not in ENCODERS:
        out["other RoPE layout"] = other_rope_layout
    if getattr(model.config, "sliding_window", None):
        out |= {"window + 1": window(1), "window - 1": window(-1)}
    if family == "cohere2":  # a layer rotates when it has a window; its mask is chosen elsewhere
        out["RoPE on the full layer"] = lambda m: setattr(m.layers[1].self_attn, "sliding_window", MAX_TOKENS)
    if family == "llama":
        out["no llama3 scaling"] = unscaled
    return out


def write_inputs(family: str) -> Json:
    """Writes the model and its adapters, and returns the settings of the reference."""
    folder, loss = ROOT / family / "model", {"batch": BATCH, "temperature": 1 / SCALE}
    if family in ENCODERS:
        tokenizer, pad = (word_piece(TEXTS), "[PAD]") if family == "bert" else (unigram(TEXTS), "<pad>")
        write_model(folder, family, tokenizer, {"pad_token": pad})
        write_modules(folder, CONFIGS[family]["hidden_size"], **ENCODERS[family])
        write_adapter(family, "adapter", ENCODER_PROJECTIONS, 5, b_scale=0.05)
        return ENCODERS[family] | loss
    special = {"pad_token": "<PAD>", "unk_token": "<UNK>", "bos_token": "<BOS_TOKEN>", "eos_token": "<EOS_TOKEN>"}
    if family == "cohere2":
        template = "{{ bos_token }}{% for m in messages %}{{ m['role'] }}: {{ m['content'] }}<EOS_TOKEN>{% endfor %}"
        special |= {"tokenizer_class": "CohereTokenizerFast", "chat_template": template}
    write_model(folder, family, byte_level(TEXTS), special)
    write_adapter(family, "adapter", PROJECTIONS, 3 if family == "cohere2" else 5, b_scale=0.05)
    settings = {"pooling": "lasttoken", "max_tokens": MAX_TOKENS} | loss
    if family not in ("cohere2", "llama"):
        return settings
    for name, stage in STAGES.items():
        write_adapter(family, name, stage["targets"], stage["rank"], b_scale=0)
    return settings | {"learning_rate": LEARNING_RATE, "clip": CLIP, "steps": len(BATCHES), "stages": STAGES}


def write_family(family: str) -> None:
    shutil.rmtree(ROOT / family, ignore_errors=True)
    torch.manual_seed(0)
    settings = write_inputs(family)
    reference = evaluate(family)
    vectors, expected = reference["vectors"], groups(family, reference)
    if family in ENCODERS:  # the library's own tokenising, prompts and padding give the same
        model = Subject(family).model
        other = [model.encode_query(TEXTS[: len(ROWS)]), model.encode_document(TEXTS[len(ROWS) :])]
        assert error(torch.cat([torch.from_numpy(part) for part in other]), vectors) < 1e-5
    else:
        assert error(Subject(family, torch.float32, "eager", STARTS[-1]).vectors(), vectors) < 1e-4

    starts = (0,) if family in ENCODERS else STARTS
    runs = [groups(family, evaluate(family, torch.bfloat16, a, start)) for a in ATTENTIONS for start in starts]
    bf16 = {name: (sum(error(r[name], x) ** 2 for r in runs) / len(runs)) ** 0.5 for name, x in expected.items()}
    changes = {}
    for name, edit in mistakes(family).items():
        subject = Subject(family)
        edit(subject.body.model)
        changes[name] = error(subject.vectors(), vectors)
    if "run_vectors" in reference:
        changes["no training"] = error(vectors, reference["run_vectors"])
        assert changes["no training"] > 5 * bf16["run_vectors"]
    print(family, {k: round(v, 5) for k, v in bf16.items() if "." not in k}, flush=True)
    assert bf16["vectors"] < 0.015 and min(changes.values()) > 3 * bf16["vectors"], changes

    save_file(reference, ROOT / family / "reference.safetensors")
    write_json(ROOT / family / "reference.json", settings | {"bf16_error": bf16, "error_of_mistakes": changes})


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    tokenizer = byte_level(TEXTS)
    assert len(set(TEXTS)) == len(TEXTS) and all(text == text.strip() for text in TEXTS)
    assert {len(tokenizer.encode(text)) for text in TEXTS} >= {2, 28, 29, 63, 64, 65, 127, 128, 129, 150}
    lines = ",\n".join(json.dumps({"text": text, "ids": tokenizer.encode(text).ids}) for text in INDIC)
    (ROOT / "token_ids.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")
    for family in sys.argv[1:] or CONFIGS:
        write_family(family)


if __name__ == "__main__":
    main()
