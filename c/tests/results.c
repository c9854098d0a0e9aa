// The results of each kind of call, against the naive ones.
#include "device.h"
#include "naive.h"
#include "tensors.h"
#include "tests.h"
#include <string.h>

enum { HEADS = 4, KV_HEADS = 2, DIM = 64, KV_ROW = KV_HEADS * DIM };

ferroflash_forward_args dense(ferroflash_dtype dtype, int batch, int queries, int keys) {
  return (ferroflash_forward_args){
      .size = sizeof(ferroflash_forward_args),
      .q = noise(dtype, SHAPE(batch, queries, HEADS, DIM), 2),
      .k = noise(dtype, SHAPE(batch, keys, KV_HEADS, DIM), 2),
      .v = noise(dtype, SHAPE(batch, keys, KV_HEADS, DIM), 2),
      .out = blank(dtype, SHAPE(batch, queries, HEADS, DIM)),
      .lse = blank(FERROFLASH_F32, SHAPE(batch, HEADS, queries)),
  };
}

static ferroflash_forward_args packed(ferroflash_dtype dtype, int queries, int keys) {
  return (ferroflash_forward_args){
      .size = sizeof(ferroflash_forward_args),
      .q = noise(dtype, SHAPE(queries, HEADS, DIM), 2),
      .k = noise(dtype, SHAPE(keys, KV_HEADS, DIM), 2),
      .v = noise(dtype, SHAPE(keys, KV_HEADS, DIM), 2),
      .out = blank(dtype, SHAPE(queries, HEADS, DIM)),
      .lse = blank(FERROFLASH_F32, SHAPE(HEADS, queries)),
  };
}

ferroflash_backward_args gradients_of(const ferroflash_forward_args *args) {
  int64_t shape[5] = {0};
  memcpy(shape, args->out.shape, sizeof args->out.shape);
  return (ferroflash_backward_args){
      .size = sizeof(ferroflash_backward_args),
      .forward = args,
      .dout = noise(args->out.dtype, shape, 1),
      .dq = blank_like(args->q), .dk = blank_like(args->k), .dv = blank_like(args->v),
  };
}

void attend_dense(const ferroflash_forward_args *args, Numbers numbers) {
  int queries = (int)args->q.shape[1], keys = (int)args->k.shape[1];
  for (int b = 0; b < args->q.shape[0]; b++) {
    attend(args, numbers, (Sequence){b * queries, queries, b * keys, keys, b * HEADS * queries, queries});
  }
}

void expect_output(const ferroflash_forward_args *args, Numbers expected) {
  expect_close("out", args->out, expected.out, 4 * roundoff(args->out.dtype));
  expect_close("lse", args->lse, expected.lse, roundoff(args->out.dtype) + 2e-4);
}

void expect_gradient(const char *name, ferroflash_tensor gradient, const double *expected) {
  expect_close(name, gradient, expected, 6 * roundoff(gradient.dtype));
}

static void check_dense(const ferroflash_forward_args *args) {
  forward(args);
  Numbers numbers = numbers_of(args);
  attend_dense(args, numbers);
  expect_output(args, numbers);
}

void causal_forward(void) {
  ferroflash_forward_args args = dense(FERROFLASH_BF16, 2, 150, 200);
  args.causal = 1;
  args.softmax = FERROFLASH_SOFTMAX_TENSOR;
  check_dense(&args);
}

void altered_scores(void) {
  ferroflash_forward_args args = dense(FERROFLASH_F16, 2, 70, 90);
  args.has_window = args.has_scale = 1;
  args.window_left = 20;
  args.window_right = 3;
  args.scale = 0.2f;
  args.softcap = 3;
  args.alibi_slopes = noise(FERROFLASH_F32, SHAPE(HEADS), 0.1);
  args.sinks = noise(FERROFLASH_F32, SHAPE(HEADS), 3);
  check_dense(&args);
  // With their flags, zeros are values and not defaults.
  args.scale = 0;
  args.window_left = 0;
  args.window_right = -1;
  check_dense(&args);
}

