"""The whole benchmark in one run: the card's ceilings, each kernel, and the commands beside sentence-transformers.

Needs torch, transformers, sentence-transformers and peft. Every trainer reads the same random model and triplets, and
speeds count real tokens after a warm-up. The peers' training times leave tokenising out, and ours include it.
"""

import argparse
import functools
import gc
import json
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules

ON_CARD = torch.cuda.is_available()
DEVICE = "cuda" if ON_CARD else "cpu"
DTYPE = torch.bfloat16 if ON_CARD or torch.cpu._is_avx512_bf16_supported() else torch.float32
BATCH, STEPS, TEXTS = (32, 24, 4096) if ON_CARD else (8, 4, 64)
PRECISIONS = ["bf16", "int8-backward", "int8"] if ON_CARD else ["bf16"]
COLUMNS = ["query", "positive", "negative"]

# Other jobs on the paper's shape: a label, the data, and flags.
VARIANTS = [
    ("English only", "english", []),
    ("Indic only", "indic", []),
    ("all seven projections", "mixed", ["--set", "targets=all"]),
    ("--memory 10", "mixed", ["--memory", "10"]),
    ("batch 1,024", "mixed", ["--batch", "1024", "--steps", "2"]),
]


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if ON_CARD:
        torch.cuda.synchronize()
    return time.perf_counter() - start


def sustained(call: Callable[[], object]) -> float:
    """Seconds a call, over half a second that follows as long a warm-up: a hot card is held back by its power."""
    calls = 1
    while (seconds := timed(lambda calls=calls: [call() is None for _ in range(calls)])) < 0.5:  # type: ignore[misc]
        calls *= 2
    return seconds / calls


def library_product(rows: int, cols: int, depth: int) -> float:
    x, w = (torch.rand(side, depth, device=DEVICE, dtype=DTYPE) * 0.2 - 0.1 for side in (rows, cols))
    return sustained(lambda: x @ w.T)


