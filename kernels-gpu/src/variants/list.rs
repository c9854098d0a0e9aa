//! The one list of forward kernels that ship. The tuning sweep's winners are the tiles here.

use super::MaxPolicy::{Conditional, Exact, Group, Speculative};
use super::RowSum::{Product, Rounded, Vector, Widened};
use super::{Masking, Room, RowSum, Variant};

pub(super) const HOPPER_128: Variant = Variant {
    head_dim: 128,
    value_dim: 128,
    keys: 128,
    warps: 8,
    fragments: 1,
    holds_queries: false,
    blocks: 1,
    reads_pages: true,
    gathers: false,
    splits: false,
    drops: false,
    masking: Masking::Window,
    stages: 2,
    query_stages: 2,
    room: Some(Room::Queries),
    has_ping_pong: true,
    max: Exact,
    row_sum: Vector,
    early_fragments: 0,
    tensor_scale: 0,
    tensor_rescale: 0,
};
pub(super) const HOPPER_64: Variant =
    Variant { head_dim: 64, value_dim: 64, holds_queries: true, stages: 3, ..HOPPER_128 };
const HOPPER_32: Variant = Variant { head_dim: 32, value_dim: 32, ..HOPPER_64 };
const HOPPER_64_LONG: Variant = Variant { warps: 12, holds_queries: false, ..HOPPER_64 };
const HOPPER_96: Variant = Variant { head_dim: 96, value_dim: 96, holds_queries: true, ..HOPPER_128 };
const HOPPER_96_LONG: Variant = Variant { warps: 12, keys: 96, holds_queries: false, ..HOPPER_96 };
const HOPPER_192: Variant =
    Variant { head_dim: 192, value_dim: 192, keys: 112, query_stages: 1, room: None, ..HOPPER_128 };
const HOPPER_192_128: Variant = Variant { head_dim: 192, query_stages: 1, room: Some(Room::Common), ..HOPPER_128 };
const HOPPER_256: Variant = Variant { head_dim: 256, value_dim: 256, keys: 64, ..HOPPER_192_128 };

const FP8: Variant = Variant { reads_pages: false, room: Some(Room::SecondLevel), ..HOPPER_128 };
const FP8_64: Variant = Variant { head_dim: 64, value_dim: 64, warps: 12, stages: 3, ..FP8 };
const FP8_64_SHORT: Variant = Variant { warps: 8, holds_queries: true, ..FP8_64 };
const FP8_128: Variant = Variant { warps: 12, keys: 96, stages: 4, ..FP8 };
const FP8_128_SHORT: Variant = Variant { holds_queries: true, stages: 4, query_stages: 1, ..FP8 };
const FP8_256: Variant = Variant { head_dim: 256, value_dim: 256, query_stages: 1, ..FP8 };

const AMPERE: Variant = Variant {
    keys: 64,
    warps: 4,
    fragments: 2,
    blocks: 2,
    query_stages: 1,
    room: None,
    has_ping_pong: false,
    ..HOPPER_128
};
pub(super) const AMPERE_128: Variant = Variant { keys: 32, ..AMPERE };
/// It takes every register, and two blocks do not fit an A100's shared memory.
const AMPERE_128_LARGE: Variant = Variant { reads_pages: false, ..AMPERE };
pub(super) const AMPERE_64: Variant = Variant { head_dim: 64, value_dim: 64, ..AMPERE };
const AMPERE_96: Variant = Variant { head_dim: 96, value_dim: 96, ..AMPERE };
const AMPERE_256: Variant = Variant { head_dim: 256, value_dim: 256, keys: 32, fragments: 1, ..AMPERE };
const AMPERE_192: Variant = Variant { head_dim: 192, value_dim: 192, holds_queries: true, ..AMPERE_256 };
const AMPERE_192_128: Variant = Variant { head_dim: 192, keys: 32, ..AMPERE };

/// For a multiprocessor whose shared memory holds one large block but not two small ones.
const fn doubled(tiles: Variant) -> Variant {
    Variant { warps: 2 * tiles.warps, blocks: 1, ..tiles }
}

pub(super) const fn speculative(tiles: Variant, row_sum: RowSum, early_fragments: usize) -> Variant {
    Variant { early_fragments, ..tiles.softmax(Speculative, row_sum) }
}

const fn dropping(tiles: Variant) -> Variant {
    Variant { drops: true, reads_pages: false, holds_queries: false, ..tiles }
}

const fn masked(tiles: Variant) -> Variant {
    Variant { masking: Masking::Custom, ..tiles }
}

