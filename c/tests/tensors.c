#include "tensors.h"
#include "device.h"
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The bits of each type, and of a floating-point type's fraction.
static const struct {
  int bits, fraction;
} FORMATS[] = {
    [FERROFLASH_F16] = {16, 10}, [FERROFLASH_BF16] = {16, 7}, [FERROFLASH_F32] = {32, 23},
    [FERROFLASH_I32] = {32, 0},  [FERROFLASH_I64] = {64, 0},  [FERROFLASH_E4M3] = {8, 3},
#ifndef RELEASED_HEADER
    [FERROFLASH_BOOL] = {8, 0},
#endif
};

static size_t width(ferroflash_dtype dtype) { return FORMATS[dtype].bits / 8; }
static int bias(ferroflash_dtype dtype) { return (1 << (FORMATS[dtype].bits - FORMATS[dtype].fraction - 2)) - 1; }
double roundoff(ferroflash_dtype dtype) { return ldexp(1, -FORMATS[dtype].fraction - 1); }

// Rounds towards zero. The value is finite and within the type's range.
static uint64_t encode(ferroflash_dtype dtype, double value) {
  int fraction = FORMATS[dtype].fraction;
  if (fraction == 0) return (uint64_t)(int64_t)value;
  int exponent = (int)fmax(logb(value), 1 - bias(dtype));
  uint64_t significand = (uint64_t)ldexp(fabs(value), fraction - exponent);
  uint64_t magnitude = ((uint64_t)(exponent + bias(dtype) - 1) << fraction) + significand;
  return (uint64_t)(value < 0) << (FORMATS[dtype].bits - 1) | magnitude;
}

// Floating-point types only. The highest exponent counts as a NaN, since no test expects a number so large.
static double decode(ferroflash_dtype dtype, uint64_t code) {
  int fraction = FORMATS[dtype].fraction;
  uint64_t sign = 1ull << (FORMATS[dtype].bits - 1), one = 1ull << fraction;
  int field = (int)((code & (sign - 1)) >> fraction);
  if (field == 2 * bias(dtype) + 1) return NAN;
  double significand = (double)((code & (one - 1)) + (field ? one : 0));
  return ldexp(code & sign ? -significand : significand, (field ? field : 1) - bias(dtype) - fraction);
}

double *zeros(size_t count) {
  double *numbers = calloc(count, sizeof(double));
  REQUIRE(numbers);
  return numbers;
}

size_t elements(ferroflash_tensor tensor) {
  size_t count = 1;
  for (uint32_t axis = 0; axis < tensor.rank; axis++) count *= tensor.shape[axis];
  return count;
}

ferroflash_tensor blank_like(ferroflash_tensor tensor) {
  tensor.data = allocate(elements(tensor) * width(tensor.dtype));
  tensor.has_strides = 0;
  memset(tensor.strides, 0, sizeof tensor.strides);
  return tensor;
}

ferroflash_tensor blank(ferroflash_dtype dtype, const int64_t *shape) {
  ferroflash_tensor tensor = {.dtype = dtype};
  while (*shape) tensor.shape[tensor.rank++] = *shape++;
  return blank_like(tensor);
}

ferroflash_tensor fill(ferroflash_tensor tensor, const double *numbers) {
  size_t count = elements(tensor), size = width(tensor.dtype);
  char *bytes = (char *)zeros(count);
  for (size_t i = 0; i < count; i++) memcpy(bytes + i * size, &(uint64_t){encode(tensor.dtype, numbers[i])}, size);
  upload(tensor.data, bytes, count * size);
  return tensor;
}

ferroflash_tensor noise(ferroflash_dtype dtype, const int64_t *shape, double limit) {
  static uint64_t state = 1;
  ferroflash_tensor tensor = blank(dtype, shape);
  double *numbers = zeros(elements(tensor));
  for (size_t i = 0; i < elements(tensor); i++) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    numbers[i] = limit * (ldexp((double)(state >> 32), -31) - 1);
  }
  return fill(tensor, numbers);
}

ferroflash_tensor list(const double *numbers, size_t count) {
  return fill(blank(FERROFLASH_I32, SHAPE((int64_t)count)), numbers);
}

ferroflash_tensor narrow(ferroflash_tensor tensor, int axis, int start, int length) {
  int64_t stride = 1;
  for (int each = (int)tensor.rank - 1; each >= 0; stride *= tensor.shape[each--]) tensor.strides[each] = stride;
  tensor.data = (char *)tensor.data + start * tensor.strides[axis] * width(tensor.dtype);
  tensor.shape[axis] = length;
  tensor.has_strides = 1;
  return tensor;
}

double *values(ferroflash_tensor tensor) {
  if (!tensor.data) return NULL;
  size_t count = elements(tensor), size = width(tensor.dtype);
  char *bytes = (char *)zeros(count);
  double *numbers = zeros(count);
  download(bytes, tensor.data, count * size);
  for (size_t i = 0; i < count; i++) {
    uint64_t code = 0;
    memcpy(&code, bytes + i * size, size);
    numbers[i] = decode(tensor.dtype, code);
  }
  return numbers;
}

void expect_close(const char *name, ferroflash_tensor tensor, const double *expected, double tolerance) {
  double *actual = values(tensor), largest = 0;
  for (size_t i = 0; i < elements(tensor); i++) largest = fmax(largest, fabs(expected[i]));
  REQUIRE(largest > 0);
  for (size_t i = 0; i < elements(tensor); i++) {
    if (!(fabs(actual[i] - expected[i]) <= tolerance * largest)) {
      printf("FAILED\n%s[%zu] is %g; expected %g within %g\n", name, i, actual[i], expected[i], tolerance * largest);
      exit(1);
    }
  }
}