class Ours:
    def __init__(self, built: Path | None) -> None:
        self.built = built

    def run(self, program: str, *arguments: object) -> str:
        cargo = ["run", "--release"] if program == "kern-train" else ["bench", "--bench", program]
        command = [str(self.built / program)] if self.built else ["cargo", *cargo, "--quiet", "--"]
        done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, check=False)
        if done.returncode:
            raise SystemExit(done.stderr)
        return done.stdout

    def train(self, folder: Path, data: str, flags: Sequence[object]) -> tuple[float, float, float]:
        """Tokens a step, seconds a step, and the command's seconds outside its steps."""
        settings = {"--batch": BATCH, "--steps": STEPS} | dict(zip(map(str, flags[::2]), flags[1::2], strict=True))
        with tempfile.TemporaryDirectory() as out:
            settings |= {"--model": folder / "model", "--data": folder / f"{data}.jsonl", "--out": out}
            whole = timed(lambda: self.run("kern-train", *(word for pair in settings.items() for word in pair)))
            log = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
        warm = log[-(-len(log) // 4) :]
        tokens, seconds = (sum(step[key] for step in warm) / len(warm) for key in ["tokens", "seconds"])
        return tokens, seconds, whole - sum(step["seconds"] for step in log)

    def encode(self, folder: Path, texts: list[str], precision: str) -> float:
        """Seconds from file to file, less those of a file with one text, which are the loading."""

        def seconds(texts: list[str]) -> float:
            (folder / "texts.txt").write_text("\n".join(texts))
            flags = ["--out", folder / "vectors.npy", "--precision", precision, "--max-tokens", 256]
            return timed(lambda: self.run("kern-train", "encode", folder / "model", folder / "texts.txt", *flags))

        return seconds(texts) - seconds(texts[:1])


def load_peer(folder: Path) -> SentenceTransformer:
    body = modules.Transformer(str(folder / "model"), max_seq_length=256, model_kwargs={"dtype": DTYPE})
    mode = "mean" if is_encoder(folder) else "lasttoken"
    return SentenceTransformer(modules=[body, modules.Pooling(body.model.config.hidden_size, mode)], device=DEVICE)


def is_encoder(folder: Path) -> bool:
    return bool(json.loads((folder / "model/config.json").read_text())["model_type"] == "xlm-roberta")


def train_peer(model: SentenceTransformer, loss: torch.nn.Module, rows: list[dict[str, str]]) -> float:
    """Seconds for all of `rows`, the second time round, when every shape has been planned for."""
    adapters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(adapters, lr=2e-4, fused=True)
    batches = [
        [model.preprocess([row[column] for row in rows[first : first + BATCH]]) for column in COLUMNS]
        for first in range(0, len(rows), BATCH)
    ]

    def epoch() -> None:
        for batch in batches:
            moved = [{key: x.to(DEVICE) if torch.is_tensor(x) else x for key, x in side.items()} for side in batch]
            with torch.autocast(DEVICE, DTYPE, enabled=DTYPE != torch.float32):
                value = loss(moved, None)
            value.backward()
            torch.nn.utils.clip_grad_norm_(adapters, 1.0)
            optimiser.step()
            optimiser.zero_grad()

    return [timed(epoch) for _ in range(2)][1]


def report(job: str, rate: float, note: str = "") -> None:
    print(f"{job:52}{rate:12,.0f} tokens/s   {note}", flush=True)


def compare_kernels(ours: Ours, shape: str) -> None:
    source, target = (torch.rand(1 << 28 if ON_CARD else 1 << 26, device=DEVICE) for _ in range(2))
    gbs = 2 * source.nbytes / sustained(lambda: target.copy_(source)) / 1e9
    side = 8192 if ON_CARD else 2048
    tflops = 2 * side**3 / library_product(side, side, side) / 1e12
    print(f"PyTorch sustains {tflops:.3f} TFLOP/s in a product and {gbs:.0f} GB/s in a copy")
    for line in ours.run("kernels", "--shape", shape, "--tflops", tflops, "--gbs", gbs).splitlines():
        if product := re.search(r"(\d+)x(\d{3,})x(\d+) +([\d.]+)", line):
            theirs = 1e6 * library_product(*map(int, product.groups()[:3]))
            line += f"   {theirs / float(product[4]):.2f} times PyTorch's bare product"
        print(line, flush=True)


def compare_commands(ours: Ours, folder: Path) -> None:
    rows = [json.loads(line) for line in (folder / "mixed.jsonl").read_text().splitlines()]
    texts, rows = [row["positive"] for row in rows[:TEXTS]], rows[: BATCH * STEPS // 4]

    def words(texts: list[str]) -> int:
        return sum(len(text.split()) for text in texts)

    model = load_peer(folder)
    encode = functools.partial(model.encode, texts[: TEXTS // 4], batch_size=4 * BATCH)
    encoding = words(texts[: TEXTS // 4]) / [timed(encode) for _ in range(2)][1]
    targets = ["query", "value"] if is_encoder(folder) else ["q_proj", "v_proj"]
    model.add_adapter(LoraConfig(r=16, lora_alpha=32, target_modules=targets))
    model.train()
    tokens, training = words([row[column] for row in rows for column in COLUMNS]), {}
    kinds = {"cached": losses.CachedMultipleNegativesRankingLoss, "plain": losses.MultipleNegativesRankingLoss}
    for name, loss in kinds.items():
        try:
            training[name] = tokens / train_peer(model, loss(model), rows)
            report(f"sentence-transformers, training, {name} loss", training[name])
        except torch.OutOfMemoryError:
            print(f"sentence-transformers runs out of memory with the {name} loss")
    report("sentence-transformers, encode", encoding)
    del model, encode
    gc.collect()
    torch.cuda.empty_cache()

    for precision in PRECISIONS:
        per_step, seconds, outside = ours.train(folder, "mixed", ["--precision", precision])
        ratios = ", ".join(f"{per_step / seconds / rate:.2f} times {name}" for name, rate in training.items())
        note = f"{1e3 * seconds:.1f} ms a step, {outside:.1f} s outside them; {ratios}"
        report(f"kern-train, training, {precision}", per_step / seconds, note)
    texts *= max(1, round(10 * encoding / words(texts)))  # enough that the loading's noise does not matter
    for precision in PRECISIONS[::2]:
        rate = words(texts) / ours.encode(folder, texts, precision)
        report(f"kern-train, encode, {precision}", rate, f"{rate / encoding:.2f} times")


def main() -> None:
    parts = ["kernels", "profile", "commands", "variants"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["aya", "smol", "e5"] if ON_CARD else ["smol", "e5"])
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts if ON_CARD else parts[:3])
    parser.add_argument("--built", type=Path, help="a folder with kern-train, step and kernels, in place of cargo")
    args = parser.parse_args()
    ours = Ours(args.built)
    for shape in args.shapes:
        print(f"\n== {shape}", flush=True)
        if "kernels" in args.parts:
            compare_kernels(ours, shape)
        with tempfile.TemporaryDirectory() as name:
            brief = [] if "profile" in args.parts else ["--set", "steps=1"]
            profile = ours.run("step", "--shape", shape, "--workload", name, *brief)
            if "profile" in args.parts:
                print(profile, flush=True)
            if "commands" in args.parts:
                compare_commands(ours, Path(name))
            for label, data, flags in VARIANTS if "variants" in args.parts and shape == "aya" else []:
                tokens, seconds, _ = ours.train(Path(name), data, flags)
                report(f"kern-train, training, {label}", tokens / seconds, f"{1e3 * seconds:.1f} ms a step")


if __name__ == "__main__":
    main()