/// The further warpgroup takes some of the consumers' registers.
const fn gathering(tiles: Variant) -> Variant {
    Variant { gathers: true, ..tiles }
}

/// Two CTAs on a multiprocessor, with blocks of so many `keys`.
const fn stepwise(tiles: Variant, keys: usize, stages: u32) -> Variant {
    Variant {
        blocks: 2,
        keys,
        stages,
        holds_queries: false,
        room: None,
        has_ping_pong: false,
        ..tiles.softmax(Conditional, Product)
    }
}

const fn splitting(tiles: Variant) -> Variant {
    Variant { splits: true, query_stages: 1, room: None, ..tiles }
}

/// The bias takes the shared memory of a stage.
const fn biased(tiles: Variant) -> Variant {
    Variant { masking: Masking::Bias, query_stages: 1, room: None, ..tiles }
}

/// With every option, and blocks of so many `keys`.
const fn general(tiles: Variant, keys: usize) -> Variant {
    Variant { drops: true, holds_queries: false, keys, ..biased(tiles) }
}

/// The paper's whole method, with so many sixteenths of the scaling on the tensor cores.
pub(super) const fn full(tiles: Variant, sixteenths: usize) -> Variant {
    Variant { tensor_scale: sixteenths, tensor_rescale: sixteenths, ..tiles.softmax(Group, Product) }
}

