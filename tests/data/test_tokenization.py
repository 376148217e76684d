"""`TextTokenizer` returns the tokens of the plain call, without reading the text that truncation discards."""

import random
from types import SimpleNamespace

import pyarrow as pa
import pytest
import tiny
import transformers as tf
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from hf_contrastive.data import tokenized_dataset
from hf_contrastive.data.tokenized_dataset import PromptedDataset, TokenizedDataset
from hf_contrastive.tokenization import TextTokenizer

FRAGMENTS = [*tiny.WORDS, *tiny.CHINESE_CHARACTERS, *"  \n\t=a1.é\0\u0301😀", "<mask>", "[SEP]", "ba do"]
KINDS = ["wordpiece", "byte-level", "unsplit-bpe", "unigram"]


def create_text(rng, fragment_count):
    """Return fragments and runs of them, which may span the end of a prefix."""
    repeats = rng.choices([1, 3, 70, 700], [200, 10, 4, 2], k=fragment_count)
    return "ba" + "".join(rng.choice(FRAGMENTS) * count + rng.choice(["", " "]) for count in repeats)


def create_tokenizer(kind):
    if kind == "wordpiece":
        return tiny.create_tokenizer()
    backend = Tokenizer(models.Unigram() if kind == "unigram" else models.BPE(unk_token="<unk>", fuse_unk=True))
    backend.normalizer, backend.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    if kind == "byte-level":
        split = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}{1,3}|\s*[\r\n]+|\s+(?!\S)|\s+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    options = {"vocab_size": 300, "special_tokens": ["<unk>", "<s>"], "show_progress": False}
    trainer = (
        trainers.UnigramTrainer(unk_token="<unk>", **options) if kind == "unigram" else trainers.BpeTrainer(**options)
    )
    backend.train_from_iterator([create_text(random.Random(seed), 30)[:200] for seed in range(60)], trainer)
    if kind == "unsplit-bpe":
        backend.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    if kind != "byte-level":
        backend.post_processor = processors.TemplateProcessing("<s> $A <s> <s>", special_tokens=[("<s>", 1)])
    backend.add_special_tokens([AddedToken("<mask>", lstrip=True)])
    return tf.TokenizersBackend(tokenizer_object=backend, unk_token="<unk>")


@pytest.mark.parametrize("kind", KINDS)
def test_tokens_match_plain_call(kind):
    tokenizer, rng = create_tokenizer(kind), random.Random(0)
    texts = [create_text(rng, rng.choice([3, 30, 200])) for _ in range(60)]
    texts += ["a" * 3001, "=" * 3001, "ba\n" + " " * 900 + "\ndo " * 300, "ba" + " " * 900 + "<mask>" + " do" * 300]
    for max_length, side, split_special_tokens in [(5, "right", False), (33, "right", True), (12, "left", False)]:
        tokenizer.truncation_side, tokenizer.split_special_tokens = side, split_special_tokens
        tokenizer.backend_tokenizer.enable_padding()
        actual = TextTokenizer(tokenizer, max_length)(texts)
        expected = tokenizer(texts, truncation=True, max_length=max_length).input_ids
        assert [actual[index].tolist() for index in range(len(texts))] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_backend_reads_only_prefix_of_long_text(kind, monkeypatch):
    tokenizer, lengths = create_tokenizer(kind), []
    backend = tokenizer.backend_tokenizer

    def record_lengths(encode):
        return lambda texts: lengths.extend(map(len, texts)) or encode(texts)

    methods = {name: record_lengths(getattr(backend, name)) for name in ("encode_batch", "encode_batch_fast")}
    spy = SimpleNamespace(**{name: getattr(backend, name) for name in dir(backend) if name[0] != "_"} | methods)
    monkeypatch.setattr(type(tokenizer), "backend_tokenizer", spy)
    tokens = TextTokenizer(tokenizer, 16)([" ".join(tiny.WORDS * 200)] * 2)
    assert tokens.lengths.tolist() == [16, 16]
    assert 0 < sum(lengths) < 1000


def test_tokenizer_subclass_that_preprocesses_texts_is_called():
    class ReversingTokenizer(tf.TokenizersBackend):
        def _encode_plus(self, text, **options):
            return super()._encode_plus([" ".join(item.split()[::-1]) for item in text], **options)

    tokenizer = ReversingTokenizer(tokenizer_object=tiny.create_tokenizer().backend_tokenizer)
    texts = ["ba do", "ba " * 900 + "do"]
    expected = tokenizer(texts, truncation=True, max_length=4).input_ids
    assert TextTokenizer(tokenizer, 4)(texts).values.reshape(2, 4).tolist() == expected


def test_text_ids_are_independent_of_block_size(tokenizer, monkeypatch):
    rows = [row | {"prompt": tiny.WORDS[index]} for index, row in enumerate(tiny.create_rows_with_duplicates(40))]
    parts = [PromptedDataset(pa.Table.from_pylist(rows), document_prompt="do ")]
    expected = TokenizedDataset(parts, TextTokenizer(tokenizer, 16))
    monkeypatch.setattr(tokenized_dataset, "_BLOCK_BYTES", 100)
    actual = TokenizedDataset(parts, TextTokenizer(tokenizer, 16))
    assert actual.token_hashes.tolist() == expected.token_hashes.tolist()
    assert actual.anchors.tolist() == expected.anchors.tolist()
    assert actual.negatives.values.tolist() == expected.negatives.values.tolist()
