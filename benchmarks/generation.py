"""Decoding and reading prompts, beside llama.cpp and transformers.

The case `experts` runs Granite 3.1 1B-A400M, `large` runs SmolLM2-1.7B, and the others
SmolLM2-135M. The first two need LLAMA_CPP_SOURCE once, for llama.cpp's converter.

Needs llama.cpp compiled for this processor, which `pip install llama-cpp-python` does. All run in
this process on the same number of threads, and take turns.
"""

import ctypes
import functools
import itertools
import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from benchmarks.harness import medians, parse_arguments, report
from benchmarks.models import REPOSITORY, converted_model, download_model
from millpond.engine.kernels.cpu._threads._launch import launch
from millpond.engine.kernels.cpu._threads._pool import thread_count
from millpond.engine.models import Model, load_model
from tests.support.gguf_files import write_gguf

EXPERTS_REPOSITORY = "ibm-granite/granite-3.1-1b-a400m-instruct"
LARGE_REPOSITORY = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SIXTEEN_BITS = ("F16", "BF16")
PRECISIONS = ("full", "reduced")
PROMPT_TOKENS = 512
LARGE_PROMPT_TOKENS = 128
TOKENS_PER_ROUND = 8
BATCH = 8


@llama_cpp.llama_log_callback
def _silence(*_: object) -> None:
    pass


class LlamaCpp:
    """Its C interface, with no more Python around it than ours has."""

    def __init__(self, path: Path, *, flash_attention: bool, sequences: int = 1) -> None:
        self._model = self._load(path)
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max = 2048, sequences
        options.n_threads = options.n_threads_batch = thread_count()
        options.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(self._model, options)
        self._batch, self._sequences = llama_cpp.llama_batch_init(2048, 0, 1), sequences
        self._size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))

    @staticmethod
    @functools.cache
    def _load(path: Path) -> Any:
        options = llama_cpp.llama_model_default_params()
        return llama_cpp.llama_model_load_from_file(bytes(path), options)

    def logits(self, rows: Sequence[Sequence[int]], start: int, *, every: bool = False) -> Any:
        """For the last token of each row, or for `every` token."""
        if not start:
            llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        batch, count = self._batch, 0
        for sequence, ids in enumerate(rows):
            for position, token in enumerate(ids):
                batch.token[count], batch.pos[count] = token, start + position
                batch.n_seq_id[count], batch.seq_id[count][0] = 1, sequence
                batch.logits[count] = every or position == len(ids) - 1
                count += 1
        batch.n_tokens = count
        if llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError("llama.cpp failed to decode")
        shape = (count if every else len(rows), self._size)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), shape)

    def generate(self, ids: Sequence[int]) -> Iterator[int]:
        tokens = self.logits([ids] * self._sequences, 0).argmax(-1).tolist()
        for position in itertools.count(len(ids)):
            yield from tokens
            tokens = self.logits([[each] for each in tokens], position).argmax(-1).tolist()


