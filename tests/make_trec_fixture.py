"""Writes tests/fixtures/trec: a random run and judgements, and trec_eval's values for each query.

Needs `pip install pytrec-eval-terrier`, which wraps trec_eval's own C code.
"""

import json
import random
from pathlib import Path

import pytrec_eval  # type: ignore[import-not-found,import-untyped,unused-ignore]

OUT = Path(__file__).parent / "fixtures" / "trec"
MEASURES = {"ndcg_cut.10", "P.1", "success.5", "recip_rank", "recall.100"}

Run = dict[str, dict[str, float]]
Qrels = dict[str, dict[str, int]]


def draw() -> tuple[Qrels, Run]:
    """Few distinct scores, so that ties decide; ids whose byte order is not their numeric or alphabetic order."""
    rng = random.Random(1)
    documents = [str(n) for n in range(120)] + ["D", "d", "é", "क"]
    qrels: Qrels = {}
    run: Run = {}
    for number in range(14):
        query = str(number)
        ranked = rng.sample(documents, 115 if number < 2 else rng.randint(3, 20))
        judged = rng.sample(ranked, len(ranked) // 2) + [f"absent{n}" for n in range(number % 3)]
        run[query] = {document: rng.choice([-1.5, -0.0, 0.0, 0.25, 1.0, 1.0 + 1e-12]) for document in ranked}
        qrels[query] = {document: rng.choice([-1, 0, 0, 1, 2, 3]) for document in judged}
        if number % 4 == 0:
            run[query][query] = 2.0
    qrels["nothing-relevant"], run["nothing-relevant"] = {"1": 0}, {"1": 1.0}
    for rank in (5, 6, 10, 11):
        qrels[f"first-at-{rank}"] = {str(rank): 1}
        run[f"first-at-{rank}"] = {str(n): -float(n) for n in range(1, rank + 1)}
    return qrels, run


def evaluate(qrels: Qrels, run: Run) -> dict[str, list[float]]:
    """nDCG@10, P@1, hit@5, MRR@10 and recall@100. trec_eval's reciprocal rank has no cut-off of its own."""
    results = pytrec_eval.RelevanceEvaluator(qrels, MEASURES).evaluate(run)
    return {
        query: [m["ndcg_cut_10"], m["P_1"], m["success_5"], m["recip_rank"] * (m["recip_rank"] >= 0.1), m["recall_100"]]
        for query, m in results.items()
    }


def main() -> None:
    qrels, run = draw()
    # What BEIR does under `ignore_identical_ids`.
    without_self = {query: {d: score for d, score in hits.items() if d != query} for query, hits in run.items()}
    files = {
        "qrels.txt": "".join(f"{q} 0 {d} {grade}\n" for q, grades in qrels.items() for d, grade in grades.items()),
        "run.txt": "".join(f"{q} Q0 {d} 0 {score} r\n" for q, hits in run.items() for d, score in hits.items()),
        "expected.json": json.dumps({"kept": evaluate(qrels, run), "excluded": evaluate(qrels, without_self)}) + "\n",
    }
    OUT.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (OUT / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