void packed_backward(void) {
  ferroflash_forward_args args = packed(FERROFLASH_BF16, 100, 160);
  args.cu_seqlens_q = LIST(0, 70, 100);
  args.cu_seqlens_k = LIST(0, 130, 160);
  args.causal = 1;
  args.sinks = noise(FERROFLASH_F32, SHAPE(HEADS), 3);
  ferroflash_backward_args gradients = gradients_of(&args);
  gradients.dlse = noise(FERROFLASH_F32, SHAPE(HEADS, 100), 2);
  gradients.dsinks = blank_like(args.sinks);
  forward(&args);
  backward(&gradients);

  Numbers numbers = numbers_of(&args);
  numbers.dout = values(gradients.dout);
  numbers.dlse = values(gradients.dlse);
  attend(&args, numbers, (Sequence){0, 70, 0, 130, 0, 100});
  attend(&args, numbers, (Sequence){70, 30, 130, 30, 70, 100});
  expect_output(&args, numbers);
  expect_gradient("dq", gradients.dq, numbers.dq);
  expect_gradient("dk", gradients.dk, numbers.dk);
  expect_gradient("dv", gradients.dv, numbers.dv);
  expect_close("dsinks", gradients.dsinks, numbers.dsinks, 6 * roundoff(FERROFLASH_BF16));
}

// With one key, a head's output is either 0 or the value over 1 - p.
void dropout(void) {
  enum { QUERIES = 100 };
  ferroflash_forward_args args = dense(FERROFLASH_BF16, 1, QUERIES, 1);
  args.dropout_p = 0.5f;
  args.rng_state = noise(FERROFLASH_I64, SHAPE(2), 1e9);
  forward(&args);
  double *out = values(args.out), *v = values(args.v), *expected = zeros(elements(args.out));
  int kept = 0;
  for (int row = 0; row < QUERIES * HEADS; row++) {
    if (out[row * DIM] == 0) continue;
    kept++;
    for (int i = 0; i < DIM; i++) expected[row * DIM + i] = 2 * v[row % HEADS / (HEADS / KV_HEADS) * DIM + i];
  }
  REQUIRE(kept > 150 && kept < 250);
  expect_close("out", args.out, expected, 4 * roundoff(FERROFLASH_BF16));
}

// The parts are strided views of the keys. The merge then serves the backward pass of the second part.
void merged_parts(void) {
  enum { KEYS = 96, HALF = KEYS / 2 };
  ferroflash_forward_args whole = dense(FERROFLASH_BF16, 2, 40, KEYS), part = whole;
  ferroflash_part parts[2];
  for (int i = 0; i < 2; i++) {
    part.k = narrow(whole.k, 1, i * HALF, HALF);
    part.v = narrow(whole.v, 1, i * HALF, HALF);
    part.out = parts[i].out = blank_like(whole.out);
    part.lse = parts[i].lse = blank_like(whole.lse);
    forward(&part);
  }
  ferroflash_merge_args merge = {.size = sizeof merge, .parts = parts, .part_count = 2};
  merge.out = part.out = whole.out;
  merge.lse = part.lse = whole.lse;
  CHECK(ferroflash_merge_preload(engine, &merge));
  CHECK(ferroflash_merge(engine, &merge, stream));
  ferroflash_backward_args gradients = gradients_of(&part);
  gradients.partial = 1;
  backward(&gradients);

  Numbers numbers = numbers_of(&whole);
  numbers.dout = values(gradients.dout);
  attend_dense(&whole, numbers);
  expect_output(&whole, numbers);
  for (int b = 0; b < 2; b++) {
    expect_gradient("dk", narrow(gradients.dk, 0, b, 1), numbers.dk + (b * KEYS + HALF) * KV_ROW);
    expect_gradient("dv", narrow(gradients.dv, 0, b, 1), numbers.dv + (b * KEYS + HALF) * KV_ROW);
  }
}

// A decode, a chunk of a prompt and a draft.
enum { BATCH = 3, CAPACITY = 96 };
static const int OFFSETS[] = {0, 1, 41, 44}, LENGTHS[] = {80, 9, 31};

