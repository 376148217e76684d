"""Factories for tiny models, tokenizers and datasets that need no download."""

import random
import string

import torch
import transformers as tf
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

WORDS = [first + second for first in "bdfgklmnprst" for second in ("a", "e", "i", "o", "u", "an", "el", "ix")]
CHINESE_CHARACTERS = "问题答案如何退货快递发票密码修改联系客服请在订单页面申请我你的是了吗天内到可以，。？"
ENCODER_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
DECODER_SIZES = {**ENCODER_SIZES, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "bert": (tf.BertConfig, ENCODER_SIZES),
    "roberta": (tf.RobertaConfig, ENCODER_SIZES),
    "xlm-roberta": (tf.XLMRobertaConfig, ENCODER_SIZES),
    "distilbert": (tf.DistilBertConfig, {"dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 64}),
    "modernbert": (
        tf.ModernBertConfig,
        {**ENCODER_SIZES, "local_attention": 6, "global_attn_every_n_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    ),
    "qwen2": (
        tf.Qwen2Config,
        {**DECODER_SIZES, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
    "qwen3": (tf.Qwen3Config, DECODER_SIZES),
    "llama": (tf.LlamaConfig, DECODER_SIZES),
    "mpnet": (tf.MPNetConfig, ENCODER_SIZES),
    "deberta": (tf.DebertaV2Config, ENCODER_SIZES),
    "convbert": (tf.ConvBertConfig, {**ENCODER_SIZES, "embedding_size": 32}),
}
PACKED_FAMILIES = list(FAMILIES)[:8]


def create_tokenizer(decoder=False):
    """With `decoder=True`, the tokenizer adds no EOS token, has no pad token and pads on the left."""
    letters = string.ascii_lowercase + string.digits
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", *WORDS, *letters, *(f"##{c}" for c in letters), *string.punctuation]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys([*tokens, *CHINESE_CHARACTERS]))}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    template = "[CLS] $A" if decoder else "[CLS] $A [SEP]"
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("[CLS]", 0), ("[SEP]", 2)])
    padding = {"padding_side": "left"} if decoder else {"pad_token": "[PAD]"}
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="[UNK]", bos_token="[CLS]", eos_token="[SEP]", **padding
    )


def create_model(family="bert", dropout=0.0, seed=0, **overrides):
    config_class, sizes = FAMILIES[family]
    special_token_ids = {"pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
    config = config_class(
        vocab_size=256,
        initializer_range=0.15,
        **special_token_ids,
        **{"max_position_embeddings": 66} | sizes | overrides,
    )
    for name, value in config.to_dict().items():
        if "dropout" in name and isinstance(value, float | int):
            setattr(config, name, dropout)
    torch.manual_seed(seed)
    return tf.AutoModel.from_config(config).eval()


def save_model(directory, family="bert", **options):
    create_model(family, **options).save_pretrained(directory)
    create_tokenizer(decoder=family in ("qwen2", "qwen3", "llama")).save_pretrained(directory)
    return str(directory)


def create_sentence(rng, min_words=2, max_words=12, words=WORDS):
    return " ".join(rng.choices(words, k=rng.randint(min_words, max_words)))


def create_triplets(count, seed=0):
    rng = random.Random(seed)
    return [{name: create_sentence(rng, 3) for name in ("anchor", "positive", "negative")} for _ in range(count)]


def create_rows_with_duplicates(count, seed=0):
    """Return rows with duplicate texts, anchors that are also candidates, and a varying number of negatives."""
    rng = random.Random(seed)
    pool = [create_sentence(rng) for _ in range(count * 3 // 4)]

    def sample_text():
        return rng.choice([str, str.upper])(rng.choice(pool))

    return [
        {
            "anchor": sample_text(),
            "positive": [sample_text()],
            "negative": [sample_text() for _ in range(rng.randint(0, 3))],
        }
        for _ in range(count)
    ]


def add_teacher_scores(rows, seed=0):
    """Return `rows` with a random teacher score for each positive and negative."""
    rng = random.Random(seed)
    scores = [
        {f"{column[:3]}_scores": [rng.gauss(0, 2) for _ in row[column]] for column in ("positive", "negative")}
        for row in rows
    ]
    return [row | row_scores for row, row_scores in zip(rows, scores, strict=True)]


def create_translations(count, seed=0):
    """Return learnable pairs: each anchor word maps to a fixed, different word in the positive."""
    rng = random.Random(seed)
    samples = [rng.sample(range(24), 3) for _ in range(count)]
    return [
        {"anchor": " ".join(WORDS[i] for i in word_indices), "positive": " ".join(WORDS[48 + i] for i in word_indices)}
        for word_indices in samples
    ]
