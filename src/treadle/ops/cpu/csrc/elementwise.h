// The small operators of a decoder layer, for one row at a time.
#pragma once
#include "vectors.h"

void norm_row(real *y, const real *x, const float *weight, i64 width, float eps);

// Turns the pairs that lie half a head apart. A `direction` of -1 turns them the other way, which is the gradient.
void rotate_heads(real *y, const real *x, const real *cosines, const real *sines, i64 heads, i64 width,
                  float direction);

typedef struct {
    real *y;              // [rows, width].
    const real *gate_up;  // [rows, 2 * width].
    i64 rows, width;
} SwiGlu;

void swiglu(const SwiGlu *arguments);
