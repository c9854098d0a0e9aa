//! Checks a write, and launches it.

use super::NewTokens;
use crate::error::{Result, require};
use crate::inputs::{CACHE_NAMES, DESCALE_NAMES};
use crate::queue::Queue;
use crate::raw::View;
use crate::raw::shapes::expect;
use crate::raw::validate::{descale, list, operand, writable};
use crate::{DType, Error, Limits};
use ferroflash_kernels::append::slots::{KERNELS, Params};
use ferroflash_kernels::append::{Caches, LARGEST_DIM};
use ferroflash_kernels::params::Divisor;
use ferroflash_kernels::variants::Kernel;

pub(super) struct Plan {
    params: Params,
    kernel: &'static Kernel,
    tokens: u32,
}

impl Plan {
    pub fn new(new: &NewTokens<View>, k_cache: View, v_cache: Option<View>, limits: &Limits) -> Result<Self> {
        let (shape, of_cache, dtype) = (new.k.shape(), k_cache.shape(), new.k.dtype());
        let &[tokens @ ..0x8000_0000, heads @ 1..0x4000_0000, _] = shape else {
            return Err(Error::invalid("the shape of k", format_args!("{shape:?}"), "three axes: tokens, heads, dim"));
        };
        let &[pages, page_size @ ..0x4000_0000, _, _] = of_cache else {
            let accepted = "four axes: pages, page size, heads, dim";
            return Err(Error::invalid("the shape of k_cache", format_args!("{of_cache:?}"), accepted));
        };
        let slots = pages.saturating_mul(page_size);
        require!(slots < 1 << 31, "the number of slots", "{pages} * {page_size}", "under 2^31");
        require!(matches!(dtype, DType::F16 | DType::Bf16), "the type of k", "{dtype}", "f16 or bf16");
        let numbers = new.slot_mapping.dtype();
        require!(matches!(numbers, DType::I32 | DType::I64), "the type of slot_mapping", "{numbers}", "i32 or i64");
        expect("slot_mapping", &new.slot_mapping, numbers, &[tokens])?;
        require!(new.v.is_some() == v_cache.is_some(), "one of v and v_cache", "missing", "both or neither");
        require!(new.v.is_some() || new.descales[1].is_none(), "v_descale", "given without v", "it only beside v");

        let cached = if k_cache.dtype() == DType::E4m3 { DType::E4m3 } else { dtype };
        let (mut sources, quantises, heads_u32) = ([Default::default(); 2], (cached != dtype).into(), heads as u32);
        let mut caches =
            Caches { tensors: sources, descales: Default::default(), dims: [0; 2], heads: heads_u32, quantises };
        for (i, (tensor, cache)) in [(new.k, k_cache)].into_iter().chain(new.v.zip(v_cache)).enumerate() {
            let (name, dim, step) = (["k", "v"][i], tensor.shape().last().map_or(0, |&dim| dim), 16 / cached.bytes());
            expect(name, &tensor, dtype, &[tokens, heads, dim])?;
            let fits = dim.is_multiple_of(step) && dim <= LARGEST_DIM;
            require!(fits, "the dim of {name}", "{dim}", "a multiple of {step} up to {LARGEST_DIM}");
            expect(CACHE_NAMES[i], &cache, cached, &[pages, page_size, heads, dim])?;
            writable(CACHE_NAMES[i], &cache)?;
            if let (name, Some(given)) = (DESCALE_NAMES[1 + i], &new.descales[i]) {
                require!(cached != dtype, "{name}", "given for a cache of {cached}", "it only for one of e4m3");
                expect(name, given, DType::F32, &[heads])?;
                caches.descales[i] = descale(name, Some(given))?;
            }
            (sources[i], caches.tensors[i]) = (operand(name, &tensor)?, operand(CACHE_NAMES[i], &cache)?);
            caches.dims[i] = dim as u32;
        }
        let params = Params {
            sources,
            caches,
            list: list("slot_mapping", &new.slot_mapping)?,
            is_i64: (numbers == DType::I64).into(),
            slots: slots as u32,
            page_size: Divisor::new(page_size.max(1) as u32),
        };
        let kernel = &KERNELS[2 * usize::from(limits.compute_capability == (9, 0)) + usize::from(dtype == DType::Bf16)];
        Ok(Self { params, kernel, tokens: tokens as u32 })
    }

    pub fn launch(&self, queue: &mut impl Queue) -> Result<()> {
        queue.launch_promptly(self.kernel, self.tokens, &self.params)
    }
}
