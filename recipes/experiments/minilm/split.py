"""Splits the study's sources into data/train and data/test beside this file, by article and in all languages at once.

Usage: python3 split.py SOURCES, where SOURCES has the files that README.md lists.
"""

import csv
import gzip
import hashlib
import itertools
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]

INDICQUEST = {"hi": "Hindi", "ml": "Malayalam", "or": "Odia", "ta": "Tamil"}
# Subjects that two sets have under different titles and ids: antibiotics, and John von Neumann twice.
SHARED_SUBJECTS = {"অ্যান্টিবায়োটিক", "জন ভন নিউম্যান", "जॉन_व्हॉन_न्यूमन"}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def read_json(path: Path) -> Any:
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


def read_squad(path: Path) -> list[Row]:
    return [
        {"title": article["title"], "context": paragraph["context"], **question}
        for article in read_json(path)["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]


def read_indicquest(folder: Path) -> dict[str, list[Row]]:
    """Row n is one question in every language. There are no articles, so rows with like answers stand for one."""
    tables = {}
    for code, name in INDICQUEST.items():
        with (folder / f"{name}.csv").open(encoding="utf-8-sig", newline="") as file:
            tables[code] = list(csv.DictReader(file))
    runs = [{row["Answer"][at : at + 8] for at in range(len(row["Answer"]) - 7)} for row in tables["hi"]]
    groups = list(range(len(runs)))
    for a, b in itertools.combinations(range(len(runs)), 2):
        if len(runs[a] & runs[b]) > 0.5 * min(len(runs[a]), len(runs[b])):
            groups = [groups[a] if group == groups[b] else group for group in groups]
    return {
        code: [
            {
                "id": digest(f"IndicQuest {n}"),
                "title": str(group),
                "question": row["Question"],
                "context": row["Answer"],
            }
            for n, (group, row) in enumerate(zip(groups, rows, strict=True))
        ]
        for code, rows in tables.items()
    }


def halve(rows: list[Row], never_tested: Iterable[str] = ()) -> tuple[list[Row], list[Row]]:
    """Rows to train on and rows to test on. Sets with the same titles are split alike."""
    titles = {row["title"] for row in rows}
    tested = sorted(titles.difference(never_tested), key=digest)[: len(titles) // 2]
    return [row for row in rows if row["title"] not in tested], [row for row in rows if row["title"] in tested]


def main() -> None:
    sources = Path(sys.argv[1])
    squad = read_squad(sources / "squad/train-part.json.gz")
    # Only an answerable question has its id in SQuAD 1.1, which is what shows that its article is trained on.
    marathi = [row for row in read_json(sources / "mahasquad/test_gold.json.gz") if row["answers"]["text"]]
    english_ids = {row["id"] for row in squad}
    translated = {row["title"] for row in marathi if row["id"] in english_ids}
    sets = {
        "squad-en": (squad, []),
        "xquad-en": ([], halve(read_squad(sources / "xquad/xquad.en.json.gz"))[1]),
        "xquad-hi": halve(read_squad(sources / "xquad/xquad.hi.json.gz")),
        "mahasquad-mr": halve(marathi, translated | SHARED_SUBJECTS),
        "tydiqa-bn": halve(read_squad(sources / "tydiqa/bengali_tydiqa_dev.json"), SHARED_SUBJECTS),
        **{f"indicquest-{code}": halve(rows) for code, rows in read_indicquest(sources / "indicquest").items()},
    }
    for key in ["id", "title", "question", "context"]:
        train, test = ({row[key].strip() for halves in sets.values() for row in halves[side]} for side in (0, 1))
        if train & test:
            sys.exit(f"both halves have the {key} {min(train & test)!r}")
    for name, halves in sets.items():
        print(f"{name}: {len(halves[0])} to train on, {len(halves[1])} to test on")
        for side, rows in zip(["train", "test"], halves, strict=True):
            if rows:
                path = Path(__file__).parent / "data" / side / f"{name}.jsonl.gz"
                path.parent.mkdir(parents=True, exist_ok=True)
                lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
                path.write_bytes(gzip.compress(lines.encode(), mtime=0))


if __name__ == "__main__":
    main()
