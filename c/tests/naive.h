// Attention and its gradients by their definitions, in doubles.
#pragma once
#include <ferroflash.h>

// Whole tensors, laid out as on the device. Without `dout` there are no gradients; results are added to what is there.
typedef struct {
  const double *q, *k, *v, *dout, *dlse;
  double *out, *lse, *dq, *dk, *dv, *dsinks;
  // Optional: what is added to the scores of every sequence, as (heads, queries, keys), and its gradient.
  const double *bias;
  double *dbias;
} Numbers;

// Where one sequence lies among the tokens of `Numbers`.
typedef struct {
  int first_query, queries, first_key, keys;
  // The place of its first LSE, and the distance between heads there.
  int first_lse, lse_stride;
} Sequence;

// The inputs of a call, and zeros for its results.
Numbers numbers_of(const ferroflash_forward_args *args);

// Takes the heads, the dims and the options from `args`.
void attend(const ferroflash_forward_args *args, Numbers numbers, Sequence sequence);

// Turns every head of one token as rotary embedding does at this position.
void turn(const ferroflash_forward_args *args, double *token, int heads, int position);
