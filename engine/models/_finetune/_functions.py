"""The public functions. What they need is imported on use, to keep generating quick to start."""

import dataclasses
import itertools
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

from ....cache._settings import ConfigLike
from ....tensor_io.checkpoints._opening import opening_together
from .._budget._overhead import lean_config
from .._load import load_for_training, load_model
from .._loading import Progress, Url
from .._model import Model
from ._reports import FinetuneResult, StepReport

if TYPE_CHECKING:
    from ._recipe import Recipe


def finetune(
    url: Url,
    *,
    data: Url | Iterable[Url],
    output: Url,
    full: bool = False,
    adapter: Url | None = None,
    rank: int | None = None,
    alpha: float | None = None,
    targets: str | Iterable[str] = (),
    format: str | None = None,
    split: str | None = None,
    dtype: str | None = None,
    on_damage: Literal["raise", "skip"] = "raise",
    field: str | None = None,
    chat: bool = False,
    template_options: Mapping[str, Any] | None = None,
    validation: Url | Iterable[Url] | None = None,
    validation_split: str | None = None,
    hold_out: float = 0,
    validate_every: int | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int = 4,
    accumulate: int = 1,
    pack: bool = False,
    max_length: int = 512,
    learning_rate: float | None = None,
    schedule: str = "constant",
    warmup_steps: int = 0,
    weight_decay: float = 0.0,
    max_grad_norm: float = 1.0,
    shuffle: bool = True,
    seed: int = 0,
    save_every: int = 100,
    recompute: bool = False,
    precision: str = "full",
    device: str = "cpu",
    memory_budget: int | str | None = None,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = None,
    on_step: Callable[[StepReport], object] | None = None,
    comm: Any = None,
) -> FinetuneResult:
    """Train a LoRA adapter or, with `full`, the whole model at `url`. Call it again to resume.

    The arguments are the options of `millpond finetune`, and those of `load_model`. `on_step` is
    told of each step. Every rank of `comm` makes the same call and gets rank 0's result.
    """
    from ._data import Source
    from ._folders import Places
    from ._recipe import Recipe, require_count
    from ._run import Pace, TrainingRun, follow

    with opening_together(comm, url) as ranks, ExitStack() as stack:
        names = targets.replace(",", " ").split() if isinstance(targets, str) else list(targets)
        if steps is not None and epochs is not None:
            raise ValueError("`steps` and `epochs` both say how long to train; give one")
        if (full or adapter is not None) and (rank is not None or alpha is not None or names):
            other = "`full` trains none" if full else "`adapter` brings its own"
            raise ValueError(f"`rank`, `alpha` and `targets` describe a new adapter; {other}")
        if full and adapter is not None:
            raise ValueError("`full` cannot start from `adapter`; merge it, and train the result")
        urls, held_urls = _urls(data), _urls(validation)
        if not urls:
            raise ValueError("`data` is empty; name a file, glob or folder")
        if validation_split is not None and not held_urls:
            held_urls, split = urls, split or "train"
        if held_urls and hold_out:
            raise ValueError("`hold_out` takes the place of `validation`; give one")
        if validate_every is not None and not (held_urls or hold_out):
            raise ValueError("`validate_every` needs `validation` or `hold_out`")
        counts = {"steps": steps, "epochs": epochs, "validate_every": validate_every, "rank": rank}
        for name, value in (counts | {"save_every": save_every}).items():
            if value is not None:
                require_count(name, value)
        pace = Pace(steps, epochs or 1, save_every, validate_every or save_every, recompute)
        recipe = Recipe(
            full=full,
            rank=rank or 8,
            alpha=2.0 * (rank or 8) if alpha is None else alpha,
            targets=tuple(sorted(set(names))),
            field=field,
            chat=chat,
            template_options=dict(template_options or {}),
            hold_out=hold_out,
            batch_size=batch_size,
            accumulate=accumulate,
            pack=pack,
            max_length=max_length,
            learning_rate=(2e-5 if full else 2e-4) if learning_rate is None else learning_rate,
            schedule=schedule.lower(),
            warmup_steps=warmup_steps,
            weight_decay=weight_decay,
            max_grad_norm=max_grad_norm,
            shuffle=shuffle,
            seed=seed,
        )
        config = config if memory_budget is None else lean_config(config)
        places = Places(url, config, storage_options)
        model = load_for_training(
            url,
            **places.options(url),
            device=device,
            memory_budget=memory_budget,
            adapter=adapter,
            precision=precision,
            progress=progress,
            comm=ranks,
        )
        stack.enter_context(model)
        recipe = recipe if adapter is None else _starting_from_adapter(recipe, model)
        if ranks and ranks.rank:
            follow(model, recipe, ranks, recomputes=recompute)
            return ranks.broadcast()
        source = Source(urls, split, format, dtype, on_damage)
        held_out = source._replace(urls=held_urls, split=validation_split) if held_urls else None
        run = TrainingRun(
            model,
            recipe,
            pace,
            places,
            data=source,
            validation=held_out,
            output=output,
            ranks=ranks,
        )
        resumed_from, started, losses, validated = run.place.step, time.perf_counter(), [], {}
        for report in run:
            losses += [report.loss] if report.step else []
            if report.validation_loss is not None:
                validated[report.step] = report.validation_loss
            if on_step:
                on_step(report)
        result = FinetuneResult(
            output=run.output.url,
            steps=run.place.step,
            resumed_from=resumed_from,
            losses=losses,
            validation_losses=validated,
            truncated_records=run.truncated,
            seconds=time.perf_counter() - started,
        )
        return ranks.broadcast(result) if ranks else result


