#include "naive.h"
#include "tensors.h"
#include <math.h>

static int from_end(ferroflash_tensor tensor, int axis) { return (int)tensor.shape[tensor.rank - axis]; }

static double dot(const double *a, const double *b, int count) {
  double sum = 0;
  for (int i = 0; i < count; i++) sum += a[i] * b[i];
  return sum;
}

static void add(double *to, double factor, const double *from, int count) {
  for (int i = 0; i < count; i++) to[i] += factor * from[i];
}

// `ahead` is how far a key lies past the query's own position.
static int is_visible(const ferroflash_forward_args *args, int ahead) {
  if (args->causal && ahead > 0) return 0;
  if (!args->has_window) return 1;
  return (args->window_left < 0 || -ahead <= args->window_left) &&
         (args->window_right < 0 || ahead <= args->window_right);
}

Numbers numbers_of(const ferroflash_forward_args *args) {
  return (Numbers){
      .q = values(args->q), .k = values(args->k), .v = values(args->v),
      .out = zeros(elements(args->out)), .lse = zeros(elements(args->lse)),
      .dq = zeros(elements(args->q)), .dk = zeros(elements(args->k)), .dv = zeros(elements(args->v)),
      .dsinks = zeros(elements(args->sinks)),
  };
}

void attend(const ferroflash_forward_args *args, Numbers n, Sequence s) {
  int heads = from_end(args->q, 2), kv_heads = from_end(args->k, 2);
  int dim = from_end(args->q, 1), value_dim = from_end(args->v, 1);
  double scale = args->has_scale ? args->scale : 1 / sqrt(dim), cap = args->softcap;
  double *slopes = values(args->alibi_slopes), *sinks = values(args->sinks);
  double *weights = zeros(s.keys), *derivatives = zeros(s.keys);
  for (int i = 0; i < s.queries; i++) {
    for (int head = 0; head < heads; head++) {
      int row = (s.first_query + i) * heads + head, place = s.first_lse + head * s.lse_stride + i;
      int first = s.first_key * kv_heads + head / (heads / kv_heads);
      double sink = sinks ? exp(sinks[head]) : 0, sum = sink, *out = n.out + row * value_dim;
      for (int j = 0, key = first; j < s.keys; j++, key += kv_heads) {
        int ahead = j - (i + s.keys - s.queries);
        double score = scale * dot(n.q + row * dim, n.k + key * dim, dim);
        derivatives[j] = cap ? scale * (1 - pow(tanh(score / cap), 2)) : scale;
        if (cap) score = cap * tanh(score / cap);
        if (slopes) score -= slopes[head] * fabs((double)ahead);
        if (n.bias) score += n.bias[(head * s.queries + i) * s.keys + j];
        sum += weights[j] = is_visible(args, ahead) ? exp(score) : 0;
      }
      n.lse[place] = log(sum);
      for (int j = 0, key = first; j < s.keys; j++, key += kv_heads) {
        add(out, weights[j] / sum, n.v + key * value_dim, value_dim);
      }
      if (!n.dout) continue;

      const double *dout = n.dout + row * value_dim;
      double common = dot(dout, out, value_dim) - (n.dlse ? n.dlse[place] : 0);
      if (sinks) n.dsinks[head] -= sink / sum * common;
      for (int j = 0, key = first; j < s.keys; j++, key += kv_heads) {
        double dscore = weights[j] / sum * (dot(dout, n.v + key * value_dim, value_dim) - common);
        if (n.dbias) n.dbias[(head * s.queries + i) * s.keys + j] += dscore;
        dscore *= derivatives[j];
        add(n.dq + row * dim, dscore, n.k + key * dim, dim);
        add(n.dk + key * dim, dscore, n.q + row * dim, dim);
        add(n.dv + key * value_dim, weights[j] / sum, dout, value_dim);
      }
    }
  }
}

void turn(const ferroflash_forward_args *args, double *token, int heads, int position) {
  int pairs = from_end(args->rotary_cos, 1), dim = from_end(args->q, 1);
  double *cosines = values(narrow(args->rotary_cos, 0, position, 1));
  double *sines = values(narrow(args->rotary_sin, 0, position, 1));
  for (int head = 0; head < heads; head++) {
    for (int t = 0; t < pairs; t++) {
      double *first = token + head * dim + (args->rotary_interleaved ? 2 * t : t);
      double *second = first + (args->rotary_interleaved ? 1 : pairs), x = *first, y = *second;
      *first = x * cosines[t] - y * sines[t];
      *second = x * sines[t] + y * cosines[t];
    }
  }
}
