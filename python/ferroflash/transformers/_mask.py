"""The mask that a model builds once a forward pass and hands to every layer, so that no layer waits for the GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import sdpa_mask

from .._compat import is_traced
from ._offsets import offsets_of
from ._pattern import MaskFunction, Pattern, read
from ._plan import Shape, explicit, key_ranges, masked, plan, window_of
from ._refusals import inexpressible
from ._routes import OPEN, Dense, Masked, Packed, Route

# Model types that do not support flash attention. They may compute with their masks, and so get the tensors of "sdpa".
NEED_TENSORS: set[str] = set()
# Model types whose layers come with an `is_causal` that contradicts their masks.
MISLABELLED = {
    *("aimv2_text_model", "clip_text_model", "clipseg_text_model", "lightglue", "metaclip_2_text_model"),
    *("owlv2_text_model", "owlvit_text_model", "pegasus_x", "phi4_multimodal_vision", "videoprism_text_model"),
    "xclip_text_model",
}


class Mask:
    """Stands where transformers has a (batch, 1, queries, keys) tensor.

    It is no dataclass, since FSDP would copy that for each layer, and so drop what the first layer has found.
    """

    ndim = 4

    def __init__(
        self,
        pattern: Pattern,
        shape: Shape,
        used: int | Tensor,
        padding: Tensor | None,
        device: torch.device,
        binding: bool = True,
    ) -> None:
        self.pattern, self.shape, self.used, self.padding, self.device = pattern, shape, used, padding, device
        # Whether it holds even for a layer whose `is_causal` says otherwise.
        self.binding = binding
        self.route: Route = plan(pattern, shape, used, padding, device)
        self.variants: dict[tuple[bool, torch.device], Route] = {}
        batch, _, queries, _ = shape
        # Whether the queries are the last of the used keys. Otherwise they may be another sequence altogether.
        self.positional = pattern.causal or self.route.window != OPEN
        # Whether `position_ids` may yet cut the batch. As in the flash path of transformers, that takes a single row.
        self.searchable = (
            isinstance(self.route, Dense)
            and not self.route.padded
            and used == queries > 1
            and batch == 1
            and (padding is None or pattern.causal)
        )

    def __getitem__(self, index: object) -> Tensor:
        return self.tensor()[index]

    def tensor(self) -> Tensor:
        """As "sdpa" has it: true where a query sees a key."""
        pattern, key = self.pattern, torch.arange(self.shape[3], device=self.device)
        ranges = key_ranges(pattern.causal, window_of(pattern, self.shape), self.shape, self.used, self.device)
        seen = (ranges[:, :1] <= key) & (key < ranges[:, 1:])
        if self.padding is not None:
            seen = seen & self.padding.to(self.device)[:, None, None]
        if pattern.sequences is not None:
            sequences = pattern.sequences.to(self.device)
            seen = seen & (sequences[:, None, :, None] == sequences[:, None, None])
        return seen.expand(self.shape)

    def beside_bias(self, causal: bool, device: torch.device) -> Masked:
        if self.pattern.sequences is not None:
            return explicit(self.tensor().to(device), False)
        padding = self.padding if self.route.padded else None
        return masked(causal, window_of(self.pattern, self.shape), self.shape, self.used, padding, device)

    def find_sequences(self, position_ids: Tensor) -> None:
        """As for flash-attn, a return to the lowest position starts a sequence, also where the mask does not say so."""
        batch, _, queries, keys = self.shape
        if queries != keys or position_ids.shape not in ((1, keys), (batch, keys)):
            return
        self.searchable = False
        starts = (position_ids[:, 1:] == position_ids.amin(1, keepdim=True)).expand(batch, -1)
        if is_traced(starts) or starts.any():
            offsets = offsets_of(starts.to(self.device))
            self.route = Packed(self.route.causal, self.route.window, offsets, offsets)
            self.pattern = Pattern(
                self.pattern.causal, self.pattern.left, self.pattern.right, pad(starts.cumsum(1), (1, 0))
            )
            self.padding, self.variants = None, {}

    def route_for(self, causal: bool, device: torch.device) -> Route:
        """For a layer on another device, or whose `is_causal` differs. Like flash-attn, we obey the layer."""
        pattern, (_, _, queries, keys) = self.pattern, self.shape
        if self.binding or queries == 1 or (causal and queries != keys):
            causal = pattern.causal
        if causal == pattern.causal and device == self.device:
            return self.route
        if (causal, device) not in self.variants:
            if causal != pattern.causal:
                pattern = Pattern(causal, pattern.left, pattern.left, pattern.sequences)
            self.variants[causal, device] = plan(pattern, self.shape, self.used, self.padding, device)
        return self.variants[causal, device]


class Explicit:
    """A mask that is no pattern, such as chunks, or image tokens that see each other."""

    ndim = 4

    def __init__(self, tensor: Tensor) -> None:
        self.seen, self.shape, self.route = tensor, tensor.shape, explicit(tensor, True)

    def __getitem__(self, index: Any) -> Tensor:
        return self.seen[index]

    def tensor(self) -> Tensor:
        return self.seen

    def route_on(self, device: torch.device) -> Masked:
        return self.route if device == self.seen.device else explicit(self.seen.to(device), False)


def make_mask(**arguments: Any) -> Mask | Explicit | Tensor | None:
    """The function for `AttentionMaskInterface`."""
    given = arguments.get("attention_mask")
    if isinstance(given, (Mask, Explicit)):  # `generate` builds it ahead of a compiled step.
        return given
    if getattr(arguments.get("config"), "model_type", None) in NEED_TENSORS:
        return _as_for_sdpa(arguments)
    mask = _recognised(**arguments)
    if mask is None:
        return Explicit(sdpa_mask(**arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}))
    return mask


def _as_for_sdpa(arguments: dict[str, Any]) -> Tensor | None:
    """There, no mask is causal from the top left. Here it is so from the bottom right."""
    queries = arguments["q_length"] if "q_length" in arguments else arguments["cache_position"].shape[0]
    is_alike = queries == 1 or queries == arguments["kv_length"]
    tensor: Tensor | None = sdpa_mask(**arguments if is_alike else arguments | {"allow_is_causal_skip": False})
    return tensor


def _recognised(
    batch_size: int,
    kv_length: int,
    mask_function: MaskFunction,
    q_length: int | None = None,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    cache_position: Tensor | None = None,
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    config: object = None,
    **_: Any,
) -> Mask | None:
    if q_length is None:  # Early versions of transformers give the queries' positions.
        if cache_position is None:
            raise TypeError("q_length and cache_position are None; expected one of them")
        q_length, device = cache_position.shape[0], cache_position.device
        q_offset = kv_offset if q_length == kv_length else cache_position[0]
    shape, device, pattern = (batch_size, 1, q_length, kv_length), torch.device(device), read(mask_function)
    if pattern is None:
        return None
    if (numbers := pattern.sequences) is not None:
        if attention_mask is not None or numbers.shape != (batch_size, kv_length) or q_length != kv_length:
            return None
        if use_vmap and (is_traced(numbers) or _are_scattered(numbers)):  # The model has numbered them itself.
            return None
    is_aligned = q_length != kv_length and (pattern.causal or 0 <= pattern.left < kv_length - 1)
    used = q_offset + (q_length - kv_offset) if is_aligned else kv_length
    padding = None if attention_mask is None else _padding(attention_mask, batch_size, kv_offset, kv_length)
    is_plain = allow_is_causal_skip or allow_is_bidirectional_skip or (numbers is not None and not use_vmap)
    return Mask(pattern, shape, used, padding, device, binding=not is_plain or _decides_causality(config))


def _are_scattered(numbers: Tensor) -> bool:
    """Whether the tokens of some sequence do not lie together."""
    return bool((numbers.diff().count_nonzero(1) != numbers.sort().values.diff().count_nonzero(1)).any())


def _decides_causality(config: object) -> bool:
    """Whether the masks of this config are right whatever the layers say."""
    return (
        getattr(config, "model_type", None) in MISLABELLED
        or getattr(config, "is_causal", None) is False
        or getattr(config, "use_bidirectional_attention", None) in (True, "all")
    )


def _padding(attention_mask: Tensor, batch: int, first: int, keys: int) -> Tensor:
    if attention_mask.ndim != 2 or attention_mask.shape[0] != batch:
        raise inexpressible(f"an attention_mask of shape {tuple(attention_mask.shape)} in a batch of {batch}")
    if first or attention_mask.shape[1] > keys:
        attention_mask = attention_mask[:, first : first + keys]
    if attention_mask.shape[1] < keys:
        attention_mask = pad(attention_mask, (0, keys - attention_mask.shape[1]))
    return attention_mask.bool()
