"""The whole benchmark in one run: the card's ceilings, each kernel, and the commands beside sentence-transformers.

Needs torch, transformers, sentence-transformers and peft. Both sides read the same model and texts, on as many threads,
and speeds count real tokens after a warm-up. The peers' training times leave tokenising out, and ours include it.
"""

import argparse
import gc
import gzip
import json
import os
import random
import re
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig
from sentence_transformers import SentenceTransformer, util
from sentence_transformers.sentence_transformer import losses, modules

ON_CARD = torch.cuda.is_available()
DEVICE = "cuda" if ON_CARD else "cpu"
DTYPE = torch.bfloat16 if ON_CARD or torch.cpu._is_avx512_bf16_supported() else torch.float32
BATCH, STEPS, TEXTS = (32, 24, 4096) if ON_CARD else (8, 8, 128) if DTYPE == torch.bfloat16 else (8, 4, 32)
ROUNDS = 2
PRECISIONS = ["bf16", "int8-backward", "int8"] if ON_CARD or torch.cpu._is_vnni_supported() else ["bf16"]
SHAPES = ["aya", "llama1b", "mistral7b", "smol", "e5"]
PARTS = ["kernels", "profile", "commands", "variants"]
COLUMNS = ["query", "positive", "negative"]
MAX_TOKENS = 256
PASSAGES = 1_000_000
# Published models, and how many of a file's paragraphs each reads. Those of middling length are taken, so that the
# peer, which sorts texts into batches, pads about as much as on the whole file.
PUBLISHED = {"sentence-transformers/all-MiniLM-L6-v2": 256, "HuggingFaceTB/SmolLM2-135M": 32}

# Other jobs on a shape: the triplets (a file of the workload, or every text's length), flags, and KERN_ARCH.
VARIANTS: dict[str, list[tuple[str | int, str, str]]] = {
    "aya": [
        ("english", "", ""),
        ("indic", "", ""),
        ("mixed", "--set targets=all", ""),
        ("mixed", "--memory 10", ""),
        ("mixed", "--batch 4", ""),
        ("mixed", "--batch 1024 --steps 2", ""),
        (8, "", ""),
        (2048, "--batch 4 --max-tokens 2048", ""),
        ("mixed", "", "80"),
    ],
    "e5": [("mixed", "--batch 4096 --steps 2", "")],
}


