"""The tiny random models of make_fixtures.py. Their sizes end in the middle of a tile wherever the family permits."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer

Json = dict[str, Any]

DECODER: Json = {"vocab_size": 424, "num_hidden_layers": 2, "hidden_act": "silu", "max_position_embeddings": 512}
DECODER |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
ENCODER: Json = {"num_hidden_layers": 2, "hidden_act": "gelu", "intermediate_size": 96, "torch_dtype": "bfloat16"}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 48}

# Each config.json as it is written. llama's has the spelling of transformers 5, the others that of transformers 4.
# fmt: off
CONFIGS: dict[str, Json] = {
    "cohere2": DECODER | {
        "architectures": ["Cohere2ForCausalLM"], "torch_dtype": "bfloat16", "num_hidden_layers": 3,
        "hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 128, "layer_norm_eps": 1e-5, "rope_theta": 50000, "rope_scaling": None, "logit_scale": 1.0,
        "attention_bias": False, "use_qk_norm": False, "sliding_window": 27, "sliding_window_pattern": 2,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "llama": DECODER | {
        "architectures": ["LlamaModel"], "dtype": "float16", "transformers_version": "5.17.0",
        "hidden_size": 88, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": True, "mlp_bias": True,
        "rope_parameters": {"rope_type": "llama3", "rope_theta": 500000.0, **LLAMA3},
    },
    "mistral": DECODER | {
        "architectures": ["MistralForCausalLM"], "torch_dtype": "float32", "tie_word_embeddings": False,
        "hidden_size": 40, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 32, "rms_norm_eps": 1e-5, "rope_theta": 10000.0, "sliding_window": 13,
    },
    "qwen2": DECODER | {
        "architectures": ["Qwen2ForCausalLM"], "torch_dtype": "bfloat16", "tie_word_embeddings": True,
        "hidden_size": 96, "intermediate_size": 32, "num_attention_heads": 3, "num_key_value_heads": 1,
        "rms_norm_eps": 1e-6, "rope_theta": 1000000.0,
        "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1,
    },
    "qwen3": DECODER | {
        "architectures": ["Qwen3ForCausalLM"], "torch_dtype": "bfloat16", "tie_word_embeddings": True,
        "hidden_size": 56, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1,
        "head_dim": 64, "rms_norm_eps": 1e-6, "rope_theta": 1000000, "rope_scaling": None, "attention_bias": False,
        "use_sliding_window": False, "sliding_window": None, "max_window_layers": 2,
    },
    "bert": ENCODER | {
        "architectures": ["BertModel"], "vocab_size": 280, "hidden_size": 96, "num_attention_heads": 3,
        "layer_norm_eps": 1e-12, "max_position_embeddings": 160, "type_vocab_size": 2, "pad_token_id": 0,
    },
    "xlm-roberta": ENCODER | {
        "architectures": ["XLMRobertaForMaskedLM"], "vocab_size": 232, "hidden_size": 64, "num_attention_heads": 1,
        "layer_norm_eps": 1e-5, "max_position_embeddings": 142, "type_vocab_size": 1,
        "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2,
    },
}
# fmt: on


def write_json(path: Path, value: object) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, ensure_ascii=False, indent=1) + "\n", encoding="utf-8")


def random_weight(name: str, shape: torch.Size) -> torch.Tensor:
    """Large enough that every detail of a layer shows in the vectors, and exact in both bf16 and f16."""
    values = torch.randn(shape)
    if name.endswith("bias"):
        values *= 0.2
    elif len(shape) == 1:
        values = 1 + 0.2 * values
    elif "embed" in name:
        values *= 4 / shape[1] ** 0.5  # small enough that the context outweighs the pooled token itself
    else:
        values /= shape[1] ** 0.5
        if any(part in name for part in ("q_proj", "query")):
            values *= 1.5  # sharper attention
    return values.half().bfloat16()


def write_model(folder: Path, family: str, tokenizer: Tokenizer, tokenizer_config: Json) -> None:
    config = {"model_type": family, "transformers_version": "4.51.3"} | CONFIGS[family]
    assert tokenizer.get_vocab_size() < config["vocab_size"]
    write_json(folder / "config.json", config)
    model = getattr(transformers, config["architectures"][0])(transformers.AutoConfig.from_pretrained(folder))
    for name, weight in model.named_parameters():
        weight.data = random_weight(name, weight.shape)
    model.to(model.config.dtype).save_pretrained(folder, max_shard_size="1MB")
    (folder / "generation_config.json").unlink(missing_ok=True)
    write_json(folder / "config.json", config)  # save_pretrained respelt it
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | tokenizer_config)


def write_modules(folder: Path, width: int, pooling: str, max_tokens: int, prompts: dict[str, str]) -> None:
    """Makes a model folder a sentence-transformers folder, spelt as most on the hub are."""
    steps = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(steps)
    ]
    modes = {"pooling_mode_cls_token": pooling == "cls", "pooling_mode_mean_tokens": pooling == "mean"}
    write_json(folder / "modules.json", modules)
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": width, **modes})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": max_tokens, "do_lower_case": False})
    if prompts:
        write_json(folder / "config_sentence_transformers.json", {"prompts": prompts, "default_prompt_name": None})