forward_kernels! {
    sm90_bf16_d64_vector: hopper, Bf16, Vector, HOPPER_64;
    sm90_bf16_d64_tensor: hopper, Bf16, Tensor, speculative(HOPPER_64, Widened, 2);
    sm90_bf16_d64_full: hopper, Bf16, TensorFull, HOPPER_64.softmax(Exact, Widened);
    sm90_bf16_d128_vector: hopper, Bf16, Vector, HOPPER_128;
    sm90_bf16_d128_tensor: hopper, Bf16, Tensor, speculative(HOPPER_128, Widened, 8);
    sm90_bf16_d128_full: hopper, Bf16, TensorFull, HOPPER_128.softmax(Exact, Widened);
    sm90_bf16_d256_vector: hopper, Bf16, Vector, HOPPER_256;
    sm90_bf16_d256_tensor: hopper, Bf16, Tensor, speculative(HOPPER_256, Product, 2);
    sm90_bf16_d256_full: hopper, Bf16, TensorFull, HOPPER_256.softmax(Exact, Product);
    sm90_bf16_d64_long: hopper, Bf16, Long, speculative(HOPPER_64_LONG, Widened, 0);
    sm90_bf16_d96: hopper, Bf16, Auto, speculative(HOPPER_96, Product, 6);
    sm90_bf16_d96_long: hopper, Bf16, Long, speculative(HOPPER_96_LONG, Product, 0);
    sm90_bf16_d192_128: hopper, Bf16, Auto, speculative(HOPPER_192_128, Rounded, 6);
    sm90_bf16_d192: hopper, Bf16, Auto, speculative(HOPPER_192, Rounded, 2);
    sm90_bf16_d256: hopper, Bf16, Auto, speculative(HOPPER_256, Rounded, 2);

    sm90_f16_d64_vector: hopper, F16, Vector, HOPPER_64;
    sm90_f16_d64_tensor: hopper, F16, Tensor, speculative(HOPPER_64, Widened, 2);
    sm90_f16_d64_full: hopper, F16, TensorFull, HOPPER_64.softmax(Exact, Widened);
    sm90_f16_d128_vector: hopper, F16, Vector, HOPPER_128;
    sm90_f16_d128_tensor: hopper, F16, Tensor, speculative(HOPPER_128, Widened, 8);
    sm90_f16_d128_full: hopper, F16, TensorFull, HOPPER_128.softmax(Exact, Widened);
    sm90_f16_d256_vector: hopper, F16, Vector, HOPPER_256;
    sm90_f16_d256_tensor: hopper, F16, Tensor, speculative(HOPPER_256, Product, 2);
    sm90_f16_d256_full: hopper, F16, TensorFull, HOPPER_256.softmax(Exact, Product);
    sm90_f16_d64_long: hopper, F16, Long, speculative(HOPPER_64_LONG, Widened, 0);
    sm90_f16_d96: hopper, F16, Auto, speculative(HOPPER_96, Product, 6);
    sm90_f16_d96_long: hopper, F16, Long, speculative(HOPPER_96_LONG, Product, 0);
    sm90_f16_d192_128: hopper, F16, Auto, speculative(HOPPER_192_128, Rounded, 6);
    sm90_f16_d192: hopper, F16, Auto, speculative(HOPPER_192, Rounded, 2);
    sm90_f16_d256: hopper, F16, Auto, speculative(HOPPER_256, Rounded, 2);

    sm90_bf16_d32_few_keys: hopper, Bf16, FewKeys, stepwise(HOPPER_32, 64, 4);
    sm90_bf16_d64_few_keys: hopper, Bf16, FewKeys, stepwise(HOPPER_64, 64, 3).softmax(Conditional, Widened);
    sm90_bf16_d64_few_keys_80: hopper, Bf16, FewKeys, stepwise(HOPPER_64, 80, 3);
    sm90_bf16_d64_split: hopper, Bf16, Split, splitting(speculative(HOPPER_64, Widened, 2));
    sm90_bf16_d128_split: hopper, Bf16, Split, splitting(speculative(HOPPER_128, Widened, 8));
    sm90_f16_d32_few_keys: hopper, F16, FewKeys, stepwise(HOPPER_32, 64, 4);
    sm90_f16_d64_few_keys: hopper, F16, FewKeys, stepwise(HOPPER_64, 64, 3).softmax(Conditional, Widened);
    sm90_f16_d64_few_keys_80: hopper, F16, FewKeys, stepwise(HOPPER_64, 80, 3);
    sm90_f16_d64_split: hopper, F16, Split, splitting(speculative(HOPPER_64, Widened, 2));
    sm90_f16_d128_split: hopper, F16, Split, splitting(speculative(HOPPER_128, Widened, 8));

    sm90_e4m3_d64_vector: hopper, E4m3, Vector, FP8_64;
    sm90_e4m3_d64_tensor: hopper, E4m3, Tensor, speculative(FP8_64, Widened, 0);
    sm90_e4m3_d64_short: hopper, E4m3, Short, speculative(FP8_64_SHORT, Widened, 2);
    sm90_e4m3_d128_vector: hopper, E4m3, Vector, FP8_128;
    sm90_e4m3_d128_tensor: hopper, E4m3, Tensor, speculative(FP8_128, Widened, 0);
    sm90_e4m3_d128_short: hopper, E4m3, Short, speculative(FP8_128_SHORT, Widened, 4);
    sm90_e4m3_d256_vector: hopper, E4m3, Vector, FP8_256;
    sm90_e4m3_d256_tensor: hopper, E4m3, Tensor, speculative(FP8_256, Widened, 0);

    sm80_bf16_d64_vector: ampere, Bf16, Vector, AMPERE_64;
    sm80_bf16_d64_tensor: ampere, Bf16, Tensor, AMPERE_64.softmax(Conditional, Product);
    sm80_bf16_d64_full: ampere, Bf16, TensorFull, full(AMPERE_64, 2);
    sm80_bf16_d128_vector: ampere, Bf16, Vector, AMPERE_128;
    sm80_bf16_d128_tensor: ampere, Bf16, Tensor, AMPERE_128.softmax(Conditional, Product);
    sm80_bf16_d128_full: ampere, Bf16, TensorFull, Variant { reads_pages: false, ..full(AMPERE_128, 2) };
    sm80_bf16_d128: ampere, Bf16, Auto, AMPERE_128_LARGE.softmax(Conditional, Rounded);
    sm80_bf16_d256_vector: ampere, Bf16, Vector, AMPERE_256;
    sm80_bf16_d256_tensor: ampere, Bf16, Tensor, AMPERE_256.softmax(Conditional, Product);
    sm80_bf16_d256_full: ampere, Bf16, TensorFull, full(AMPERE_256, 2);
    sm80_bf16_d256_doubled: ampere, Bf16, Tensor, doubled(AMPERE_256.softmax(Conditional, Product));
    sm80_bf16_d64: ampere, Bf16, Auto, Variant { holds_queries: true, ..AMPERE_64.softmax(Conditional, Product) };
    sm80_bf16_d96: ampere, Bf16, Auto, AMPERE_96.softmax(Conditional, Product);
    sm80_bf16_d192_128: ampere, Bf16, Auto, AMPERE_192_128.softmax(Conditional, Product);
    sm80_bf16_d192: ampere, Bf16, Auto, AMPERE_192.softmax(Conditional, Product);

    sm80_f16_d64_vector: ampere, F16, Vector, AMPERE_64;
    sm80_f16_d64_tensor: ampere, F16, Tensor, AMPERE_64.softmax(Conditional, Product);
    sm80_f16_d64_full: ampere, F16, TensorFull, full(AMPERE_64, 2);
    sm80_f16_d128_vector: ampere, F16, Vector, AMPERE_128;
    sm80_f16_d128_tensor: ampere, F16, Tensor, AMPERE_128.softmax(Conditional, Product);
    sm80_f16_d128_full: ampere, F16, TensorFull, Variant { reads_pages: false, ..full(AMPERE_128, 2) };
    sm80_f16_d256_vector: ampere, F16, Vector, AMPERE_256;
    sm80_f16_d256_tensor: ampere, F16, Tensor, AMPERE_256.softmax(Conditional, Product);
    sm80_f16_d256_full: ampere, F16, TensorFull, full(AMPERE_256, 2);
    sm80_f16_d256_doubled: ampere, F16, Tensor, doubled(AMPERE_256.softmax(Conditional, Product));
    sm80_f16_d64: ampere, F16, Auto, Variant { holds_queries: true, ..AMPERE_64.softmax(Conditional, Product) };
    sm80_f16_d96: ampere, F16, Auto, AMPERE_96.softmax(Conditional, Product);
    sm80_f16_d192_128: ampere, F16, Auto, AMPERE_192_128.softmax(Conditional, Product);
    sm80_f16_d192: ampere, F16, Auto, AMPERE_192.softmax(Conditional, Product);

    sm90_bf16_d64_dropout: hopper, Bf16, Vector, dropping(HOPPER_64);
    sm90_bf16_d128_dropout: hopper, Bf16, Vector, dropping(HOPPER_128);
    sm90_bf16_d256_dropout: hopper, Bf16, Vector, dropping(HOPPER_256);
    sm90_f16_d64_dropout: hopper, F16, Vector, dropping(HOPPER_64);
    sm90_f16_d128_dropout: hopper, F16, Vector, dropping(HOPPER_128);
    sm90_f16_d256_dropout: hopper, F16, Vector, dropping(HOPPER_256);
    sm90_bf16_d64_dropout_auto: hopper, Bf16, Auto, dropping(speculative(HOPPER_64, Rounded, 2));
    sm90_f16_d64_dropout_auto: hopper, F16, Auto, dropping(speculative(HOPPER_64, Rounded, 2));
    sm80_bf16_d64_dropout: ampere, Bf16, Vector, dropping(AMPERE_64);
    sm80_bf16_d128_dropout: ampere, Bf16, Vector, dropping(AMPERE_128);
    sm80_bf16_d256_dropout: ampere, Bf16, Vector, dropping(AMPERE_256);
    sm80_f16_d64_dropout: ampere, F16, Vector, dropping(AMPERE_64);
    sm80_f16_d128_dropout: ampere, F16, Vector, dropping(AMPERE_128);
    sm80_f16_d256_dropout: ampere, F16, Vector, dropping(AMPERE_256);

    sm90_bf16_d64_gather: hopper, Bf16, Auto, gathering(speculative(HOPPER_64, Widened, 2));
    sm90_bf16_d64_gather_masked: hopper, Bf16, Auto, gathering(masked(speculative(HOPPER_64, Widened, 2)));
    sm90_bf16_d128_gather: hopper, Bf16, Auto, gathering(speculative(HOPPER_128, Widened, 2));
    sm90_bf16_d128_gather_masked: hopper, Bf16, Auto, gathering(masked(speculative(HOPPER_128, Widened, 2)));
    sm90_bf16_d256_gather: hopper, Bf16, Auto, gathering(speculative(Variant { keys: 48, stages: 3, room: None, ..HOPPER_256 }, Rounded, 0));
    sm90_bf16_d256_gather_masked: hopper, Bf16, Auto, gathering(masked(speculative(Variant { keys: 32, stages: 4, ..HOPPER_256 }, Rounded, 0)));
    sm90_f16_d64_gather: hopper, F16, Auto, gathering(speculative(HOPPER_64, Widened, 2));
    sm90_f16_d64_gather_masked: hopper, F16, Auto, gathering(masked(speculative(HOPPER_64, Widened, 2)));
    sm90_f16_d128_gather: hopper, F16, Auto, gathering(speculative(HOPPER_128, Widened, 2));
    sm90_f16_d128_gather_masked: hopper, F16, Auto, gathering(masked(speculative(HOPPER_128, Widened, 2)));
    sm90_f16_d256_gather: hopper, F16, Auto, gathering(speculative(Variant { keys: 48, stages: 3, room: None, ..HOPPER_256 }, Rounded, 0));
    sm90_f16_d256_gather_masked: hopper, F16, Auto, gathering(masked(speculative(Variant { keys: 32, stages: 4, ..HOPPER_256 }, Rounded, 0)));

    sm90_bf16_d64_masked: hopper, Bf16, Tensor, masked(speculative(HOPPER_64, Widened, 2));
    sm90_bf16_d128_masked: hopper, Bf16, Tensor, masked(speculative(HOPPER_128, Widened, 8));
    sm90_bf16_d256_masked: hopper, Bf16, Tensor, masked(speculative(HOPPER_256, Rounded, 2));
    sm90_bf16_d64_biased: hopper, Bf16, Tensor, biased(speculative(Variant { stages: 2, ..HOPPER_64 }, Widened, 2));
    sm90_bf16_d128_biased: hopper, Bf16, Tensor, biased(speculative(HOPPER_128, Product, 2));
    sm90_bf16_d256_biased: hopper, Bf16, Tensor, biased(speculative(HOPPER_256, Rounded, 2));
    sm90_bf16_d64_general: hopper, Bf16, Vector, general(HOPPER_64, 128);
    sm90_bf16_d128_general: hopper, Bf16, Vector, general(HOPPER_128, 96);
    sm90_bf16_d256_general: hopper, Bf16, Vector, general(HOPPER_256, 32);
    sm80_bf16_d64_masked: ampere, Bf16, Tensor, masked(AMPERE_64.softmax(Conditional, Product));
    sm80_bf16_d128_masked: ampere, Bf16, Tensor, masked(AMPERE_128.softmax(Conditional, Product));
    sm80_bf16_d256_masked: ampere, Bf16, Tensor, masked(AMPERE_256.softmax(Conditional, Product));
    sm80_bf16_d64_biased: ampere, Bf16, Tensor, biased(AMPERE_64.softmax(Conditional, Product));
    sm80_bf16_d128_biased: ampere, Bf16, Tensor, biased(AMPERE_128.softmax(Conditional, Product));
    sm80_bf16_d256_biased: ampere, Bf16, Tensor, biased(Variant { keys: 16, ..AMPERE_256.softmax(Conditional, Product) });
    sm80_bf16_d64_general: ampere, Bf16, Vector, general(AMPERE_64, 64);
    sm80_bf16_d128_general: ampere, Bf16, Vector, general(Variant { fragments: 1, ..AMPERE_128 }, 32);
    sm80_bf16_d256_general: ampere, Bf16, Vector, general(AMPERE_256, 16);

    sm90_f16_d64_masked: hopper, F16, Tensor, masked(speculative(HOPPER_64, Widened, 2));
    sm90_f16_d128_masked: hopper, F16, Tensor, masked(speculative(HOPPER_128, Widened, 8));
    sm90_f16_d256_masked: hopper, F16, Tensor, masked(speculative(HOPPER_256, Rounded, 2));
    sm90_f16_d64_biased: hopper, F16, Tensor, biased(speculative(Variant { stages: 2, ..HOPPER_64 }, Widened, 2));
    sm90_f16_d128_biased: hopper, F16, Tensor, biased(speculative(HOPPER_128, Product, 2));
    sm90_f16_d256_biased: hopper, F16, Tensor, biased(speculative(HOPPER_256, Rounded, 2));
    sm90_f16_d64_general: hopper, F16, Vector, general(HOPPER_64, 128);
    sm90_f16_d128_general: hopper, F16, Vector, general(HOPPER_128, 96);
    sm90_f16_d256_general: hopper, F16, Vector, general(HOPPER_256, 32);
    sm80_f16_d64_masked: ampere, F16, Tensor, masked(AMPERE_64.softmax(Conditional, Product));
    sm80_f16_d128_masked: ampere, F16, Tensor, masked(AMPERE_128.softmax(Conditional, Product));
    sm80_f16_d256_masked: ampere, F16, Tensor, masked(AMPERE_256.softmax(Conditional, Product));
    sm80_f16_d64_biased: ampere, F16, Tensor, biased(AMPERE_64.softmax(Conditional, Product));
    sm80_f16_d128_biased: ampere, F16, Tensor, biased(AMPERE_128.softmax(Conditional, Product));
    sm80_f16_d256_biased: ampere, F16, Tensor, biased(Variant { keys: 16, ..AMPERE_256.softmax(Conditional, Product) });
    sm80_f16_d64_general: ampere, F16, Vector, general(AMPERE_64, 64);
    sm80_f16_d128_general: ampere, F16, Vector, general(Variant { fragments: 1, ..AMPERE_128 }, 32);
    sm80_f16_d256_general: ampere, F16, Vector, general(AMPERE_256, 16);
}
