"""all-MiniLM-L6-v2 on texts of mixed length, beside sentence-transformers and ONNX Runtime.

Each contender goes from texts to normalized vectors. Every variant of a peer is tried at several
batch sizes, on texts sorted by length, and its best is then timed in turn with the others.
"""

import copy
import functools
import os
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.harness import medians, parse_arguments, report
from millpond.engine.models import load_encoder

MODEL, EXPORT = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
TEXTS = 256
BATCH_SIZES = (1, 4, 8, 16, 32)
PAUSE_SECONDS = 0.15  # for the last contender's threads to stop spinning

Embed = Callable[[Sequence[str], int], np.ndarray]


@functools.cache
def tokenizer() -> Any:
    loaded = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    loaded.no_padding()
    loaded.enable_truncation(MAX_TOKENS)
    return loaded


def make_texts() -> list[str]:
    """Passages of the licence, with lengths spread log-normally around 33 words."""
    words = (Path(__file__).parents[2] / "LICENSE").read_text().split()
    random = np.random.default_rng(0)
    lengths = np.clip(random.lognormal(3.5, 0.9, TEXTS), 2, 300).astype(int)
    starts = random.integers(0, len(words) - lengths)
    return [" ".join(words[at : at + count]) for at, count in zip(starts, lengths, strict=True)]


def sentence_transformers(reduced: bool) -> dict[str, Embed]:
    import torch
    from sentence_transformers import SentenceTransformer

    def encoding_with(model: Any) -> Embed:
        return lambda texts, batch_size: model.encode(texts, batch_size=batch_size)

    model = SentenceTransformer(MODEL, device="cpu")
    if not reduced:
        return {"sentence-transformers": encoding_with(model)}
    with warnings.catch_warnings(action="ignore"):
        rounded = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    variants = {"sentence-transformers int8": encoding_with(rounded)}
    if torch.ops.mkldnn._is_mkldnn_bf16_supported():  # it is many times slower otherwise
        variants["sentence-transformers bfloat16"] = encoding_with(copy.deepcopy(model).bfloat16())
    return variants


def onnx_files(reduced: bool, folder: Path) -> dict[str, Path]:
    """The published exports, and what ONNX Runtime's own optimizer and quantizer make of them."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    exported = Path(hf_hub_download(EXPORT, "onnx/model.onnx"))
    fused, rounded = folder / "minilm-fused.onnx", folder / "minilm-fused-int8.onnx"
    if not rounded.exists():
        optimized = optimize_model(str(exported), "bert", num_heads=12, hidden_size=384)
        optimized.save_model_to_file(str(fused))
        options = {"per_channel": True, "reduce_range": True}  # as advised for AVX2
        quantize_dynamic(fused, rounded, extra_options={"DefaultTensorType": 1}, **options)
    if not reduced:
        return {"ONNX Runtime": exported, "ONNX Runtime fused": fused}
    published = Path(hf_hub_download(EXPORT, "onnx/model_quantized.onnx"))
    return {"ONNX Runtime int8": published, "ONNX Runtime fused int8": rounded}


def onnx_runtime(path: Path) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    session = onnxruntime.InferenceSession(path, options)

    def embed(texts: Sequence[str], batch_size: int) -> np.ndarray:
        encoded = [each.ids for each in tokenizer().encode_batch_fast(texts)]
        order, vectors = np.argsort([*map(len, encoded)]), np.empty((len(texts), 384), np.float32)
        for start in range(0, len(texts), batch_size):
            batch = order[start : start + batch_size]
            ids = np.zeros((len(batch), len(encoded[batch[-1]])), np.int64)
            for row, index in zip(ids, batch, strict=True):
                row[: len(encoded[index])] = encoded[index]
            mask = np.sign(ids)
            feed = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0}
            hidden = session.run(None, feed)[0]
            vectors[batch] = np.einsum("btw,bt->bw", hidden, mask.astype(np.float32))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def tokens_per_second(run: Callable[[], object], tokens: int) -> float:
    time.sleep(PAUSE_SECONDS)
    started = time.perf_counter()
    run()
    return tokens / (time.perf_counter() - started)


def best_batch_size(embed: Embed, texts: Sequence[str]) -> int:
    """It stops at the second size in a row that is no better."""
    embed(texts[:8], 4)
    speeds: dict[int, float] = {}
    for size in BATCH_SIZES:
        speeds[size] = tokens_per_second(functools.partial(embed, texts, size), 1)
        if max(speeds, key=speeds.__getitem__) not in list(speeds)[-2:]:
            break
    return max(speeds, key=speeds.__getitem__)


def compare(precision: str, rounds: int, folder: Path) -> None:
    texts, reduced = make_texts(), precision == "reduced"
    tokens = sum(map(len, tokenizer().encode_batch_fast(texts)))
    peers = sentence_transformers(reduced)
    peers |= {name: onnx_runtime(path) for name, path in onnx_files(reduced, folder).items()}
    encoder = load_encoder(f"hf://{MODEL}", precision=precision)
    encoder.embed(texts[:8])
    runs = {"millpond": functools.partial(encoder.embed, texts)}
    for name, embed in peers.items():
        size = best_batch_size(embed, texts)
        runs[f"{name}, batches of {size}"] = functools.partial(embed, texts, size)
    print(f"{len(texts)} texts, {tokens:,} tokens; tokens a second:")
    timers = {name: functools.partial(tokens_per_second, it, tokens) for name, it in runs.items()}
    ours, *theirs = medians(timers, rounds=rounds).values()
    claim = f"Tokens a second in {'reduced precision' if reduced else 'float32'}"
    report(f"{claim}: times the fastest peer", ours / max(theirs), at_least=1.3)

    exact = sentence_transformers(False)["sentence-transformers"](texts, 8)
    if reduced:
        cosines = {name: float(np.vecdot(run(), exact).mean()) for name, run in runs.items()}
        errors = {name.partition(",")[0]: 1 - cosine for name, cosine in cosines.items()}
        report("Mean cosine distance from float32", errors["millpond"], behind=errors)
    else:
        difference = float(abs(runs["millpond"]() - exact).max())
        report("Largest difference from sentence-transformers", difference, at_most=1e-4)


if __name__ == "__main__":
    arguments = parse_arguments(__doc__, ["full", "reduced"])
    for case in arguments.cases:
        compare(case, arguments.rounds, arguments.data)
