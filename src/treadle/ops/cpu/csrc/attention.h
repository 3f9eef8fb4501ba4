// Attention over keys that are picked by their slots, for decoding, prefill and training alike.
#pragma once
#include "vectors.h"

// Some tokens that follow each other. `slots` are those of their sequence, where the first stands at `position`.
typedef struct {
    i64 token, tokens, position;
    const i64 *slots;
} Piece;

// Which tokens see which. A thread takes a `bundle` of neighbouring pieces at a time.
typedef struct {
    const Piece *pieces;
    i64 count, bundle, heads, kv_heads, width, window;
    double scale;
} Plan;

typedef struct {
    real *y;                    // [tokens, heads, width].
    float *log_sums;            // [tokens, heads], or NULL.
    const float *sinks;         // [heads], or NULL.
    const real *q;              // [tokens, heads, width].
    const real *keys, *values;  // [slots, kv_heads, width].
    const Plan *plan;
} Attention;

void attention(const Attention *arguments);