def _emit_read(code: Any, streams: int) -> None:
    """Only reads memory, a task being a mebibyte."""
    data, out = code.pointer("int32"), code.pointer("int32")
    part = (code.stop - code.start) * (2**18 // streams)
    total = code.variable(code.vector([0] * 16))
    with code.loop(0, part, 16) as index:
        for stream in range(streams):
            at = code.start * 2**18 + stream * part + index
            data.prefetch(at + 256, level=2)
            total.set(total.get() ^ data.load(at, 16))
    out.store(code.start, code.fold(total.get()))


def rate(count: float, work: Callable[[], object]) -> float:
    time.sleep(0.02)  # the threads of whoever ran last stop spinning
    started = time.perf_counter()
    work()
    return count / (time.perf_counter() - started)


def decoding(tokens: Iterator[object], sequences: int = 1) -> Callable[[], float]:
    """Measures the next few tokens each time, after the prompt and some steps to warm up."""

    def take(steps: int) -> None:
        assert len(list(itertools.islice(tokens, steps * sequences))) == steps * sequences

    take(3)
    return lambda: rate(TOKENS_PER_ROUND * sequences, lambda: take(TOKENS_PER_ROUND))


def quantize(source: Path, path: Path, kind: str) -> Path:
    if not path.exists():
        draft, options = path.with_suffix(".draft"), llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        options.allow_requantize = True
        if llama_cpp.llama_model_quantize(bytes(source), bytes(draft), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp failed to make {path}")
        draft.rename(path)
    return path


def small_file(data: Path, kind: str) -> Path:
    folder = download_model(REPOSITORY, data)
    path = data / f"{folder.name}-{kind}.gguf"
    if kind not in ("F32", *SIXTEEN_BITS):
        return quantize(small_file(data, "BF16"), path, kind)
    if not path.exists():
        write_gguf(draft := path.with_suffix(".draft"), folder, kind)
        draft.rename(path)
    return path


def converted_file(repository: str, data: Path, kind: str) -> Path:
    """Other kinds are made from Q8_0, which changes their error and not their speed."""
    source = converted_model(repository, data)
    return quantize(source, source.with_name(source.name.replace("Q8_0", kind)), kind)


class Bench:
    """One model, whose `file` gives it in any kind of weights."""

    def __init__(self, file: Callable[[str], Path], data: Path, rounds: int) -> None:
        self.file, self.data, self.rounds = file, data, rounds
        self.ids = self.ours("Q8_0", "full").tokenizer.encode(
            f"{np.ndarray.__doc__}{np.einsum.__doc__}"
        )

    @functools.cache  # noqa: B019
    def ours(self, kind: str, precision: str) -> Model:
        return load_model(self.file(kind), precision=precision)

    def peers(self, kind: str, sequences: int = 1) -> dict[str, LlamaCpp]:
        return {
            f"llama.cpp {kind}{' flash' * flash}": LlamaCpp(
                self.file(kind), flash_attention=flash, sequences=sequences
            )
            for flash in (False, True)
        }

    def bandwidth(self) -> dict[str, Callable[[], float]]:
        """Bytes a second that the same threads read from a mapped file, in a few patterns."""
        with small_file(self.data, "F32").open("rb") as file:
            data = np.frombuffer(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ), np.uint8)
        tasks, contenders = data.size // 2**20, {}
        for streams in (1, 4, 8):
            arguments = [data, np.empty(tasks, np.int32)]
            step = launch((_emit_read, streams), arguments, tasks=tasks, work=data.size)
            step()
            contenders[f"GB/s read as {streams}"] = functools.partial(
                rate, tasks * 2**20 / 1e9, step
            )
        return contenders

    def _decode(
        self, label: str, context: int, kinds: Sequence[str], *, turns: int = 7, at_least: float = 1
    ) -> None:
        ids, contenders = self.ids[:context], self.bandwidth()
        for kind in kinds:
            for name, peer in self.peers(kind).items():
                contenders[name] = decoding(peer.generate(ids))
            for precision in PRECISIONS if kind != "F16" else ():
                tokens = self.ours(kind, precision).generate(ids, 1000, stop_tokens=(), reuse=False)
                contenders[f"millpond {kind} {precision}"] = decoding(tokens)
        rounds = turns * self.rounds
        rates = medians(contenders, rounds=rounds)
        (read,) = best(rates, "GB/s").values()
        for kind, precision in itertools.product([it for it in kinds if it != "F16"], PRECISIONS):
            peers = (f"llama.cpp {it}" for it in (SIXTEEN_BITS if kind == "BF16" else [kind]))
            claim, ours = f"{label}, {kind}, {precision}", rates[f"millpond {kind} {precision}"]
            has_target = kind in ("BF16", "Q8_0")
            compare(
                f"{claim}: times llama.cpp",
                ours,
                best(rates, *peers),
                at_least if has_target else None,
            )
            if has_target:
                length = context + TOKENS_PER_ROUND * rounds // 2
                moved = ours * _bytes_read(self.ours(kind, precision), length) / 1e9
                behind = {"GB/s": moved, "a bare read's": read}
                report(f"{claim}: % of bandwidth", 100 * moved / read, at_least=70, behind=behind)

    def decode(self) -> None:
        self._decode("decoding", 16, (*SIXTEEN_BITS, "Q8_0", "Q4_0", "Q4_K_M"))

    def context(self) -> None:
        self._decode("decoding after 1,000 tokens", 1000, (*SIXTEEN_BITS, "Q8_0"))

    def batch(self) -> None:
        ids, contenders = self.ids[:16], {}
        for kind in ("BF16", "Q8_0"):
            for name, peer in self.peers(kind, BATCH).items():
                contenders[name] = decoding(peer.generate(ids), BATCH)
            for precision in PRECISIONS:
                model = self.ours(kind, precision)
                pairs = model.generate_batch([ids] * BATCH, 1000, stop_tokens=())
                contenders[f"millpond {kind} {precision}"] = decoding(pairs, BATCH)
        rates = medians(contenders, rounds=2 * self.rounds)
        for kind, precision in itertools.product(("BF16", "Q8_0"), PRECISIONS):
            claim = f"batch of {BATCH}, {kind}, {precision}: times llama.cpp"
            compare(claim, rates[f"millpond {kind} {precision}"], best(rates, f"llama.cpp {kind}"))

    def prompt(self) -> None:
        ids, folder = self.ids[:PROMPT_TOKENS], download_model(REPOSITORY, self.data)
        arithmetics = {  # our weights and precision, llama.cpp's weights, and transformers'
            "float32": ("BF16", "full", "F32", "float32"),
            "bfloat16": ("BF16", "reduced", "BF16", "bfloat16"),
            "Q8_0": ("Q8_0", "reduced", "Q8_0", None),
        }
        work: dict[str, Callable[[], object]] = {}
        for label, (kind, precision, peer_kind, dtype) in arithmetics.items():
            model = self.ours(kind, precision)
            work[f"{label}: millpond"] = lambda model=model: list(
                model.generate(ids, 1, reuse=False)
            )
            for name, peer in self.peers(peer_kind).items():
                work[f"{label}: peer {name}"] = functools.partial(peer.logits, [ids], 0)
            if dtype:
                work[f"{label}: peer transformers"] = _transformers(folder, dtype, ids)
        for each in work.values():
            each()
        contenders = {name: functools.partial(rate, len(ids), each) for name, each in work.items()}
        rates = medians(contenders, rounds=self.rounds + 2)
        for label in arithmetics:
            claim, ours = f"prompt in {label}: times the faster peer", rates[f"{label}: millpond"]
            compare(claim, ours, best(rates, f"{label}: peer"), 1)

    def _prompt_in(self, label: str, kinds: Sequence[str], tokens: int, at_least: float) -> None:
        ids, work = self.ids[:tokens], {}
        for kind in kinds:
            for name, peer in self.peers(kind).items():
                work[name] = lambda ids, peer=peer: peer.logits([ids], 0)
            for precision in PRECISIONS:
                generate = functools.partial(self.ours(kind, precision).generate, reuse=False)
                work[f"millpond {kind} {precision}"] = lambda ids, run=generate: list(run(ids, 1))
        for each in work.values():
            each(ids[:64])
        contenders = {
            name: functools.partial(rate, tokens, functools.partial(each, ids))
            for name, each in work.items()
        }
        rates = medians(contenders, rounds=self.rounds)
        for kind, precision in itertools.product(kinds, PRECISIONS):
            claim, ours = f"{label}, {kind}, {precision}", rates[f"millpond {kind} {precision}"]
            target = at_least if kind == "Q8_0" else None
            compare(f"{claim}: times llama.cpp", ours, best(rates, f"llama.cpp {kind}"), target)

    def experts(self) -> None:
        self._decode("Granite, decoding", 16, ["Q8_0"], at_least=1.3)
        self._prompt_in("Granite, prompt", ["Q8_0"], PROMPT_TOKENS, at_least=2)

    def large(self) -> None:
        self._decode("1.7B, decoding", 16, ["Q8_0", "Q4_K_M"], turns=3)
        self._prompt_in("1.7B, prompt", ["Q8_0", "Q4_K_M"], LARGE_PROMPT_TOKENS, at_least=1)

    def error(self) -> None:
        """What rounding costs, against float32 arithmetic on the same weights."""
        ids = self.ids[:PROMPT_TOKENS]
        for kind in ("BF16", "Q8_0", "Q4_0", "Q4_K_M"):
            exact = self.ours(kind, "full").logits(ids)
            rounded = {
                "reduced": self.ours(kind, "reduced").logits(ids),
                "llama.cpp": LlamaCpp(self.file(kind), flash_attention=True).logits(
                    [ids], 0, every=True
                ),
            }
            chances = _log_softmax(exact)
            divergences, same = {}, {}
            for name, logits in rounded.items():
                divergences[name] = (np.exp(chances) * (chances - _log_softmax(logits))).sum(-1)
                same[name] = 100 * (logits.argmax(-1) == exact.argmax(-1))
            for measure, found in (("KL divergence", divergences), ("% same best token", same)):
                means = {name: float(each.mean()) for name, each in found.items()}
                report(f"error, {kind}, reduced: {measure}", means.pop("reduced"), behind=means)


def best(rates: dict[str, float], *prefixes: str) -> dict[str, float]:
    """The one fastest of those whose names start so."""
    name = max((name for name in rates if name.startswith(prefixes)), key=rates.__getitem__)
    return {name.rpartition(": peer ")[2]: rates[name]}


def compare(claim: str, ours: float, peer: dict[str, float], at_least: float | None = None) -> None:
    (theirs,) = peer.values()
    report(claim, ours / theirs, at_least=at_least, behind={"millpond": ours} | peer)


def _bytes_read(model: Model, context: int) -> float:
    """For one token: the chosen experts, every other weight (the head is tied), and the cache."""
    sizes, parameters = model._architecture, model._parameters
    shares = {
        name: mixture.chosen / mixture.count
        for mixture in filter(None, map(sizes.mixture, range(sizes.layers)))
        for stack in mixture.stacks
        for name in stack.names
    }
    weights = sum(
        each.size * each.dtype.itemsize * shares.get(name, 1)
        for name, each in parameters.tensors.items()
    )
    cached = 2 * sizes.layers * sizes.key_heads * sizes.head_size * context
    return weights + cached * (2 if parameters.reduced else 4)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _transformers(folder: Path, dtype: str, ids: Sequence[int]) -> Callable[[], object]:
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(thread_count())
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
    forward = torch.inference_mode()(model.forward)
    return lambda: forward(torch.tensor([ids]), use_cache=True, logits_to_keep=1)


def main() -> None:
    repositories = {"experts": EXPERTS_REPOSITORY, "large": LARGE_REPOSITORY}
    cases = ["decode", "context", "batch", "prompt", "error", *repositories]
    arguments = parse_arguments(__doc__, cases)
    llama_cpp.llama_log_set(_silence, None)
    llama_cpp.llama_backend_init()
    for case in arguments.cases:
        print(f"{case}:")
        file = functools.partial(small_file, arguments.data)
        if case in repositories:
            file = functools.partial(converted_file, repositories[case], arguments.data)
        getattr(Bench(file, arguments.data, arguments.rounds), case)()


if __name__ == "__main__":
    main()