def timed(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    if ON_CARD:
        torch.cuda.synchronize()
    return clock() - start


def race(theirs: Callable[[], object], ours: Callable[[], object], loading: Callable[[], object]) -> list[float]:
    """Seconds for a peer in this process, and for a command of ours less its loading. On one thread of a CPU, they run
    at once and count CPU time: pinned to one core, both then meet the same noise from a shared machine."""
    if ON_CARD or torch.get_num_threads() > 1:
        # The first process after a pause pays more for its memory, so loading warms our side up, and its best counts.
        seconds, least = timed(theirs), min(timed(loading) for _ in range(3))
        return [seconds, timed(ours) - least]
    of_children = partial(timed, clock=lambda: os.times().children_user + os.times().children_system)
    with ThreadPoolExecutor() as pool:
        own = pool.submit(lambda: of_children(ours) - of_children(loading))
        return [timed(theirs, time.process_time), own.result()]


def sustained(call: Callable[[], object]) -> float:
    """Seconds a call, over half a second that follows as long a warm-up: a hot card is held back by its power."""
    timed(call)  # The first one loads libraries, which alone can fill the time.
    calls = 1
    while (seconds := timed(lambda calls=calls: [call() is None for _ in range(calls)])) < 0.5:  # type: ignore[misc]
        calls *= 2
    return seconds / calls


def library_product(rows: int, cols: int, depth: int) -> float:
    x, w = (torch.rand(side, depth, device=DEVICE, dtype=DTYPE) * 0.2 - 0.1 for side in (rows, cols))
    return sustained(lambda: x @ w.T)


def build() -> dict[str, Path]:
    """Builds the programs beforehand, so that none of cargo's time counts as theirs."""
    targets = ["--bin", "kern-train", "--bench", "step", "--bench", "kernels"]
    command = ["cargo", "build", "--release", *targets, "--message-format", "json-render-diagnostics"]
    lines = subprocess.check_output(command, cwd=Path(__file__).parent, text=True).splitlines()
    return {
        line["target"]["name"]: Path(line["executable"]) for line in map(json.loads, lines) if line.get("executable")
    }


class Ours:
    def __init__(self, built: Path | None) -> None:
        self.programs = {path.name: path.absolute() for path in built.iterdir()} if built else build()

    def run(self, program: str, *arguments: object, arch: str = "") -> str:
        torch.cuda.empty_cache()  # A job plans for the memory that it finds free.
        env = os.environ | ({"KERN_ARCH": arch} if arch else {})
        env |= {} if ON_CARD else {"RAYON_NUM_THREADS": str(torch.get_num_threads())}
        command = [str(word) for word in (self.programs[program], *arguments)]
        done = subprocess.run(command, env=env, capture_output=True, encoding="utf-8", check=False)
        if done.returncode:
            raise SystemExit(f"{' '.join(command)} ended with {done.returncode}:\n{done.stderr}")
        return done.stdout

    def train(self, folder: Path, data: str | int, flags: str, arch: str = "") -> tuple[float, str]:
        """Tokens a second, and the times of a step and of the command outside its steps."""
        defaults = {"--batch": BATCH, "--steps": STEPS, "--model": folder / "model", "--data": folder / f"{data}.jsonl"}
        words = [word for pair in defaults.items() if pair[0] not in flags.split() for word in pair] + [*flags.split()]
        with tempfile.TemporaryDirectory() as out:
            whole = timed(lambda: self.run("kern-train", *words, "--out", out, "--device", DEVICE, arch=arch))
            log = [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]
        warm = log[-(-len(log) // 4) :]
        tokens, seconds = (sum(step[key] for step in warm) / len(warm) for key in ["tokens", "seconds"])
        outside = whole - sum(step["seconds"] for step in log)
        return tokens / seconds, f"{1e3 * seconds:.1f} ms a step, {outside:.1f} s outside them"


def load_peer(model: str) -> SentenceTransformer:
    body = modules.Transformer(model, max_seq_length=MAX_TOKENS, model_kwargs={"dtype": DTYPE})
    body.tokenizer.pad_token = body.tokenizer.pad_token or body.tokenizer.eos_token
    config = body.model.config
    mode = "mean" if config.model_type in ["bert", "xlm-roberta"] else "lasttoken"
    return SentenceTransformer(modules=[body, modules.Pooling(config.hidden_size, mode)], device=DEVICE)


def count_tokens(peer: SentenceTransformer, texts: list[str]) -> int:
    return sum(map(len, peer.tokenizer(texts, truncation=True, max_length=MAX_TOKENS)["input_ids"]))


def random_text(tokens: int) -> str:
    return " ".join(f"w{random.randrange(1, 32_768)}" for _ in range(tokens))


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
    print(f"{job:64}{rate:12,.0f} tokens/s   {note}", flush=True)


def compare_kernels(ours: Ours, shape: str) -> None:
    source, target = (torch.rand(1 << 28 if ON_CARD else 1 << 26, device=DEVICE) for _ in range(2))
    gbs = 2 * source.nbytes / sustained(lambda: target.copy_(source)) / 1e9
    side = 8192 if ON_CARD else 2048
    tflops = 2 * side**3 / library_product(side, side, side) / 1e12
    print(f"PyTorch sustains {tflops:.3f} TFLOP/s in a product and {gbs:.0f} GB/s in a copy")
    kinds: dict[str, tuple[list[str], str]] = {"bf16": ([], "")}
    if "int8" in PRECISIONS:
        kinds["INT8"] = (["--int8"], "")
    if ON_CARD:
        kinds["bf16 with KERN_ARCH=80"] = ([], "80")
    for kind, (flags, arch) in kinds.items():
        print(f"{kind}:")
        table = ours.run("kernels", "--shape", shape, "--tflops", tflops, "--gbs", gbs, *flags, arch=arch)
        for line in table.splitlines():
            # The frozen products; the adapters' own have fewer than 100 columns.
            if product := re.search(r"(\d+)x(\d{3,})x(\d+) +([\d.]+)", line):
                theirs = 1e6 * library_product(*map(int, product.groups()[:3]))
                line += f"   {theirs / float(product[4]):.2f} times PyTorch's bare product in {DTYPE}"
            print(line, flush=True)


def compare_training(ours: Ours, folder: Path, rows: list[dict[str, str]]) -> None:
    peer = load_peer(str(folder / "model"))
    peer.add_adapter(LoraConfig(r=16, lora_alpha=32, target_modules=["query", "value", "q_proj", "v_proj"]))
    peer.train()
    tokens, rates = count_tokens(peer, [row[column] for row in rows for column in COLUMNS]), {}
    kinds = {"cached": losses.CachedMultipleNegativesRankingLoss, "plain": losses.MultipleNegativesRankingLoss}
    for name, loss in kinds.items():
        try:
            rates[name] = tokens / train_peer(peer, loss(peer), rows)
            report(f"sentence-transformers, training, {name} loss", rates[name])
        except torch.OutOfMemoryError:
            print(f"sentence-transformers runs out of memory with the {name} loss")
    del peer
    gc.collect()
    for precision in PRECISIONS:
        rate, note = ours.train(folder, "mixed", f"--precision {precision}")
        ratios = "".join(f"; {rate / theirs:.2f} times {name}" for name, theirs in rates.items())
        report(f"kern-train, training, {precision}", rate, note + ratios)


def compare_retrieval(ours: Ours, model: str, pairs: list[tuple[str, str]], folder: Path) -> None:
    """Times encode on the passages, and eval on them and the queries. Ours run from file to file."""
    queries, passages = [query for query, _ in pairs], list(dict.fromkeys(passage for _, passage in pairs))
    peer, out = load_peer(model), folder / "vectors.npy"

    def with_batch(size: int) -> float:
        return min(timed(partial(peer.encode, passages, batch_size=size)) for _ in range(ROUNDS))

    # On a CPU, small batches pad less and stay in the cache, so the peer takes the size that suits it.
    batch = 128 if ON_CARD else min([4, 8, 16, 32], key=with_batch)
    print(f"sentence-transformers encodes {batch} passages at a time")
    encode = partial(peer.encode, passages, batch_size=batch)

    def evaluate() -> None:
        vectors = [peer.encode(queries, batch_size=max(batch, 32)), encode()]
        util.semantic_search(*(torch.tensor(side, device=DEVICE) for side in vectors), top_k=100)

    def write(name: str, rows: list[dict[str, str]]) -> Path:
        (folder / name).write_text("\n".join(map(json.dumps, rows)))
        return folder / name

    # A small model on a card reads the passages several times, so that the loading's noise does not matter.
    copies = 8 if ON_CARD and peer.get_embedding_dimension() < 1024 else 1
    load = ["encode", model, write("word.jsonl", [{"text": "word"}]), "--out", out]
    texts = write("texts.jsonl", [{"text": text} for text in passages * copies])
    task = write("task.jsonl", [{"query": query, "positive": passage} for query, passage in pairs])
    jobs: list[tuple[Callable[[], object], list[object], list[str], int]] = [
        (encode, ["encode", model, texts, "--out", out], passages, copies),
        (evaluate, ["eval", model, "--data", task], passages + queries, 1),
    ]
    for theirs, command, read, repeats in jobs:
        for precision in PRECISIONS[::2]:
            flags = ["--precision", precision, "--max-tokens", MAX_TOKENS, "--device", DEVICE]
            whole, loading = (partial(ours.run, "kern-train", *words, *flags) for words in (command, load))
            # The last round counts, when the peer has planned for every shape and our files are cached.
            seconds = [race(theirs, whole, loading) for _ in range(ROUNDS)][-1]
            peer_rate, rate = (count_tokens(peer, read) * n / t for n, t in zip([1, repeats], seconds, strict=True))
            note = f"in {seconds[1]:.1f} s; {rate / peer_rate:.2f} times sentence-transformers' {peer_rate:,.0f}"
            report(f"kern-train, {command[0]}, {precision}", rate, note)


def time_variants(ours: Ours, shape: str, folder: Path) -> None:
    for data, flags, arch in VARIANTS.get(shape, []):
        if isinstance(data, int):
            rows = ({column: random_text(data) for column in COLUMNS} for _ in range(BATCH * STEPS))
            (folder / f"{data}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        label = f"{data} tokens a text" if isinstance(data, int) else data
        report(f"training, {label} {flags}{arch and f'KERN_ARCH={arch}'}", *ours.train(folder, data, flags, arch))
    if shape == "e5":
        (folder / "corpus.txt").write_text("\n".join(random_text(12) for _ in range(PASSAGES)))
        seconds = timed(lambda: ours.run("kern-train", "search", folder / "model", folder / "corpus.txt", "w1 w2"))
        report(f"search, one query over {PASSAGES:,} passages", 12 * PASSAGES / seconds, f"{seconds:.1f} s in all")


def compare_shape(ours: Ours, shape: str, parts: list[str], folder: Path) -> None:
    if "kernels" in parts:
        compare_kernels(ours, shape)
    # This also writes the model and the triplets.
    if "profile" in parts:
        print(ours.run("step", "--shape", shape, "--workload", folder), flush=True)
    elif "commands" in parts or "variants" in parts and shape in VARIANTS:
        ours.run("step", "--shape", shape, "--workload", folder, "--set", "steps=1")
    if "commands" in parts:
        rows = [json.loads(line) for line in (folder / "mixed.jsonl").read_text().splitlines()]
        compare_training(ours, folder, rows[: BATCH * STEPS // 4])
        pairs = [(row["query"], row["positive"]) for row in rows[:TEXTS]]
        compare_retrieval(ours, str(folder / "model"), pairs, folder)
        gc.collect()
    if "variants" in parts:
        time_variants(ours, shape, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=SHAPES if ON_CARD else ["smol", "e5"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS if ON_CARD else PARTS[:3])
    parser.add_argument("--squad", type=Path, help="also time published models on this gzipped file in SQuAD's layout")
    parser.add_argument("--built", type=Path, help="a folder with kern-train, step and kernels, in place of cargo")
    args = parser.parse_args()
    ours = Ours(args.built)
    random.seed(0)
    for shape in args.shapes:
        print(f"\n== {shape}", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            compare_shape(ours, shape, args.parts, Path(folder))
    for model, count in PUBLISHED.items() if args.squad else []:
        print(f"\n== {model}", flush=True)
        articles = json.loads(gzip.decompress(args.squad.read_bytes()))["data"]
        paragraphs = [paragraph for article in articles for paragraph in article["paragraphs"]]
        paragraphs.sort(key=lambda paragraph: len(paragraph["context"]))
        paragraphs = paragraphs[max(0, len(paragraphs) - count) // 2 :][:count]
        pairs = [(qa["question"], paragraph["context"]) for paragraph in paragraphs for qa in paragraph["qas"]]
        with tempfile.TemporaryDirectory() as folder:
            compare_retrieval(ours, model, pairs, Path(folder))


if __name__ == "__main__":
    main()
