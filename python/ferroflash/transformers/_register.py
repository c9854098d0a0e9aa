"""Enters the implementation in the tables of transformers, and checks each model that asks for it.

transformers takes any name with "flash" in it for one of the packages that it knows. It and the libraries above it
then import that package, and some models drop their masks. So models run under another name. There are no hooks for
renaming or checking, hence the wrapped methods.
"""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig, PreTrainedModel

from ._admission import is_bystander, is_fit, note_part
from ._attention import attention
from ._continuous import PAGED, register_paged
from ._flash_paths import keep_flash_paths
from ._layer_tables import extend_layer_tables, switch_layers
from ._mask import NEED_TENSORS, make_mask

PUBLIC_NAME, NAME = "ferroflash", "ferro"


@functools.cache
def register() -> None:
    """Makes "ferroflash" an attention implementation of transformers. Further calls do nothing."""
    for name in (NAME, PUBLIC_NAME):
        AttentionInterface.register(name, attention)
        AttentionMaskInterface.register(name, make_mask)
    register_paged(NAME)
    _rename_in_configs()
    _judge_sourceless_classes_by_their_bases()
    _check_on_construction()
    _check_on_switching()


def _renamed(choice: Any) -> Any:
    if isinstance(choice, dict):
        return {key: _renamed(value) for key, value in choice.items()}
    return {PUBLIC_NAME: NAME, PAGED + PUBLIC_NAME: PAGED + NAME}.get(choice, choice)


def _with_sub_configs(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), PretrainedConfig):
            yield from _with_sub_configs(part)


def _rename_in_configs() -> None:
    original = PretrainedConfig._attn_implementation
    PretrainedConfig._attn_implementation = original.setter(lambda config, name: original.fset(config, _renamed(name)))


def _has_source(kind: type) -> bool:
    try:
        inspect.getsource(sys.modules[kind.__module__])
    except (KeyError, OSError, TypeError):
        return False
    return True


def _judge_sourceless_classes_by_their_bases() -> None:
    """transformers searches a class's file for the use of `AttentionInterface`, and a notebook has no file."""
    original = PreTrainedModel._can_set_attn_implementation.__func__

    def can_set(kind: type) -> bool:
        for base in kind.__mro__:
            if base is not PreTrainedModel and issubclass(base, PreTrainedModel) and _has_source(base):
                return bool(original(base))
        return True

    PreTrainedModel._can_set_attn_implementation = classmethod(can_set)


def _unfit(model: Any) -> ValueError:
    return ValueError(
        f'{type(model).__name__} cannot take attn_implementation="{PUBLIC_NAME}", which needs a model that supports '
        '"sdpa" or flash attention through AttentionInterface; use "sdpa" or "eager". For a model of several '
        f'parts, a dict such as {{"text_config": "{PUBLIC_NAME}"}} chooses some of them'
    )


def _admit(model: Any) -> bool:
    """False for a part that has no use for it."""
    if not is_fit(model):
        if is_bystander(model):
            return False
        raise _unfit(model)
    for config in _with_sub_configs(model.config):
        if config is not model.config:
            note_part(config)
    if not model._supports_flash_attn:
        NEED_TENSORS.add(model.config.model_type)
    keep_flash_paths(type(model), NAME)
    extend_layer_tables(type(model), NAME)
    return True


def _check_on_construction() -> None:
    original = PreTrainedModel._check_and_adjust_attn_implementation

    @functools.wraps(original)
    def choose(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> Any:
        # A config may be older than the call of `register`.
        for config in _with_sub_configs(model.config):
            if config._attn_implementation == PUBLIC_NAME:
                config._attn_implementation_internal = NAME
        if _renamed(attn_implementation) != NAME:
            return original(model, attn_implementation, *args, **kwargs)
        return NAME if _admit(model) else original(model, None, *args, **kwargs)

    PreTrainedModel._check_and_adjust_attn_implementation = choose


def _switch_copies(parts: list[Any]) -> None:
    """transformers overlooks a part that has a copy of its parent's config, as T5's two stacks do."""
    for parent in parts:
        for part in parent.children():
            is_copy = isinstance(part, PreTrainedModel) and type(part.config) is type(parent.config)
            if is_copy and NAME in (part.config._attn_implementation, parent.config._attn_implementation):
                part.config._attn_implementation_internal = parent.config._attn_implementation


def _check_on_switching() -> None:
    """transformers checks only the outermost model, and only warns if nothing can be switched."""
    original = PreTrainedModel.set_attn_implementation

    @functools.wraps(original)
    def switch(model: Any, attn_implementation: str | dict[str, Any], *args: Any, **kwargs: Any) -> None:
        choice = _renamed(attn_implementation)
        parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
        before = [(config, config._attn_implementation) for part in parts for config in _with_sub_configs(part.config)]
        original(model, choice, *args, **kwargs)
        _switch_copies(parts)
        switched = [part for part in parts if part.config._attn_implementation == NAME]
        try:
            if choice == NAME and not switched:
                raise _unfit(model)
            for part in switched:
                if not _admit(part):
                    part.config._attn_implementation_internal = next(old for own, old in before if own is part.config)
        except ValueError:
            for config, name in before:
                config._attn_implementation_internal = name
            raise
        for part in parts:
            switch_layers(part, NAME)

    PreTrainedModel.set_attn_implementation = switch
