"""The settings in effect, each with its source."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import click

from ggrt.cli import terminal
from ggrt.cli.options.defaults import source_of
from ggrt.cli.options.sampling import flag_for
from ggrt.cli.reports.plan import expert_cache_mib
from ggrt.graph import ops
from ggrt.runtime.header import Header
from ggrt.runtime.settings import Settings, Source
from ggrt.sampling.defaults import KEYS
from ggrt.sampling.settings import Sampling
from ggrt.scheduler.expert_cache import cacheable_layers
from ggrt.scheduler.memory import Fit

_ROPE_TEMPLATES = {
    "rope_freq_base": "base {:.10g}",
    "rope_scaling": "scaling {}",
    "rope_scale": "factor {:g}",
    "yarn_orig_ctx": "original context {}",
    "rope_freqs": "a factor for each frequency",
}
_CORRECTING = {  # the parameters that replace each of RoPE's keys
    "freq_base": ("rope_freq_base",),
    "scaling.type": ("rope_scaling", "rope_scale", "rope_freq_scale"),
    "scaling.factor": ("rope_scale", "rope_freq_scale"),
    "scaling.original_context_length": ("yarn_context",),
}
_ALWAYS_REPORTED = "temperature", "top_k", "top_p", "min_p"


class Setting(NamedTuple):
    value: Any
    source: str  # a `Source`, a variable, or the configuration file and its table

    def shown(self, template: str = "{}") -> str:
        return f"{template.format(self.value)} ({self.source})"


def settings_in_effect(model: Header, fit: Fit, asked: Settings) -> dict[str, Setting]:
    context = _asked_context(model, asked)
    if fit.plan.work.flexible and fit.context != context.value:
        context = Setting(fit.context, Source.FITTED)
    return {
        "context": context,
        **_cache(asked),
        **_placement(model, fit),
        **_expert_cache(fit),
        **_rope(model),
    }


def note_job_settings(model: Header, asked: Settings, context: int) -> None:
    """Report a job's settings. It places its own layers, and its input may decide its context."""
    if not asked.mmap:
        terminal.warning("--no-mmap can have no effect: this command copies layers out of the file as needed")
    chosen = _asked_context(model, asked)
    settings = {**({"context": chosen} if context == chosen.value else {}), **_cache(asked), **_rope(model)}
    for line in settings_lines(settings):
        terminal.note(line)


def settings_lines(settings: Mapping[str, Setting]) -> Iterator[str]:
    if "context" in settings:
        yield f"context: {settings['context'].shown()}"
    yield f"cache: {settings['cache_type_k'].shown('K {}')}, {settings['cache_type_v'].shown('V {}')}"
    if "gpu_layers" in settings:
        yield f"placement: {', '.join(_placement_phrases(settings))}"
    if "moe_cache_mib" in settings:
        yield f"expert cache: {', '.join(_expert_cache_phrases(settings))}"
    rope = [settings[name].shown(template) for name, template in _ROPE_TEMPLATES.items() if name in settings]
    yield f"RoPE: {', '.join(rope) or 'none'}"


def sampling_in_effect(model: Header, sampling: Sampling, from_file: Collection[str]) -> dict[str, Setting]:
    """Return the main sampling settings, and any other that a model can give and that is not the default."""
    found = {}
    for field, key in KEYS.items():
        parameters = (field, "sampler_letters") if field == "samplers" else (field,)
        source = _corrected(model, key) if field in from_file else _source(*parameters)
        if source is not Source.DEFAULT or field in _ALWAYS_REPORTED:
            value = getattr(sampling, field)
            name = flag_for(field).lstrip("-")
            found[name] = Setting(";".join(value) if field == "samplers" else value, source)
    return found


def sampling_line(model: Header, sampling: Sampling, from_file: Collection[str]) -> str:
    phrases = [
        f"{name} {setting.shown('{}' if isinstance(setting.value, str) else '{:g}')}"
        for name, setting in sampling_in_effect(model, sampling, from_file).items()
    ]
    return f"sampling: {', '.join(phrases)}"


def _placement_phrases(settings: Mapping[str, Setting]) -> Iterator[str]:
    yield settings["gpu_layers"].shown(f"offloaded {{}}/{settings['layer_count'].value} layers to GPU")
    if settings["cpu_moe_blocks"].value:
        yield settings["cpu_moe_blocks"].shown("experts of the first {} blocks on the CPU")
    if not settings["kv_offload"].value:
        yield settings["kv_offload"].shown("cache on the CPU")
    if settings["tensor_overrides"].value:
        yield settings["tensor_overrides"].shown("-ot rules: {}")


