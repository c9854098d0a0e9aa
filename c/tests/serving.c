// MLA, lists of slots and writes by slot, which the released header lacks.
#include "device.h"
#include "tensors.h"
#include "tests.h"
#include <string.h>

#ifndef RELEASED_HEADER
enum { HEADS = 4, KEYS = 70, LATENT = 512, EXTRA = 64 };

// One query, in each of the three forms.
void mla(void) {
  ferroflash_forward_args whole = {.size = sizeof whole};
  whole.q = noise(FERROFLASH_BF16, SHAPE(1, 1, HEADS, LATENT + EXTRA), 2);
  whole.k = noise(FERROFLASH_BF16, SHAPE(1, KEYS, 1, LATENT + EXTRA), 2);
  whole.v = narrow(whole.k, 3, 0, LATENT);
  whole.out = blank(FERROFLASH_BF16, SHAPE(1, 1, HEADS, LATENT));
  whole.lse = blank(FERROFLASH_F32, SHAPE(1, HEADS, 1));
  double *keys = values(whole.k), *latents = zeros(KEYS * LATENT), slots[2 * KEYS];
  for (int j = 0; j < KEYS; j++) memcpy(latents + j * LATENT, keys + j * (LATENT + EXTRA), LATENT * sizeof(double));
  ferroflash_forward_args apart = whole;
  apart.v = fill(blank(FERROFLASH_BF16, SHAPE(1, KEYS, 1, LATENT)), latents);
  Numbers expected = numbers_of(&apart);
  attend_dense(&apart, expected);

  ferroflash_forward_args forms[3] = {whole, whole, whole};
  forms[1].qv = narrow(whole.q, 3, 0, LATENT);
  forms[1].q = narrow(whole.q, 3, LATENT, EXTRA);
  forms[1].k = narrow(whole.k, 3, LATENT, EXTRA);
  for (int j = 0; j < KEYS; j++) slots[2 * j] = KEYS - 1 - j, slots[2 * j + 1] = -1;
  forms[2].indices = fill(blank(FERROFLASH_I32, SHAPE(1, 1, 2 * KEYS)), slots);
  for (int i = 0; i < 3; i++) {
    forms[i].out = blank_like(whole.out);
    forward(&forms[i]);
    expect_output(&forms[i], expected);
  }

  slots[3] = KEYS;
  fill(forms[2].indices, slots);
  REQUIRE(ferroflash_check(engine, &forms[2], stream) == FERROFLASH_INVALID);
  REQUIRE(strstr(ferroflash_last_error(), "indices[0, 0, 3] is 70; expected -1, or one of the 70 slots"));
}

void written_slots(void) {
  enum { DIM = 16, SLOTS = 6 };
  ferroflash_write_cache_args args = {.size = sizeof args, .slot_mapping = LIST(4, -1, 1)};
  args.k = noise(FERROFLASH_F16, SHAPE(3, 1, DIM), 2);
  args.v = noise(FERROFLASH_F16, SHAPE(3, 1, DIM), 2);
  args.k_cache = fill(blank(FERROFLASH_E4M3, SHAPE(2, 3, 1, DIM)), zeros(SLOTS * DIM));
  args.k_descale = fill(blank(FERROFLASH_F32, SHAPE(1)), (double[]){0.125});
  REQUIRE(ferroflash_write_cache_preload(engine, &args) == FERROFLASH_INVALID);
  REQUIRE(strstr(ferroflash_last_error(), "v_cache is absent; expected it beside v"));
  args.v_cache = fill(blank_like(args.k_cache), zeros(SLOTS * DIM));
  CHECK(ferroflash_write_cache_preload(engine, &args));
  CHECK(ferroflash_write_cache(engine, &args, stream));
  for (int i = 0; i < 2; i++) {
    double *tokens = values(i ? args.v : args.k), *expected = zeros(SLOTS * DIM), gain = i ? 1 : 8;
    for (int d = 0; d < DIM; d++) expected[4 * DIM + d] = gain * tokens[d], expected[DIM + d] = gain * tokens[2 * DIM + d];
    expect_close("a cache", i ? args.v_cache : args.k_cache, expected, roundoff(FERROFLASH_E4M3));
  }
}
#endif
