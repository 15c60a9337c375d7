"""Tiny random encoders, as sentence-transformers saves them."""

import json
from pathlib import Path

import numpy as np

FAMILIES = ["bert", "distilbert", "mpnet", "roberta", "xlm-roberta"]
WIDTH = 60  # sizes are no multiples of a vector's width, so that every kernel meets its edges
TEXTS = [
    "Why is the sky blue?",
    "",
    "  The   AIR \n scatters\t ",
    "ÉCOLE 你好 🙂 red",
    "a <pad> blue [PAD] sun </s> light",
    "the light of the sun " * 9,
    "more blue than red, " * 400,
    "x" * 5000 + " blue",
]
_SENTENCE = "why is the sky blue air scatters light of sun more than red AIR The é e 你 好"
_WORDS = _SENTENCE.split()
_LETTERS = list("abcdefghijklmnopqrstuvwxyzW?,:")


def _tokenizer(family):
    import transformers
    from tokenizers.pre_tokenizers import ByteLevel

    first = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if family == "xlm-roberta":
        pieces = dict.fromkeys([*first, "▁", *_LETTERS, *(f"▁{word}" for word in _WORDS)], -1.0)
        return transformers.XLMRobertaTokenizer(vocab=list(pieces.items()))
    if family == "roberta":
        merges = [("t", "h"), ("th", "e"), ("Ġ", "the")]
        tokens = [*first, *sorted(ByteLevel.alphabet()), *map("".join, merges)]
        return transformers.RobertaTokenizer(vocab=_numbered(tokens), merges=merges)
    pieces = ["[UNK]", *_WORDS, *_LETTERS, *(f"##{letter}" for letter in _LETTERS)]
    if family == "mpnet":
        return transformers.MPNetTokenizer(vocab=_numbered(first + pieces))
    return transformers.BertTokenizer(
        vocab=_numbered(["[PAD]", "[CLS]", "[SEP]", "[MASK]", *pieces])
    )


def _numbered(tokens):
    return {token: number for number, token in enumerate(dict.fromkeys(tokens))}


def perturb(module, seed=0):
    """Fresh biases are 0 and norms 1, which would hide a mistake in either."""
    import torch

    torch.manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += torch.randn_like(parameter) * 0.15
    return module


def save_bare_encoder(folder, family="bert", *, head="AutoModel", dtype="float32", seed=0):
    """As transformers saves it, with no list of modules."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    tokenizer = _tokenizer(family)
    tokenizer.model_max_length = 200
    inner = "hidden_dim" if family == "distilbert" else "intermediate_size"
    sizes = {"hidden_size": WIDTH, inner: 100, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(tokenizer), max_position_embeddings=210, **sizes
    )
    torch.manual_seed(seed)
    model = perturb(getattr(transformers, head).from_config(config), seed)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def save_encoder(folder, bare, *modules, **options):
    """The encoder in `bare`, then `modules`: by default a mean and a normalization."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    later = map(perturb, modules or (Pooling(WIDTH), Normalize()))
    model = SentenceTransformer(modules=[Transformer(str(bare)), *later], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return Path(folder)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def expected(folder, texts=TEXTS, **options):
    """What sentence-transformers makes of the texts, in float32."""
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", model_kwargs={"dtype": "float32"})
    return model.encode(texts, **options)


def assert_close(found, wanted):
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-4, strict=True)
