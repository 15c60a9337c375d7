"""Running SmolLM2-135M-Instruct, beside transformers: first token, decoding and memory."""

import compileall
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from benchmarks.harness import Finished, medians, parse_arguments, report, run_python
from tests.support.store import serve

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Why is the sky blue?"
DECODED_TOKENS = 64
PEER_DTYPES = ("float32", "bfloat16")

DOWNLOAD = """
import sys
from huggingface_hub import snapshot_download
patterns = ["*config.json", "tokenizer.json", "special_tokens_map.json", "model.safetensors"]
snapshot_download(sys.argv[1], local_dir=sys.argv[2], allow_patterns=patterns)
"""

# Arguments: the folder, the dtype, how many tokens, the prompt and, to fetch first, a key prefix.
PEER = """
import inspect, json, sys, time
folder, dtype, count, prompt, *prefix = sys.argv[1:]
if prefix:
    import boto3
    from boto3.s3.transfer import TransferConfig, create_transfer_manager
    from botocore.config import Config
    client = boto3.client("s3", config=Config(max_pool_connections=32))
    with create_transfer_manager(client, TransferConfig(max_concurrency=32)) as transfers:
        listed = client.list_objects_v2(Bucket="bucket", Prefix=prefix[0])["Contents"]
        paths = {each["Key"]: folder + "/" + each["Key"].split("/")[-1] for each in listed}
        for done in [transfers.download("bucket", key, path) for key, path in paths.items()]:
            done.result()
import torch, transformers
transformers.logging.disable_progress_bar()
tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype))
messages = [{"role": "user", "content": prompt}]
encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
ids, tokens, times, cache = encoded["input_ids"], [], [], None
keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
with torch.inference_mode():  # a bare loop, without generate()'s bookkeeping
    for _ in range(int(count)):
        result = model(ids, use_cache=True, logits_to_keep=1, **{keyword: cache})
        ids, cache = result.logits.argmax(-1), getattr(result, keyword)
        tokens.append(int(ids))
        times.append(time.perf_counter())
rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0
print(json.dumps({"token_ids": tokens, "tokens_per_second": rate}))
"""


def download_model(repository: str, data: Path) -> Path:
    """A folder in the bucket that the loopback store serves."""
    folder = data / "models" / "bucket" / repository.rpartition("/")[2]
    if not (folder / "model.safetensors").exists():
        run_python("-c", DOWNLOAD, repository, folder)
        shutil.rmtree(folder / ".cache", ignore_errors=True)
    return folder


def converted_model(repository: str, data: Path) -> Path:
    """The model in Q8_0, by llama.cpp's converter, which comes only with llama.cpp's source."""
    path = data / "models" / "bucket" / f"{repository.rpartition('/')[2]}-Q8_0.gguf"
    if not path.exists():
        if not (source := os.environ.get("LLAMA_CPP_SOURCE")):
            sys.exit(f"{path} is not there yet; set LLAMA_CPP_SOURCE to a copy of llama.cpp")
        folder, draft = download_model(repository, data), path.with_suffix(".draft")
        options = "--outtype", "q8_0", "--outfile", draft
        run_python(Path(source, "convert_hf_to_gguf.py"), folder, *options)
        draft.rename(path)
    return path


def compile_sources() -> None:
    """As pip does when it installs a wheel. The peers have had the same."""
    for package in ("cache", "fs", "tensor_io", "engine", "cli"):
        spec = importlib.util.find_spec(f"millpond.{package}")
        assert spec and spec.origin
        compileall.compile_dir(Path(spec.origin).parent, quiet=1)


def ours(url: object, tokens: int, environment: Mapping[str, str]) -> Finished:
    options = ["--prompt", PROMPT, "--max-tokens", tokens, "--json"]
    return run_python("-m", "millpond.cli", "run", url, *options, environment=environment)


