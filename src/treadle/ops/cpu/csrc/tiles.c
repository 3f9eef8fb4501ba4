// Packs matrices into panels, and multiplies by them.
#include "tiles.h"

#define LINES_AHEAD 8
#define CACHE_LINE 64

INLINE const char *line(Lines lines, i64 which, i64 at, i64 size) {
    return (const char *)lines.data + ((lines.index ? lines.index[which] : which) * lines.stride + at) * size;
}

// The words for `count` columns of one step, from column `at`. A pair's second line may be missing.
INLINE words step_words(const char *first, const char *second, i64 at, i64 count, const i64 size) {
    words own = (words)read_wide(first + at * size, size, count);
    if (PER_WORD == 1) return own;
    own >>= 16;
    if (second) own |= (words)read_wide(second + at * size, size, count);
    return own;
}

INLINE void pack_rows_of(word *panels, i64 steps, Lines rows, i64 depth, i64 columns, const i64 size) {
    for (i64 step = 0; step < steps_of(depth); step++) {
        i64 k = step * PER_WORD;
        for (i64 ahead = k + LINES_AHEAD; ahead < least(k + LINES_AHEAD + PER_WORD, depth); ahead++) {
            const char *later = line(rows, ahead, 0, size);
            for (i64 at = 0; at < columns * size; at += CACHE_LINE) __builtin_prefetch(later + at);
        }
        const char *first = line(rows, k, 0, size);
        const char *second = PER_WORD == 2 && k + 1 < depth ? line(rows, k + 1, 0, size) : NULL;
        words *out = (words *)(panels + step * PANEL);
        i64 at = 0;
        for (; at + PANEL <= columns; at += PANEL, out += steps * ACROSS)
            for (int i = 0; i < ACROSS; i++) out[i] = step_words(first, second, at + i * WIDE, WIDE, size);
        for (int i = 0; at < columns && i < ACROSS; i++)
            out[i] = step_words(first, second, at + i * WIDE, columns - at - i * WIDE, size);
    }
}

void pack_rows(word *panels, i64 steps, Lines rows, i64 depth, i64 columns) {
    if (rows.size == sizeof(real))
        pack_rows_of(panels, steps, rows, depth, columns, sizeof(real));
    else
        pack_rows_of(panels, steps, rows, depth, columns, sizeof(operand));
}

// Turns WIDE words of each of WIDE lines, and writes the first `steps` of them into a panel.
INLINE void pack_square(word *out, const char *const *lines, i64 offset, i64 steps) {
    words square[WIDE];
    UNROLLED
    for (int i = 0; i < WIDE; i++) square[i] = (words)read_wide(lines[i] + offset, sizeof(real) * PER_WORD, WIDE);
    transpose(square);
    UNROLLED
    for (int i = 0; i < WIDE; i++)
        if (i < steps) *(words *)(out + i * PANEL) = square[i];
}

// The same where the matrix ends inside the square.
static void pack_edge(word *out, const char *const *lines, i64 offset, i64 depth, i64 columns) {
    words copies[WIDE] = {0};
    const char *copied[WIDE];
    for (int i = 0; i < WIDE; i++) {
        copied[i] = (const char *)&copies[i];
        if (i < columns) memcpy(&copies[i], lines[i] + offset, depth * sizeof(real));
    }
    pack_square(out, copied, 0, steps_of(depth));
}

void pack_columns(word *panels, Lines from, i64 depth, i64 columns) {
    const i64 whole = WIDE * PER_WORD;
    i64 steps = steps_of(depth);
    for (i64 left = 0; left < rounded_up(columns, PANEL); left += WIDE) {
        const char *lines[WIDE], *later[WIDE];
        for (int i = 0; i < WIDE; i++) {
            lines[i] = line(from, least(left + i, columns - 1), 0, sizeof(real));
            later[i] = line(from, least(left + i + WIDE, columns - 1), 0, sizeof(real));
        }
        word *out = panels + left / PANEL * steps * PANEL + left % PANEL;
        for (i64 k = 0; k < depth; k += whole, out += WIDE * PANEL) {
            i64 offset = k * sizeof(real);
            if (offset % CACHE_LINE == 0)
                for (int i = 0; i < WIDE; i++) __builtin_prefetch(later[i] + offset);
            if (k + whole <= depth && left + WIDE <= columns)
                pack_square(out, lines, offset, WIDE);
            else
                pack_edge(out, lines, offset, least(depth - k, whole), columns - left);
        }
    }
}

INLINE wide multiply_add(wide sums, const operand *x, words weights) {
#if PER_WORD == 1
    return sums + *x * (wide)weights;
#elif defined(__aarch64__)
    bfloat16x8_t pair = vreinterpretq_bf16_u32(vdupq_n_u32(*(const word *)x));
    return vbfdotq_f32(sums, pair, vreinterpretq_bf16_u32((uint32x4_t)weights));
#else
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_epi32(*(const word *)x), (__m512bh)weights);
#endif
}