def marked_records(
    url: Url,
    *,
    data: Url | Iterable[Url],
    count: int = 3,
    format: str | None = None,
    split: str | None = None,
    dtype: str | None = None,
    on_damage: Literal["raise", "skip"] = "raise",
    field: str | None = None,
    chat: bool = False,
    template_options: Mapping[str, Any] | None = None,
    max_length: int = 512,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[list[str]]:
    """The first records as `finetune` would read them, with ⟦ and ⟧ around what is learned.

    Each is a list of the sequences that it gives: usually one, and none if nothing is learned.
    """
    from ._data import Source
    from ._examples import ExampleMaker
    from ._folders import Places
    from ._recipe import Recipe, require_count

    require_count("count", count)
    options = dict(template_options or {})
    recipe = Recipe(field=field, chat=chat, template_options=options, max_length=max_length)
    places = Places(url, config, storage_options)
    model = load_model(url, **places.options(url))
    model.close()  # none of the weights is needed
    maker = ExampleMaker(model, recipe)
    source = Source(_urls(data), split, format, dtype, on_damage)
    examples = source.examples(maker, places)
    each = itertools.chain.from_iterable(examples.loader(1, shuffle=False, collate=list))
    if not (first := list(itertools.islice(each, count))):
        raise ValueError(f"{source.describe(places)} has no records; check `data`")
    return [list(map(maker.marked, example.sequences)) for example in first]


def merge_adapter(
    url: Url,
    *,
    adapter: Url,
    output: Url,
    dtype: Any = None,
    config: ConfigLike = None,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress = None,
) -> str:
    """Write the model with the adapter added into its weights, and return the folder's URL.

    The weights keep their type unless `dtype` names another. They pass through one at a time.
    """
    from ._folders import Places
    from ._merging import merge

    places = Places(url, config, storage_options)
    with load_for_training(url, adapter=adapter, progress=progress, **places.options(url)) as model:
        return merge(model, output, places, dtype)


def _urls(given: Url | Iterable[Url] | None) -> list[Url]:
    return [given] if isinstance(given, str | os.PathLike) else list(given or ())


def _starting_from_adapter(recipe: "Recipe", model: Model) -> "Recipe":
    import xxhash

    adapters, digest = model._parameters.adapters, xxhash.xxh3_128()
    for down, up, _ in adapters.values():
        digest.update(down.numpy().tobytes() + up.numpy().tobytes())
    first = next(iter(adapters.values()))
    ends = {name.rpartition(".")[2] for name in adapters}
    matching = [it for it in model._architecture.projections() if it.rpartition(".")[2] in ends]
    return dataclasses.replace(
        recipe,
        adapter=digest.hexdigest(),
        rank=len(first.down),
        alpha=first.scale * len(first.down),
        targets=tuple(sorted(ends if len(matching) == len(adapters) else adapters)),
    )
