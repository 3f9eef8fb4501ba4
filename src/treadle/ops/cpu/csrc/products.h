// Sums of matrix products. Frozen weights are packed once: BLAS would pack them again on every call.
#pragma once
#include "tiles.h"

enum {
    PAIRS,          // bfloat16, [columns / PANEL, depth / 2, PANEL, 2].
    PANELS,         // What `pack` writes.
    BY_ROWS,        // `real`, with each step of depth in a line, and lines `stride` apart.
    BY_COLUMNS,     // The same with each column in a line.
    CODED_ROWS,     // A `Coded`, whose rows are steps of depth.
    CODED_COLUMNS,  // One whose rows are columns.
};

// The right side of a product. It takes the columns of x from `first`, and makes the result's from `left`.
typedef struct {
    const void *weights;
    i64 form, stride, first, depth, left, columns;
} Factor;

typedef struct {
    const Factor *each;
    i64 count;
} Factors;

// The rows of x from `top` to `bottom`, times each factor.
typedef struct {
    const operand *x;
    i64 x_stride, top, bottom;
    Factors factors;
} Term;

// y = the bias and the terms, summed in that order and rounded once. With `adds`, y takes the place of the bias.
// A factor in PAIRS starts at column 0.
typedef struct {
    char *y;
    i64 size, adds, rows, columns;
    const float *bias;
    const Term *terms;
    i64 count;
} Product;

void product(const Product *product);