enum { WHOLE_WORDS, LOW_HALVES, HIGH_HALVES };

// One step along the depth, for all of a tile.
INLINE void add_step(wide sums[HEIGHT][ACROSS], const operand *x, i64 x_stride, const words *weights, const int part,
                     const int height) {
    words own[ACROSS];
    // Kept for their high halves, the words would push sums out of the registers. This has them loaded again.
    if (part == HIGH_HALVES) __asm__("" : "+r"(weights));
    UNROLLED
    for (int i = 0; i < ACROSS; i++) {
        own[i] = weights[i];
        if (part == LOW_HALVES) own[i] <<= 16;
        if (part == HIGH_HALVES) own[i] &= 0xFFFF0000;
    }
    UNROLLED
    for (int row = 0; row < height; row++) {
        UNROLLED
        for (int i = 0; i < ACROSS; i++) sums[row][i] = multiply_add(sums[row][i], x + row * x_stride, own[i]);
    }
}

// `height` rows times one panel.
INLINE void multiply_tile(const Block *b, i64 panel, i64 steps, const int pairs, const int height) {
    wide sums[HEIGHT][ACROSS];
    const operand *x = b->x;
    const words *weights = (const words *)(b->panels + panel * b->panel_stride);
    const i64 x_stride = b->x_stride;
    const i64 x_step = b->x_step;
    const i64 ahead_step = b->ahead_step;
    const char *ahead = b->ahead ? b->ahead + panel * b->ahead_stride : (const char *)weights;
    float *corner = b->sums + panel * PANEL;
    UNROLLED
    for (int row = 0; row < height; row++) {
        UNROLLED
        for (int i = 0; i < ACROSS; i++)
            sums[row][i] = b->adds ? ((wide *)(corner + row * b->sums_stride))[i] : (wide){0};
    }
#pragma GCC unroll 1  // Unrolled, the loop has too few registers with AVX2.
    for (const words *end = weights + ACROSS * steps; weights != end; weights += ACROSS) {
        __builtin_prefetch(ahead, 0, 2);
        if (4 * PANEL > CACHE_LINE && height < HEIGHT) __builtin_prefetch(ahead + ahead_step / 2, 0, 2);
        ahead += ahead_step;
        add_step(sums, x, x_stride, weights, pairs ? LOW_HALVES : WHOLE_WORDS, height);
        x += x_step;
        if (pairs) {
            add_step(sums, x, x_stride, weights, HIGH_HALVES, height);
            x += x_step;
        }
    }
    UNROLLED
    for (int row = 0; row < height; row++) {
        UNROLLED
        for (int i = 0; i < ACROSS; i++) ((wide *)(corner + row * b->sums_stride))[i] = sums[row][i];
    }
}

INLINE void multiply_tiles(const Block *b, i64 columns, i64 steps, const int height) {
    for (i64 panel = 0; panel * PANEL < columns; panel++)
        if (PER_WORD == 1 && b->pairs)
            multiply_tile(b, panel, steps, 1, height);
        else
            multiply_tile(b, panel, steps, 0, height);
}

// Each height has code of its own.
static ONE_COPY void multiply_steps(const Block *b, i64 rows, i64 columns, i64 steps) {
    if (rows == 1) multiply_tiles(b, columns, steps, 1);
    if (rows == 2) multiply_tiles(b, columns, steps, 2);
    if (rows == 3) multiply_tiles(b, columns, steps, 3);
    if (rows == 4) multiply_tiles(b, columns, steps, 4);
    if (rows == 5) multiply_tiles(b, columns, steps, 5);
#if HEIGHT >= 6
    if (rows == 6) multiply_tiles(b, columns, steps, 6);
#endif
#if HEIGHT == 8
    if (rows == 7) multiply_tiles(b, columns, steps, 7);
    if (rows == 8) multiply_tiles(b, columns, steps, 8);
#endif
}

// What follows the last number in x may be NaN, or no memory at all, so it is copied beside a zero.
static void multiply_half_step(Block block, i64 rows, i64 columns, i64 depth) {
    operand last[HEIGHT][2] = {0};
    for (i64 row = 0; row < rows; row++) last[row][0] = block.x[row * block.x_stride + depth - 1];
    block.x = last[0];
    block.x_stride = 2;
    block.panels += depth / 2 * PANEL;
    block.adds = 1;
    multiply_steps(&block, rows, columns, 1);
}

void multiply_strip(const Block *block, i64 rows, i64 columns, i64 depth) {
    int in_pairs = PER_WORD == 2 || block->pairs;
    multiply_steps(block, rows, columns, in_pairs ? depth / 2 : depth);
    if (in_pairs && depth % 2) multiply_half_step(*block, rows, columns, depth);
}

void multiply_block(Block block, i64 rows, i64 columns, i64 depth) {
    while (rows) {
        i64 height = next_height(rows);
        multiply_strip(&block, height, columns, depth);
        block.sums += height * block.sums_stride;
        block.x += height * block.x_stride;
        rows -= height;
    }
}
