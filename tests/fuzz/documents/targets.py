"""One way into each parser of a structured file: graphs, models' files, traces and configs.

Whatever the bytes, a target returns or raises one of its refusals. Most take JSON, from which they
make the file, so that damage passes its checksums and framing and reaches what lies behind them.
"""

from collections.abc import Callable
from typing import NamedTuple

from . import cache_files, graphs, model_files

_REFUSALS = (ValueError, NotImplementedError)


class Target(NamedTuple):
    use: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]
    refusals: tuple[type[Exception], ...] = (ValueError,)


TARGETS = {
    "graph": Target(graphs.use_graph, graphs.graph_seeds),
    "graph_def": Target(graphs.use_graph_def, graphs.graph_def_seeds, _REFUSALS),
    "model": Target(model_files.use_model, model_files.model_seeds, _REFUSALS),
    "tokenizer": Target(model_files.use_tokenizer, model_files.tokenizer_seeds),
    "training_state": Target(model_files.use_state, model_files.state_seeds),
    "trace": Target(cache_files.use_trace, cache_files.trace_seeds),
    "trace_bytes": Target(cache_files.use_trace_bytes, cache_files.trace_bytes_seeds),
    "config": Target(cache_files.use_config, cache_files.config_seeds),
}
