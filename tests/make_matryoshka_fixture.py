"""Writes tests/fixtures/matryoshka: each query's Matryoshka loss and the adapter's gradients, by sentence-transformers.

    python tests/make_matryoshka_fixture.py

It uses the models and adapters of make_fixtures.py, and measures PyTorch's own bf16 error in the same way.
"""

from typing import Any

import torch
import transformers
from fixture_models import Json, write_json
from make_fixtures import ATTENTIONS, COLUMNS, ENCODERS, ROOT, SCALE, STARTS, Subject, error, gradients
from safetensors.torch import save_file
from sentence_transformers import util
from sentence_transformers.sentence_transformer import losses
from torch import Tensor

# Some end in the middle of any tile.
WIDTHS = {"llama": [48, 13], "xlm-roberta": [32, 21, 8]}


class Nested(Subject):
    def backward(self, rows: list[Json]) -> Tensor:
        with self.autocast:
            queries, *passages = [self.embed(rows, column) for column in COLUMNS]
            documents, widths = torch.cat(passages), [queries.shape[1], *WIDTHS[self.family]]
            scores = [SCALE * util.cos_sim(queries[:, :width], documents[:, :width]) for width in widths]
            each = [torch.nn.functional.cross_entropy(s, torch.arange(len(rows)), reduction="none") for s in scores]
        shares = torch.stack(each).mean(0)
        if self.body.model.dtype == torch.float32:
            torch.testing.assert_close(shares.mean(), self.library_loss(rows, widths), rtol=1e-4, atol=0)
        shares.mean().backward()
        return shares.detach()

    def library_loss(self, rows: list[Json], widths: list[int]) -> Tensor:
        """The library's own loss, on padded batches. It gives only the mean over the queries."""

        def features(column: str) -> dict[str, Tensor]:
            ids = [self.ids(row, column) for row in rows]
            pad = torch.nn.utils.rnn.pad_sequence
            return {"input_ids": pad(ids, True), "attention_mask": pad([torch.ones_like(one) for one in ids], True)}

        inner = losses.MultipleNegativesRankingLoss(self.model, scale=SCALE)
        criterion = losses.MatryoshkaLoss(self.model, inner, widths, [1 / len(widths)] * len(widths))
        with torch.no_grad():
            return criterion([features(column) for column in COLUMNS], None)


def evaluate(family: str, *how: Any) -> dict[str, Tensor]:
    return {name: value for name, value in gradients(Nested(family, *how)).items() if name != "adapted_vectors"}


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    folder = ROOT / "matryoshka"
    folder.mkdir(exist_ok=True)
    for family, widths in WIDTHS.items():
        reference, starts = evaluate(family), (0,) if family in ENCODERS else STARTS
        runs = [evaluate(family, torch.bfloat16, attention, start) for attention in ATTENTIONS for start in starts]
        bf16 = {name: (sum(error(r[name], x) ** 2 for r in runs) / len(runs)) ** 0.5 for name, x in reference.items()}
        plain = gradients(Subject(family))
        assert all(error(plain[name], x) > 5 * bf16[name] for name, x in reference.items()), "the widths must matter"
        save_file(reference, folder / f"{family}.safetensors")
        write_json(folder / f"{family}.json", {"widths": widths, "bf16_error": bf16})


if __name__ == "__main__":
    main()
