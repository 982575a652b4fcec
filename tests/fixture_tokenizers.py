"""The three small tokenizers of make_fixtures.py, and the Indic lines whose ids it records."""

import math
import unicodedata
from collections import Counter

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

ZWNJ, ZWJ = "\u200c", "\u200d"
# Model-written. Escapes are letters with a built-in nukta, which NFC takes apart.
LINES = [
    f"বা\u09dcি কোথা\u09df? র{ZWJ}্যাব ১২৩৪৫ টাকা",
    f"ગુજરાતમાં જ઼રા ક્{ZWNJ}ષ ૧૨૩૪ ગામ",
    f"ल\u095cका ज़रा क्{ZWJ}ष और क्{ZWNJ}ष, १२३४५६७ रुपये।",
    f"ಬೆಂಗಳೂರು ಕೋಟೆ ರಾಜ್{ZWNJ}ಕುಮಾರ್ ೧೨೩೪",
    f"അവൻ അവന്{ZWJ} കൊച്ചിയിൽ പോയി ൧൨൩൪",
    f"दर्{ZWJ}या आणि दऱ्या, अ{ZWJ}ॅप १२३४",
    f"ଓ\u0b5cିଶା କୋଣାର୍କ ଶ୍{ZWNJ}ରୀ ୧୨୩୪",
    "ਪੰਜਾਬ ਦਾ \u0a36ਹਿਰ, ਜ਼ਮੀਨ ੧੨੩੪",
    f"தமிழ் மொழி கோயில் க்{ZWNJ}ஷ ௧௨௩௪",
    f"తెలుగు కైలాసం ఫైల్{ZWNJ}లు ౧౨౩౪",
    f"12341234 1234 234 1234{ZWJ} 1234{ZWNJ} 1234वां 1234th 12,341.234",
    "It's  THEIR caf\u00e9,\tisn't it?\r\n\nYes",
]
INDIC = list(dict.fromkeys(t for s in LINES for t in (s, *(unicodedata.normalize(f, s) for f in ("NFC", "NFD")))))

DIGITS = r"\d{1,3}(?=(?:\d{3})*\b)"
LEAD, TAIL = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
WORDS = (
    rf"{LEAD}{UPPER}*{LOWER}+{TAIL}|{LEAD}{UPPER}+{LOWER}*{TAIL}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(texts: list[str]) -> Tokenizer:
    """Built like tiny-aya's: a digit split, a GPT-4o-style split, byte-level BPE and a prepended BOS."""
    tokenizer = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in (DIGITS, WORDS)]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=420,
        special_tokens=["<PAD>", "<UNK>", "<BOS_TOKEN>", "<EOS_TOKEN>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # The repeats force merges of digits: without them a wrong digit split would give the same ids.
    tokenizer.train_from_iterator(texts + LINES + ["123 234 341 १२३ २३४"] * 10, trainer)
    tokenizer.post_processor = processors.TemplateProcessing("<BOS_TOKEN> $A", special_tokens=[("<BOS_TOKEN>", 2)])
    return tokenizer


def pieces(texts: list[str]) -> tuple[list[str], list[str]]:
    """Every letter and the commonest words. The library's WordPiece and Unigram trainers are not repeatable."""
    words = Counter(" ".join(texts).split())
    return sorted(set("".join(words))), [word for word, _ in words.most_common(120) if len(word) > 1]


def word_piece(texts: list[str]) -> Tokenizer:
    """Built like an uncased BERT's."""
    normalizer = normalizers.BertNormalizer(lowercase=True)
    letters, words = pieces([normalizer.normalize_str(text) for text in texts])
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *("##" + c for c in letters), *words]
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(vocabulary)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(vocabulary[:5])
    return tokenizer


def unigram(texts: list[str]) -> Tokenizer:
    """Built like XLM-R's."""
    letters, words = pieces(texts)
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", "▁", *letters, *("▁" + word for word in words)]
    tokenizer = Tokenizer(models.Unigram([(p, -math.log(100 + i)) for i, p in enumerate(vocabulary)], unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 2)])
    tokenizer.add_special_tokens(vocabulary[:4])
    return tokenizer
