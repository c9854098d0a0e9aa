// Bad input: each gives a status, and a message with the argument, its value and what is accepted.
#include "device.h"
#include "tensors.h"
#include "tests.h"
#include <math.h>
#include <stdio.h>
#include <string.h>

static void expect(int line, ferroflash_status status, ferroflash_status expected, const char *message) {
  if (status == expected && strstr(ferroflash_last_error(), message)) return;
  printf("status %u, \"%s\" ... ", (unsigned)status, ferroflash_last_error());
  fail(__FILE__, line, message);
}

#define INVALID(call, message) expect(__LINE__, call, FERROFLASH_INVALID, message)

// Makes a change to a copy of `good`, named `args`, and launches that.
#define REFUSED(change, message)                                   \
  do {                                                             \
    ferroflash_forward_args args = good;                           \
    change;                                                        \
    INVALID(ferroflash_forward(engine, &args, NULL, 0, stream), message); \
  } while (0)

void null_pointers(void) {
  ferroflash_forward_args args = dense(FERROFLASH_BF16, 1, 8, 8);
  ferroflash_backward_args gradients = gradients_of(&args);
  ferroflash_part part = {args.out, args.lse};
  ferroflash_merge_args merge = {.size = sizeof merge, .parts = &part, .part_count = 1, .out = args.out};
  const char *no_engine = "engine is null; expected a non-null pointer", *no_args = "args is null; expected";
  size_t bytes;
  INVALID(ferroflash_engine_emulator(NULL), no_engine);
  INVALID(ferroflash_forward_workspace_bytes(engine, NULL, &bytes), no_args);
  INVALID(ferroflash_engine_cuda(0, NULL), no_engine);
  INVALID(ferroflash_forward_workspace_bytes(engine, &args, NULL), "bytes is null");
  INVALID(ferroflash_forward_workspace_bytes(NULL, &args, &bytes), no_engine);
  INVALID(ferroflash_forward_preload(engine, NULL), no_args);
  INVALID(ferroflash_forward_preload(NULL, &args), no_engine);
  INVALID(ferroflash_forward(engine, NULL, NULL, 0, stream), no_args);
  INVALID(ferroflash_forward(NULL, &args, NULL, 0, stream), no_engine);
  INVALID(ferroflash_backward_workspace_bytes(engine, &gradients, NULL), "bytes is null");
  INVALID(ferroflash_backward_preload(engine, NULL), no_args);
  INVALID(ferroflash_backward(NULL, &gradients, NULL, 0, stream), no_engine);
  INVALID(ferroflash_backward(engine, &gradients, NULL, 1 << 20, stream), "the address of the workspace is 0x0");
  INVALID(ferroflash_merge_preload(engine, NULL), no_args);
  INVALID(ferroflash_merge(NULL, &merge, stream), no_engine);
  gradients.forward = NULL;
  INVALID(ferroflash_backward(engine, &gradients, NULL, 0, stream), "args->forward is null");
  merge.parts = NULL;
  INVALID(ferroflash_merge(engine, &merge, stream), "parts is null");
  ferroflash_engine_destroy(NULL);
}

