//! Kernels that only the ablation and the tuning sweep run.

use super::Reference::{Exact, Frozen, Group, Lazy};
use super::RowSum::{Product, Rounded, Vector, Widened};
use super::Variant;
use super::list::*;

forward_kernels! {
    sm90_d64_lazy_widened: hopper, Bf16, Ablation, HOPPER_64.softmax(Lazy, Widened);
    sm90_d64_frozen_vector: hopper, Bf16, Ablation, HOPPER_64.softmax(Frozen, Vector);
    sm90_d64_frozen_rounded: hopper, Bf16, Ablation, HOPPER_64.softmax(Frozen, Rounded);
    sm90_d64_frozen_product: hopper, Bf16, Ablation, HOPPER_64.softmax(Frozen, Product);
    sm90_d64_cubic: hopper, Bf16, Ablation, Variant { polynomial: 1, ..HOPPER_64.softmax(Frozen, Widened) };
    sm90_d128_lazy_widened: hopper, Bf16, Ablation, HOPPER_128.softmax(Lazy, Widened);
    sm90_d128_frozen_vector: hopper, Bf16, Ablation, HOPPER_128.softmax(Frozen, Vector);
    sm90_d128_frozen_rounded: hopper, Bf16, Ablation, HOPPER_128.softmax(Frozen, Rounded);
    sm90_d128_frozen_product: hopper, Bf16, Ablation, HOPPER_128.softmax(Frozen, Product);
    sm90_d128_cubic: hopper, Bf16, Ablation, Variant { polynomial: 1, ..HOPPER_128.softmax(Frozen, Widened) };
    sm80_d64_exact_product: ampere, Bf16, Ablation, AMPERE_64.softmax(Exact, Product);
    sm80_d64_lazy_product: ampere, Bf16, Ablation, AMPERE_64.softmax(Lazy, Product);
    sm80_d64_frozen_rounded: ampere, Bf16, Ablation, AMPERE_64.softmax(Frozen, Rounded);
    sm80_d64_group_vector: ampere, Bf16, Ablation, AMPERE_64.softmax(Group, Vector);
    sm80_d64_group_product: ampere, Bf16, Ablation, AMPERE_64.softmax(Group, Product);
    sm80_d64_scale: ampere, Bf16, Ablation, Variant { tensor_rescale: 0, ..full(AMPERE_64, 2) };
    sm80_d64_full_4: ampere, Bf16, Ablation, full(AMPERE_64, 4);
    sm80_d64_full_8: ampere, Bf16, Ablation, full(AMPERE_64, 8);
    sm80_d128_exact_product: ampere, Bf16, Ablation, AMPERE_128.softmax(Exact, Product);
    sm80_d128_lazy_product: ampere, Bf16, Ablation, AMPERE_128.softmax(Lazy, Product);
    sm80_d128_group_product: ampere, Bf16, Ablation, AMPERE_128.softmax(Group, Product);
    sm80_d128_frozen_rounded: ampere, Bf16, Ablation, AMPERE_128.softmax(Frozen, Rounded);

    sm90_d64_turns: hopper, Bf16, Candidate, Variant { has_ping_pong: true, ..HOPPER_64.softmax(Frozen, Widened) };
}
