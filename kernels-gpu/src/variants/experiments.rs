//! Kernels that only the ablation and the tuning sweep run.

use super::MaxPolicy::*;
use super::RowSum::*;
use super::Variant;
use super::list::*;

forward_kernels! {
x_b64_e0: hopper, Bf16, Candidate, speculative(HOPPER_64, Widened, 0);
x_b64_e4: hopper, Bf16, Candidate, speculative(HOPPER_64, Widened, 4);
x_b64_e12: hopper, Bf16, Candidate, speculative(HOPPER_64, Widened, 12);
x_b64pp_e4: hopper, Bf16, Candidate, speculative(Variant { has_ping_pong: true, ..HOPPER_64 }, Widened, 4);
x_b64long_e0: hopper, Bf16, Candidate, speculative(HOPPER_64_LONG, Widened, 0);
x_b64long_e2: hopper, Bf16, Candidate, speculative(HOPPER_64_LONG, Widened, 2);
x_b64long_e6: hopper, Bf16, Candidate, speculative(HOPPER_64_LONG, Widened, 6);
x_b64longpp_e2: hopper, Bf16, Candidate, speculative(Variant { has_ping_pong: true, ..HOPPER_64_LONG }, Widened, 2);
x_b64l96_e2: hopper, Bf16, Candidate, speculative(Variant { keys: 96, has_ping_pong: true, holds_queries: false, stages: 3, ..HOPPER_64_LONG }, Widened, 2);
x_b128_e0: hopper, Bf16, Candidate, speculative(HOPPER_128, Widened, 0);
x_b128_e2: hopper, Bf16, Candidate, speculative(HOPPER_128, Widened, 2);
x_b128_e8: hopper, Bf16, Candidate, speculative(HOPPER_128, Widened, 8);
x_b256_e0: hopper, Bf16, Candidate, speculative(HOPPER_256, Rounded, 0);
x_b256_e4: hopper, Bf16, Candidate, speculative(HOPPER_256, Rounded, 4);
x_b256p_e4: hopper, Bf16, Candidate, speculative(HOPPER_256, Product, 4);
x_b256_cond: hopper, Bf16, Candidate, HOPPER_256.softmax(Conditional, Rounded);
x_h64_e4: hopper, F16, Candidate, speculative(HOPPER_64, Widened, 4);
x_h64_e12: hopper, F16, Candidate, speculative(HOPPER_64, Widened, 12);
x_h128_e8: hopper, F16, Candidate, speculative(HOPPER_128, Widened, 8);
x_e128_e0: hopper, E4m3, Candidate, speculative(FP8_128, Widened, 0);
x_e128_e2: hopper, E4m3, Candidate, speculative(FP8_128, Widened, 2);
x_e256_e0: hopper, E4m3, Candidate, speculative(FP8_256, Widened, 0);
x_e64_e0: hopper, E4m3, Candidate, speculative(FP8_64, Widened, 0);
x_e64_e4: hopper, E4m3, Candidate, speculative(FP8_64, Widened, 4);}
