//! Kernels that only the ablation and the tuning sweep run.

use super::MaxPolicy::{Conditional, Exact, Group};
use super::RowSum::{Product, Rounded, Vector, Widened};
use super::Variant;
use super::list::*;

forward_kernels! {

    sm90_d64_conditional_widened: hopper, Bf16, Ablation, HOPPER_64.softmax(Conditional, Widened);
    sm90_d64_speculative_rounded: hopper, Bf16, Ablation, speculative(HOPPER_64, Rounded, 2);
    sm90_d64_speculative_product: hopper, Bf16, Ablation, speculative(HOPPER_64, Product, 2);
    sm90_d128_conditional_widened: hopper, Bf16, Ablation, HOPPER_128.softmax(Conditional, Widened);
    sm90_d128_speculative_rounded: hopper, Bf16, Ablation, speculative(HOPPER_128, Rounded, 8);
    sm90_d128_speculative_product: hopper, Bf16, Ablation, speculative(HOPPER_128, Product, 8);
    sm80_d64_exact_product: ampere, Bf16, Ablation, AMPERE_64.softmax(Exact, Product);
    sm80_d64_conditional_rounded: ampere, Bf16, Ablation, AMPERE_64.softmax(Conditional, Rounded);
    sm80_d64_group_vector: ampere, Bf16, Ablation, AMPERE_64.softmax(Group, Vector);
    sm80_d64_group_product: ampere, Bf16, Ablation, AMPERE_64.softmax(Group, Product);
    sm80_d64_scale: ampere, Bf16, Ablation, Variant { tensor_rescale: 0, ..full(AMPERE_64, 2) };
    sm80_d64_full_8: ampere, Bf16, Ablation, full(AMPERE_64, 8);
    sm80_d128_exact_product: ampere, Bf16, Ablation, AMPERE_128.softmax(Exact, Product);
    sm80_d128_group_product: ampere, Bf16, Ablation, AMPERE_128.softmax(Group, Product);
    sm80_d128_conditional_rounded: ampere, Bf16, Ablation, AMPERE_128.softmax(Conditional, Rounded);

    sm90_d64_no_ping_pong: hopper, Bf16, Candidate, Variant { has_ping_pong: false, ..speculative(HOPPER_64, Widened, 2) };
}