def _expert_cache_phrases(settings: Mapping[str, Setting]) -> Iterator[str]:
    yield settings["moe_cache_mib"].shown("{} MiB")
    if slots := settings["cached_experts"].value:
        yield f"{slots} of each block's {settings['expert_count'].value} experts"


def _asked_context(model: Header, asked: Settings) -> Setting:
    if asked.context:
        return Setting(asked.context, _source("context"))
    trained = model.hyperparameters.trained_context
    return Setting(trained, _corrected(model, _key(model, "context_length")))


def _cache(asked: Settings) -> dict[str, Setting]:
    return {
        "cache_type_k": Setting(asked.key_type.name.lower(), _source("key_type")),
        "cache_type_v": Setting(asked.value_type.name.lower(), _source("value_type")),
    }


def _placement(model: Header, fit: Fit) -> dict[str, Setting]:
    placement, machine = fit.plan.placement, fit.machine
    if machine.offload.gpus:
        layers = Source.FITTED if machine.fit_layers else _source("gpu_layers")
    else:
        flags = click.get_current_context().params
        layers = _source(*(name for name, off in (("gpu_layers", 0), ("devices", ())) if flags[name] == off))
    experts = _source("cpu_moe", "cpu_moe_blocks")
    if placement.host_expert_blocks > machine.offload.host_experts:
        experts = Source.FITTED
    return {
        "gpu_layers": Setting(placement.gpu_layers, layers),
        "layer_count": Setting(
            model.graph.head_segment, model.metadata.source_of(_key(model, "block_count"))
        ),
        "cpu_moe_blocks": Setting(placement.host_expert_blocks, experts),
        "kv_offload": Setting(not placement.offload.host_cache, _source("kv_offload")),
        "tensor_overrides": Setting(len(placement.offload.overrides), _source("rules")),
    }


def _expert_cache(fit: Fit) -> dict[str, Setting]:
    """Return the expert cache's size, if the placement could have one."""
    plan = fit.plan
    layers = plan.cached_layers or cacheable_layers(plan.graph, plan.placement)
    if not (layers and plan.work.may_cache_experts):
        return {}
    source = source_of("moe_cache_mib") or Source.FITTED
    return {
        "moe_cache_mib": Setting(expert_cache_mib(fit), source),
        "cached_experts": Setting(layers[0].slots, source),
        "expert_count": Setting(layers[0].experts, Source.METADATA),
    }


def _rope(model: Header) -> dict[str, Setting]:
    """Return RoPE's settings, from the values that the architecture read as it built its graph."""
    rope = next((node.op for node in model.graph.nodes if isinstance(node.op, ops.Rope)), None)
    if rope is None:
        return {}

    def setting(*names: str) -> Setting:
        keys = [_key(model, f"rope.{name}") for name in names]
        value = next(filter(None, (model.metadata.used[key] for key in keys)), 1.0)
        return Setting(value, _corrected(model, *keys))

    scaling, factor = setting("scaling.type"), setting("scaling.factor", "scale_linear")
    found = {"rope_freq_base": setting("freq_base"), "rope_scaling": scaling}
    if scaling.source is factor.source is Source.DEFAULT:
        found["rope_scaling"] = Setting("none", Source.DEFAULT)
    elif scaling.value != "none":
        found["rope_scale"] = factor
    if scaling.value == "yarn":
        found["yarn_orig_ctx"] = setting("scaling.original_context_length")
    if rope.divisors:
        found["rope_freqs"] = Setting(True, Source.METADATA)
    return found


def _key(model: Header, name: str) -> str:
    return model.hyperparameters.key(name)


def _source(*parameters: str) -> str:
    return next(filter(None, map(source_of, parameters)), Source.DEFAULT)


def _corrected(model: Header, *keys: str) -> str:
    """Return the source of a setting in the metadata. If that was corrected, it is whatever corrected it."""
    if (source := model.metadata.source_of(*keys)) is not Source.FLAG:
        return source
    return _source(*_CORRECTING.get(keys[0].partition(".rope.")[2], ()), "overrides")