void bad_forward_arguments(void) {
  const ferroflash_forward_args good = dense(FERROFLASH_BF16, 1, 8, 8);
  const ferroflash_tensor absent = {0}, numbers = LIST(0, 8);
  REFUSED(args.q = absent, "q is absent; expected a tensor");
  REFUSED(args.k.data = NULL, "the address of k is 0x0; expected a non-null address");
  REFUSED(args.k.data = (char *)args.k.data + 2, "aligned to 16 bytes");
  REFUSED(args.v.dtype = 99, "v.dtype is 99; expected FERROFLASH_F16, FERROFLASH_BF16");
  REFUSED(args.lse.dtype = 0, "lse.dtype is 0; expected");
  REFUSED(args.v.dtype = FERROFLASH_F16, "the type of v is f16; expected bf16");
  REFUSED(args.q.rank = 5, "q.rank is 5; expected 1 to 4");
  REFUSED(args.q.shape[1] = -8, "q.shape is [1, -8, 4, 64]; expected no negative number");
  REFUSED(args.q.strides[3] = -1, "q.strides is [0, 0, 0, -1]; expected no negative number");
  REFUSED(args.q.shape[0] = INT64_MAX, "expected a tensor that fits in the address space");
  REFUSED(args.q.has_strides = 2, "q.has_strides is 2; expected 0 or 1");
  REFUSED(args.arch = 7, "arch is 7; expected FERROFLASH_ARCH_AUTO, FERROFLASH_ARCH_SM80, FERROFLASH_ARCH_SM90");
  REFUSED(args.softmax = 4, "softmax is 4; expected FERROFLASH_SOFTMAX_AUTO");
  REFUSED(args.causal = 2, "causal is 2; expected 0 or 1");
  REFUSED(args.splits = 129, "splits is 129; expected 1 to 128");
  REFUSED(args.softcap = NAN, "softcap is NaN");
  REFUSED(args.has_window = 1; args.window_right = -2, "window_right is -2; expected 0 or more keys, or -1");
  REFUSED(args.q.shape[3] = args.k.shape[3] = 7, "head_dim is 7; expected a multiple of 8 up to ");
  // What would otherwise be ignored.
  REFUSED(args.q.strides[3] = 1, "q.strides is [0, 0, 0, 1]; expected zeros without has_strides");
  REFUSED(args.k_descale = numbers, "k_descale is given for a tensor of bf16");
  REFUSED(args.scale = 0.5f, "scale is 0.5; expected 0 without has_scale");
  REFUSED(args.window_left = 4, "window_left is 4; expected 0 without has_window");
  REFUSED(args.dropout_p = 0.5f, "dropout_p is 0.5; expected 0 without rng_state");
  REFUSED(args.rotary_interleaved = 1, "rotary_interleaved is 1; expected 0 without rotary_cos");
  REFUSED(args.cu_seqlens_q = numbers, "cu_seqlens_k is absent; expected it beside cu_seqlens_q");
  REFUSED(args.v_cache = good.v, "k_cache is absent; expected it beside v_cache");
  REFUSED(args.k_cache = good.k; args.v_cache = good.v, "cache_seqlens is missing");
  REFUSED(args.block_table = numbers, "block_table is given alone; expected it only beside cache_seqlens");
  REFUSED(args.cache_seqlens = args.cu_seqlens_k = numbers, "cu_seqlens_k is given beside cache_seqlens");

  ferroflash_forward_args wide = good;
  wide.q.shape[3] = wide.k.shape[3] = 1024;
  expect(__LINE__, ferroflash_forward_preload(engine, &wide), FERROFLASH_UNSUPPORTED, "1024");
  // Nothing was written.
  REQUIRE(isnan(values(good.out)[0]));
}

void other_bad_arguments(void) {
  ferroflash_engine *other = engine;
  INVALID(ferroflash_engine_cuda(-1, &other), "ordinal is -1; expected 0 or more");
  REQUIRE(!other);
  REQUIRE(ferroflash_engine_cuda(1000, &other) == FERROFLASH_NO_DEVICE);

  ferroflash_forward_args args = dense(FERROFLASH_BF16, 1, 8, 8);
  ferroflash_backward_args gradients = gradients_of(&args);
  INVALID(ferroflash_backward(engine, &gradients, allocate(16), 16, stream), "the workspace is 16 bytes; expected at");
  gradients.partial = 2;
  INVALID(ferroflash_backward_preload(engine, &gradients), "partial is 2; expected 0 or 1");
  gradients.reserved = 1;
  INVALID(ferroflash_backward_preload(engine, &gradients), "reserved is 1; expected 0");

  ferroflash_part parts[2] = {{args.out, args.lse}, {.out = args.out}};
  ferroflash_merge_args merge = {.size = sizeof merge, .parts = parts, .part_count = 2, .out = args.out};
  INVALID(ferroflash_merge(engine, &merge, stream), "parts[1].lse is absent; expected a tensor");
  merge.part_count = 9;
  INVALID(ferroflash_merge(engine, &merge, stream), "part_count is 9; expected 1 to 8");
}

// As a program that was built with a later header.
void struct_sizes(void) {
  const ferroflash_forward_args good = dense(FERROFLASH_BF16, 1, 8, 8);
  REFUSED(args.size = 0, "args->size is 0; expected the struct's size");
  REFUSED(args.size = sizeof(void *), "args->size is 8;");
  REFUSED(args.size = SIZE_MAX, "args->size is 18446744073709551615;");
  struct {
    ferroflash_forward_args args;
    uint64_t added;
  } later = {good, 0};
  size_t bytes;
  later.args.size = sizeof later;
  CHECK(ferroflash_forward_workspace_bytes(engine, &later.args, &bytes));
#ifndef RELEASED_HEADER // The library may know a field that follows the released ones.
  later.added = 1;
  expect(__LINE__, ferroflash_forward_preload(engine, &later.args), FERROFLASH_UNSUPPORTED, "args sets a field at");
#endif
}
