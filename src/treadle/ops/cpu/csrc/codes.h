// Turns quantised weights back into numbers.
#pragma once
#include "tiles.h"

// As `Codes` has them. Scales are bfloat16 if they are `narrow`, and a group is a multiple of LANES.
typedef struct {
    const uint8_t *codes;  // [rows, inputs * bits / 8].
    const uint8_t *zeros;  // [rows, groups], or NULL.
    const void *scales;    // [rows, groups].
    const float *table;    // What each code stands for. With `counts`, that is the code itself.
    i64 bits, group, narrow, counts, inputs;
} Coded;

// Both write panels from `rows` rows of weights and `count` of their inputs. `first` and `count` are multiples of
// LANES. A row of weights is a step of depth in the one, and a column in the other.
void pack_coded_rows(word *panels, const Coded *weights, i64 top, i64 rows, i64 first, i64 count);
void pack_coded_columns(word *panels, const Coded *weights, i64 top, i64 rows, i64 first, i64 count);