// Adds rotary embedding to a call that appends, and runs it. `slots[b][j]` is where the cache keeps position j.
static void check_appending(ferroflash_forward_args *args, int slots[BATCH][CAPACITY], const int *pads) {
  args->causal = 1;
  args->cu_seqlens_q = LIST(OFFSETS[0], OFFSETS[1], OFFSETS[2], OFFSETS[3]);
  args->cache_seqlens = LIST(LENGTHS[0], LENGTHS[1], LENGTHS[2]);
  args->rotary_cos = noise(args->q.dtype, SHAPE(CAPACITY, 16), 1);
  args->rotary_sin = noise(args->q.dtype, SHAPE(CAPACITY, 16), 1);
  double *q = values(args->q), *k = values(args->k), *v = values(args->v);
  double *k_cache = values(args->k_cache), *v_cache = values(args->v_cache);
  forward(args);

  Numbers numbers = numbers_of(args);
  double *keys = zeros(CAPACITY * KV_ROW), *held = zeros(CAPACITY * KV_ROW);
  numbers.q = q, numbers.k = keys, numbers.v = held;
  for (int b = 0; b < BATCH; b++) {
    int queries = OFFSETS[b + 1] - OFFSETS[b], end = LENGTHS[b] + queries;
    for (int j = 0; j < end; j++) {
      double *key = k_cache + slots[b][j] * KV_ROW, *value = v_cache + slots[b][j] * KV_ROW;
      if (j >= LENGTHS[b]) {
        int token = OFFSETS[b] + j - LENGTHS[b];
        turn(args, q + token * HEADS * DIM, HEADS, j);
        turn(args, memcpy(key, k + token * KV_ROW, sizeof(double[KV_ROW])), KV_HEADS, j);
        memcpy(value, v + token * KV_ROW, sizeof(double[KV_ROW]));
      }
      memcpy(keys + j * KV_ROW, key, sizeof(double[KV_ROW]));
      memcpy(held + j * KV_ROW, value, sizeof(double[KV_ROW]));
    }
    attend(args, numbers, (Sequence){OFFSETS[b], queries, pads[b], end - pads[b], OFFSETS[b], OFFSETS[BATCH]});
  }
  expect_output(args, numbers);
  expect_close("k_cache", args->k_cache, k_cache, 2 * roundoff(args->k_cache.dtype));
  expect_close("v_cache", args->v_cache, v_cache, 0);
}

void paged_cache(void) {
  enum { PAGE = 16, WIDTH = CAPACITY / PAGE, PAGES = BATCH * WIDTH };
  ferroflash_forward_args args = packed(FERROFLASH_BF16, OFFSETS[BATCH], OFFSETS[BATCH]);
  args.k_cache = noise(FERROFLASH_BF16, SHAPE(PAGES, PAGE, KV_HEADS, DIM), 2);
  args.v_cache = noise(FERROFLASH_BF16, SHAPE(PAGES, PAGE, KV_HEADS, DIM), 2);
  double table[PAGES];
  int slots[BATCH][CAPACITY];
  for (int i = 0; i < PAGES; i++) table[i] = (7 * i + 3) % PAGES;
  for (int b = 0; b < BATCH; b++) {
    for (int j = 0; j < CAPACITY; j++) slots[b][j] = (int)table[b * WIDTH + j / PAGE] * PAGE + j % PAGE;
  }
  args.block_table = (ferroflash_tensor){list(table, PAGES).data, FERROFLASH_I32, 2, {BATCH, WIDTH}, 0, {0}};
  args.max_seqlen_q = 40;
  check_appending(&args, slots, (int[]){0, 0, 0});
}

void contiguous_cache(void) {
  const int rows[] = {3, 0, 2}, pads[] = {17, 0, 5};
  ferroflash_forward_args args = packed(FERROFLASH_F16, OFFSETS[BATCH], OFFSETS[BATCH]);
  args.k_cache = noise(FERROFLASH_F16, SHAPE(4, CAPACITY, KV_HEADS, DIM), 2);
  args.v_cache = noise(FERROFLASH_F16, SHAPE(4, CAPACITY, KV_HEADS, DIM), 2);
  int slots[BATCH][CAPACITY];
  for (int b = 0; b < BATCH; b++) {
    for (int j = 0; j < CAPACITY; j++) slots[b][j] = rows[b] * CAPACITY + j;
  }
  args.cache_batch_idx = LIST(rows[0], rows[1], rows[2]);
  args.cache_leftpad = LIST(pads[0], pads[1], pads[2]);
  args.rotary_interleaved = 1;
  args.splits = 3;
  check_appending(&args, slots, pads);
}

