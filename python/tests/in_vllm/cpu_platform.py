"""vLLM's CPU platform without its compiled library. Unlike the stock one, it honours the chosen backend."""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability

# The worker and the sampler call these operators unconditionally.
_library = torch.library.Library("_C", "FRAGMENT")
_library.impl(_library.define("init_cpu_memory_env(int[] nodes) -> ()"), lambda _: None, "CompositeExplicitAutograd")
_library.impl(_library.define("greedy_argmax(Tensor logits) -> Tensor"), lambda logits: logits.argmax(-1), "CPU")
_library.define("gelu_new(Tensor(a!) out, Tensor x) -> ()")  # GPT-2 looks it up, and then does not call it.

# On a processor with AMX, vLLM hands small matrices to its compiled library without checking that it is there.
torch.cpu._is_amx_tile_supported = lambda: False


def _slots(tokens, _capacity, offsets, positions, pages, _stride, slots, page_size, *_):
    request = torch.repeat_interleave(offsets.diff().long())
    slots[:tokens] = pages[request, positions // page_size] * page_size + positions % page_size
    slots[tokens:] = -1


def _accept_drafts(accepted, ends, drafts, wanted, bonus, *_, **__):
    for request, (start, end) in enumerate(zip([0, *ends[:-1].tolist()], ends.tolist(), strict=True)):
        agreed = int((drafts[start:end] == wanted[start:end]).cumprod(0).sum())
        accepted[request, : agreed + 1] = torch.cat([wanted[start:end], bonus[request]])[: agreed + 1]


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        pass

    @classmethod
    def register_triton_kernel_overrides(cls):
        from vllm.triton_utils.dispatcher import register_kernels

        register_kernels(
            {
                "vllm.v1.worker.block_table.ComputeSlotMappingKernel.kernel": _slots,
                "vllm.v1.sample.rejection_sampler.rejection_greedy_sample_kernel": _accept_drafts,
            }
        )

    @classmethod
    def check_and_update_config(cls, config):
        """The stock platform turns these off for MLA."""
        kept = config.scheduler_config.enable_chunked_prefill, config.cache_config.enable_prefix_caching
        tokens = config.scheduler_config.max_num_batched_tokens
        super().check_and_update_config(config)
        config.scheduler_config.enable_chunked_prefill, config.cache_config.enable_prefix_caching = kept
        config.scheduler_config.max_num_batched_tokens = tokens

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        backend = selected_backend.get_class()
        options = attn_selector_config._asdict()
        if reasons := backend.validate_configuration(device_capability=DeviceCapability(9, 0), **options):
            raise ValueError(f"{selected_backend.name} is not valid for this configuration: {reasons}")
        return ".".join(backend.full_cls_name())

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config):
        from vllm.config import get_current_vllm_config

        return get_current_vllm_config().attention_config.mla_prefill_backend.get_class()