class Bench:
    def __init__(self, folder: Path, scratch: Path, store: Mapping[str, str], rounds: int) -> None:
        self.folder, self.scratch, self.store, self.rounds = folder, scratch, store, rounds
        self.url = f"s3://bucket/{folder.name}"
        self.warm_cache = {**store, "MILLPOND_CACHE_DIR": str(scratch / "warm")}
        self.first_token = ours(self.url, 2, self.warm_cache).result["token_ids"][0]

    def peer(self, dtype: str, tokens: int) -> Finished:
        return run_python("-c", PEER, self.folder, dtype, tokens, PROMPT)

    def seconds(self, finished: Finished) -> float:
        if finished.result["token_ids"][0] != self.first_token:
            sys.exit("the contenders disagree on the first token")
        return finished.seconds

    def cold(self) -> None:
        def ours_cold(*empty_folders: str) -> float:
            with tempfile.TemporaryDirectory(dir=self.scratch) as empty:
                folders = {name: os.path.join(empty, name) for name in empty_folders}
                return self.seconds(ours(self.url, 1, {**self.store, **folders}))

        def peer_cold(dtype: str) -> float:
            with tempfile.TemporaryDirectory(dir=self.scratch) as empty:
                arguments = empty, dtype, 1, PROMPT, f"{self.folder.name}/"
                return self.seconds(run_python("-c", PEER, *arguments, environment=self.store))

        contenders = {
            "kernels cached": lambda: ours_cold("MILLPOND_CACHE_DIR"),
            "first-ever run": lambda: ours_cold("MILLPOND_CACHE_DIR", "XDG_CACHE_HOME"),
            **{dtype: lambda dtype=dtype: peer_cold(dtype) for dtype in PEER_DTYPES},
        }
        seconds = medians(contenders, rounds=self.rounds)
        best = min(seconds[dtype] for dtype in PEER_DTYPES)
        for name in ("kernels cached", "first-ever run"):
            claim = f"first token with imports, cold, {name}: times faster"
            report(claim, best / seconds[name], at_least=3)

    def warm(self) -> None:
        def ours_warm(staleness: str) -> float:
            environment = {**self.warm_cache, "MILLPOND_MAX_STALENESS": staleness}
            return self.seconds(ours(self.url, 1, environment))

        contenders = {
            "versions trusted": lambda: ours_warm("1h"),
            "versions confirmed": lambda: ours_warm("0"),
            **{d: lambda dtype=d: self.seconds(self.peer(dtype, 1)) for d in PEER_DTYPES},
        }
        seconds = medians(contenders, rounds=self.rounds)
        best = min(seconds[dtype] for dtype in PEER_DTYPES)
        for name in ("versions trusted", "versions confirmed"):
            claim = f"first token with imports, warm, {name}: times faster"
            report(claim, best / seconds[name], at_least=5)

    def startup(self) -> None:
        contenders = {"--help": lambda: run_python("-m", "millpond.cli", "--help").seconds}
        seconds = medians(contenders, rounds=3 * self.rounds)
        report("millpond --help, seconds", seconds["--help"], at_most=0.2)

    def decode(self) -> None:
        key = "tokens_per_second"
        contenders = {
            "millpond": lambda: ours(self.url, DECODED_TOKENS, self.warm_cache).result[key],
            **{
                d: lambda dtype=d: self.peer(dtype, DECODED_TOKENS).result[key] for d in PEER_DTYPES
            },
        }
        rates = medians(contenders, rounds=self.rounds)
        best = max(rates[dtype] for dtype in PEER_DTYPES)
        report("decoding: times faster", rates["millpond"] / best, at_least=2)

    def memory(self) -> None:
        checkpoint = (self.folder / "model.safetensors").stat().st_size

        def excess(environment: Mapping[str, str]) -> float:
            return (ours(self.url, DECODED_TOKENS, environment).peak_bytes - checkpoint) / 1e6

        def cold() -> float:
            with tempfile.TemporaryDirectory(dir=self.scratch) as empty:
                return excess({**self.store, "MILLPOND_CACHE_DIR": empty})

        contenders = {"cold": cold, "warm": lambda: excess(self.warm_cache)}
        for name, figure in medians(contenders, rounds=self.rounds).items():
            report(f"peak memory, {name}: MB beyond the checkpoint", figure, at_most=350)


def main() -> None:
    arguments = parse_arguments(__doc__, ["cold", "warm", "startup", "decode", "memory"])
    folder = download_model(REPOSITORY, arguments.data)
    compile_sources()
    with (
        serve(folder.parents[1], profile="s3") as store,
        tempfile.TemporaryDirectory(dir=arguments.data) as scratch,
    ):
        bench = Bench(folder, Path(scratch), store.environment, arguments.rounds)
        for case in arguments.cases:
            print(f"{case}:")
            getattr(bench, case)()


if __name__ == "__main__":
    main()
