"""Which layers of a model are of which kind."""

from collections.abc import Callable, Sequence

from ..._settings import Settings

_FULL = "full_attention"


def layers_of_kind(
    config: Settings, kind: str, layers: int, by_default: Callable[[int], bool]
) -> list[bool]:
    """For each layer, whether `layer_types` calls it `kind`. The others have full attention."""
    if (kinds := config.get("layer_types")) is None:
        return [by_default(layer) for layer in range(layers)]
    is_list = isinstance(kinds, list) and len(kinds) == layers
    if not is_list or any(each not in (kind, _FULL) for each in kinds):
        raise config.invalid("layer_types", f"{_FULL} or {kind} for each of {layers} layers")
    return [each == kind for each in kinds]


def read_flags(config: Settings, name: str, layers: int) -> list[bool]:
    """A list with a truth value for each layer."""
    flags = config.get(name)
    if not isinstance(flags, list) or len(flags) < layers or any(x not in (0, 1) for x in flags):
        raise config.invalid(name, f"a 0 or a 1 for each of {layers} layers")
    return [bool(each) for each in flags[:layers]]


def read_windows(
    config: Settings, layers: int, slides: Callable[[int], bool] = lambda layer: True
) -> Sequence[int | None]:
    """For each layer, how many tokens it sees. `slides` decides where `layer_types` does not."""
    if config.get("sliding_window", 0) == 0:
        return [None] * layers
    window = config.count("sliding_window")
    sliding = layers_of_kind(config, "sliding_attention", layers, slides)
    return [window if each else None for each in sliding]


def read_window_pattern(config: Settings, layers: int, period: int) -> Sequence[int | None]:
    """Every so many layers, one sees all tokens. GGUF may also list the ones that slide."""
    name = "sliding_window_pattern"
    if isinstance(config.get(name), list):
        return read_windows(config, layers, read_flags(config, name, layers).__getitem__)
    period = config.count(name, period)
    return read_windows(config, layers, lambda layer: (layer + 1) % period != 0)
