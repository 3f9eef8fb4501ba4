// The core of every matrix product. A sum runs in order along the depth, so no row's result depends on another row.
#pragma once
#include "vectors.h"

// A tile's sums stay in registers: HEIGHT rows of ACROSS vectors.
#if WIDE == 16
#define HEIGHT 8
#define ACROSS 2
#elif WIDE == 4
#define HEIGHT 5
#define ACROSS 4
#else
#define HEIGHT 6
#define ACROSS 2
#endif
#define PANEL (ACROSS * WIDE)

// One instruction multiplies a word of 32 bits in each lane: two bfloat16 numbers if it can, or else one float32.
#if NATIVE_BFLOAT16
#define PER_WORD 2
typedef uint16_t operand;
#else
#define PER_WORD 1
typedef float operand;
#endif
typedef uint32_t word __attribute__((aligned(2), may_alias));

INLINE i64 steps_of(i64 depth) { return divided_up(depth, PER_WORD); }

// Numbers of `size` bytes in lines that lie `stride` numbers apart. An `index` picks some of the lines.
typedef struct {
    const void *data;
    i64 size, stride;
    const i64 *index;
} Lines;

// Both write panels, [columns / PANEL, steps, PANEL] in words, filled up with zeros. The first may be given more
// `steps` than it writes.
void pack_rows(word *panels, i64 steps, Lines rows, i64 depth, i64 columns);
void pack_columns(word *panels, Lines columns_of, i64 depth, i64 columns);

// sums[rows, columns rounded up to PANEL] = x @ panels, or with `adds`, +=.
typedef struct {
    float *sums;
    i64 sums_stride, adds;
    const operand *x;
    i64 x_stride, x_step;
    const word *panels;
    i64 panel_stride;
    i64 pairs;          // The panels hold pairs of bfloat16, although a word is one float32.
    const char *ahead;  // Memory to fetch meanwhile.
    i64 ahead_stride;   // How far apart the panels' shares of it start.
    i64 ahead_step;     // How many bytes are fetched for each word of depth.
} Block;

// A strip has at most HEIGHT rows.
void multiply_strip(const Block *block, i64 rows, i64 columns, i64 depth);
void multiply_block(Block block, i64 rows, i64 columns, i64 depth);

// The height of the next strip, so that the last ones are not left too low to keep the multipliers busy.
INLINE i64 next_height(i64 rows_left) {
    if (rows_left <= HEIGHT) return rows_left;
    return rows_left < 4 * HEIGHT ? divided_up(rows_left, divided_up(rows_left, HEIGHT)) : HEIGHT;
}
