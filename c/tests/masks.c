// Masks, bias and the check of lists, which the released header lacks.
#include "device.h"
#include "tensors.h"
#include "tests.h"
#include <math.h>
#include <string.h>

#ifndef RELEASED_HEADER
enum { HEADS = 4, QUERIES = 70, KEYS = 150, SCORES = QUERIES * KEYS };

// Runs both passes, and returns the naive gradient of `added`, which is what the call adds to the scores.
static double *check_training(const ferroflash_forward_args *args, ferroflash_tensor dbias, const double *added) {
  ferroflash_backward_args gradients = gradients_of(args);
  gradients.dbias = dbias;
  forward(args);
  backward(&gradients);
  Numbers numbers = numbers_of(args);
  numbers.dout = values(gradients.dout), numbers.bias = added, numbers.dbias = zeros(HEADS * SCORES);
  attend_dense(args, numbers);
  expect_output(args, numbers);
  expect_gradient("dq", gradients.dq, numbers.dq);
  expect_gradient("dk", gradients.dk, numbers.dk);
  expect_gradient("dv", gradients.dv, numbers.dv);
  return numbers.dbias;
}

void masks_and_bias(void) {
  ferroflash_forward_args args = dense(FERROFLASH_BF16, 2, QUERIES, KEYS);
  args.bias = noise(FERROFLASH_BF16, SHAPE(1, HEADS, QUERIES, KEYS), 2);
  double *added = values(args.bias), *shown = zeros(SCORES), ranges[2 * QUERIES];
  for (int i = 0; i < QUERIES; i++) ranges[2 * i] = i / 2, ranges[2 * i + 1] = 2 * i + 9;
  for (int n = 0; n < HEADS * SCORES; n++) {
    int i = n / KEYS % QUERIES, j = n % KEYS;
    shown[n % SCORES] = j / 64 != 1 && (i + j) % 3 != 0;
    if (!shown[n % SCORES] || j < ranges[2 * i] || j >= ranges[2 * i + 1]) added[n] = -INFINITY;
  }
  args.key_ranges = fill(blank(FERROFLASH_I32, SHAPE(1, QUERIES, 2)), ranges);
  ferroflash_tensor mask = args.mask = fill(blank(FERROFLASH_BOOL, SHAPE(1, 1, QUERIES, KEYS)), shown);
  ferroflash_tensor dbias = blank_like(args.bias);
  expect_gradient("dbias", dbias, check_training(&args, dbias, added));

  ferroflash_block_mask *blocks = &args.block_mask;
  CHECK(ferroflash_block_mask_describe(&mask, 64, blocks));
  ferroflash_tensor *tensors[] = {&blocks->counts, &blocks->indices, &blocks->patterns, &blocks->bits};
  for (int i = 0; i < 4; i++) *tensors[i] = blank_like(*tensors[i]);
  CHECK(ferroflash_block_mask_preload(engine, &mask, blocks));
  CHECK(ferroflash_block_mask_build(engine, &mask, blocks, stream));
  args.mask = (ferroflash_tensor){0};
  args.out = blank_like(args.out);
  CHECK(ferroflash_check(engine, &args, stream));
  check_training(&args, (ferroflash_tensor){0}, added);
}

void relative_bias(void) {
  enum { RADIUS = 20, LENGTH = 2 * RADIUS + 1 };
  ferroflash_forward_args args = dense(FERROFLASH_F16, 2, QUERIES, KEYS);
  args.relative_bias = noise(FERROFLASH_F32, SHAPE(HEADS, LENGTH), 2);
  double *table = values(args.relative_bias), *added = zeros(HEADS * SCORES), *folded = zeros(HEADS * LENGTH);
  static int entries[HEADS * SCORES];
  for (int n = 0; n < HEADS * SCORES; n++) {
    int distance = n % KEYS - (n / KEYS % QUERIES + KEYS - QUERIES);
    entries[n] = n / SCORES * LENGTH + RADIUS + (int)fmax(-RADIUS, fmin(distance, RADIUS));
    added[n] = table[entries[n]];
  }
  ferroflash_tensor dbias = blank_like(args.relative_bias);
  double *square = check_training(&args, dbias, added);
  for (int n = 0; n < HEADS * SCORES; n++) folded[entries[n]] += square[n];
  expect_close("dbias", dbias, folded, 6 * roundoff(FERROFLASH_F16));
}

static void expect_refusal(const ferroflash_forward_args *args, const char *message) {
  REQUIRE(ferroflash_check(engine, args, stream) == FERROFLASH_INVALID && strstr(ferroflash_last_error(), message));
}

void checked_lists(void) {
  const ferroflash_forward_args good = dense(FERROFLASH_BF16, 1, 8, 8);
  ferroflash_forward_args args = good;
  args.key_ranges = fill(blank(FERROFLASH_I32, SHAPE(1, 1, 2)), (double[]){2, 9});
  expect_refusal(&args, "key_ranges[0, 0] is [2, 9]; expected");
  args = good;
  args.cache_seqlens = LIST(9);
  expect_refusal(&args, "cache_seqlens[0]");
  args = good;
  args.block_mask.block_size = 64;
  expect_refusal(&args, "block_mask.counts is absent");
  args.block_mask.counts = fill(blank(FERROFLASH_I32, SHAPE(1, 1, 1)), (double[]){1});
  args.block_mask.indices = fill(blank(FERROFLASH_I32, SHAPE(1, 1, 1, 1)), (double[]){5});
  expect_refusal(&args, "block_indices[0, 0, 0][0] is 5; expected");
  args.block_mask.block_size = 32;
  expect_refusal(&args, "block_size is 32; expected 64 or 128");
}
#endif