void batch_invariance(void) {
  enum { KEYS = 1500 };
  const int lengths[] = {700, KEYS};
  ferroflash_forward_args args = dense(FERROFLASH_BF16, 2, 1, KEYS);
  args.cache_seqlens = LIST(lengths[0], lengths[1]);
  args.batch_invariant = 1;
  forward(&args);
  Numbers numbers = numbers_of(&args);
  for (int b = 0; b < 2; b++) attend(&args, numbers, (Sequence){b, 1, b * KEYS, lengths[b], b * HEADS, 1});
  expect_output(&args, numbers);

  ferroflash_forward_args alone = args;
  ferroflash_tensor *tensors[] = {&alone.q, &alone.k, &alone.v, &alone.out, &alone.lse, &alone.cache_seqlens};
  for (int i = 0; i < 6; i++) *tensors[i] = narrow(*tensors[i], 0, 1, 1);
  double *out = values(alone.out), *lse = values(alone.lse);
  alone.out = blank_like(alone.out);
  alone.lse = blank_like(alone.lse);
  forward(&alone);
  expect_close("out", alone.out, out, 0);
  expect_close("lse", alone.lse, lse, 0);
}

// One factor, repeated for every sequence and head by strides of 0. It also multiplies `numbers`, the tensor's values.
static ferroflash_tensor descale(ferroflash_tensor tensor, const double **numbers, double factor) {
  double *scaled = values(tensor);
  for (size_t i = 0; i < elements(tensor); i++) scaled[i] *= factor;
  *numbers = scaled;
  void *data = fill(blank(FERROFLASH_F32, SHAPE(1)), &factor).data;
  return (ferroflash_tensor){data, FERROFLASH_F32, 2, {tensor.shape[0], KV_HEADS}, 1, {0, 0}};
}

void e4m3_cache(void) {
  enum { KEYS = 300 };
  ferroflash_forward_args args = dense(FERROFLASH_BF16, 2, 1, KEYS);
  args.k = noise(FERROFLASH_E4M3, SHAPE(2, KEYS, KV_HEADS, DIM), 8);
  args.v = noise(FERROFLASH_E4M3, SHAPE(2, KEYS, KV_HEADS, DIM), 8);
  args.cache_seqlens = LIST(KEYS, KEYS);
  Numbers numbers = numbers_of(&args);
  args.k_descale = descale(args.k, &numbers.k, 0.25);
  args.v_descale = descale(args.v, &numbers.v, 3);
  forward(&args);
  attend_dense(&args, numbers);
  expect_output(&args, numbers);
}

void e4m3_forward(void) {
  ferroflash_forward_args args = dense(FERROFLASH_E4M3, 2, 70, 90);
  args.out = blank(FERROFLASH_BF16, SHAPE(2, 70, HEADS, DIM));
  Numbers numbers = numbers_of(&args);
  args.q_descale = descale(args.q, &numbers.q, 3);
  args.k_descale = descale(args.k, &numbers.k, 0.5);
  args.v_descale = descale(args.v, &numbers.v, 5);
  size_t bytes;
  if (stream && ferroflash_forward_workspace_bytes(engine, &args, &bytes) == FERROFLASH_UNSUPPORTED) {
    skipped = ferroflash_last_error();  // It needs Hopper.
    return;
  }
  forward(&args);
  attend_dense(&args, numbers);
  // The probabilities are rounded to e4m3 too.
  expect_close("out", args.out, numbers.out, roundoff(FERROFLASH_E4M3));
  expect_close("lse", args.lse, numbers.lse, roundoff(FERROFLASH_E4M3) / 4);
}
