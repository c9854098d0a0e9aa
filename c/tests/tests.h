// The list of tests, and the calls that they share.
#pragma once
#include "naive.h"
#include <ferroflash.h>

#ifdef RELEASED_HEADER
#define EACH_LATER_TEST(X)
#else
#define EACH_LATER_TEST(X) X(masks_and_bias) X(relative_bias) X(checked_lists) X(mla) X(written_slots)
#endif

#define EACH_TEST(X)       \
  EACH_LATER_TEST(X)       \
  X(causal_forward)        \
  X(altered_scores)        \
  X(packed_backward)       \
  X(dropout)               \
  X(merged_parts)          \
  X(paged_cache)           \
  X(contiguous_cache)      \
  X(batch_invariance)      \
  X(e4m3_cache)            \
  X(e4m3_forward)          \
  X(null_pointers)         \
  X(bad_forward_arguments) \
  X(other_bad_arguments)   \
  X(struct_sizes)

#define DECLARE(name) void name(void);
EACH_TEST(DECLARE)

// A test that the device cannot run sets this to the reason.
extern const char *skipped;

// Calls with random inputs and blank outputs.
ferroflash_forward_args dense(ferroflash_dtype dtype, int batch, int queries, int keys);
ferroflash_backward_args gradients_of(const ferroflash_forward_args *args);

// The naive results for every sequence of a dense batch, and the comparison with them.
void attend_dense(const ferroflash_forward_args *args, Numbers numbers);
void expect_output(const ferroflash_forward_args *args, Numbers expected);
void expect_gradient(const char *name, ferroflash_tensor gradient, const double *expected);
