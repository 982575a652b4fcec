"""Writes tests/fixtures/data with the libraries that users' files come from. The texts are model-written.

pip install pyarrow openpyxl && python tests/make_data_fixtures.py
"""

import datetime
import json
from pathlib import Path

import openpyxl  # type: ignore[import-not-found,import-untyped,unused-ignore]
import pyarrow as arrow  # type: ignore[import-not-found,import-untyped,unused-ignore]
from pyarrow import parquet

OUT = Path(__file__).parent / "fixtures" / "data"


def passage(text: str | None, title: str = "") -> dict[str, str | None]:
    return {"title": title, "docid": "d", "text": text}


def write(name: str, rows: list[dict[str, object]], compression: str) -> None:
    """The same rows as Parquet, in small row groups and pages, and as JSON Lines."""
    options = {"row_group_size": 7, "data_page_size": 64, "write_batch_size": 4, "compression": compression}
    parquet.write_table(arrow.Table.from_pylist(rows), OUT / f"{name}.parquet", **options)
    lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (OUT / f"{name}.jsonl").write_text(lines, encoding="utf-8")


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    tevatron: list[dict[str, object]] = [
        {
            "query_id": n,
            "query": f"q{n}",
            "positive_passages": [passage(f"p{n}"), passage(f"also {n}")],
            "negative_passages": [passage(f"n{n}.{k}", "T" * (k % 2)) for k in range(n % 4)],
        }
        for n in range(20)
    ]
    tevatron[4]["query"] = None
    tevatron[8]["positive_passages"] = []
    tevatron[9]["negative_passages"] = [passage(None), passage(" "), passage("n9")]
    write("tevatron", tevatron, "snappy")

    contexts = ["गंगा हिमालय से निकलती है।", "कावेरी दक्षिण में बहती है।", "नर्मदा पश्चिम की ओर जाती है।"]
    squad: list[dict[str, object]] = [
        {"title": "नदी", "context": context, "question": f"q{n}", "answers": {"text": text, "answer_start": [0]}}
        for n, (context, text) in enumerate(zip(contexts, [["गंगा"], [], [""]], strict=True))
    ]
    write("squad", squad, "zstd")

    book = openpyxl.Workbook()
    book.active.append(["Notes on this workbook"])
    sheet = book.create_sheet("Rows")
    rows: list[list[object]] = [
        ["Our questions"],
        [],
        [None, "ID", " Question ", "Answer"],
        [None, 1, "भारत कब आज़ाद हुआ?", 1947],
        [],
        [None, 2, "When?", datetime.date(1950, 1, 26)],
        [None, 3, "Where?", " In Delhi "],
    ]
    for row in rows:
        sheet.append(row)
    book.save(OUT / "book.xlsx")


if __name__ == "__main__":
    main()
