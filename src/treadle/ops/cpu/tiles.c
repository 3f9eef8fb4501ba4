#include "tiles.h"

#define LINES_AHEAD 8

INLINE const char *line(Lines lines, i64 which, i64 at, i64 size) {
    return (const char *)lines.data + ((lines.index ? lines.index[which] : which) * lines.stride + at) * size;
}

INLINE void pack_rows_of(word *panels, Lines rows, i64 depth, i64 columns, const i64 size) {
    i64 steps = steps_of(depth);
    for (i64 step = 0, k = 0; step < steps; step++, k += PER_WORD) {
        for (i64 ahead = k + LINES_AHEAD; ahead < least(k + LINES_AHEAD + PER_WORD, depth); ahead++)
            for (i64 at = 0; at < columns; at += 64 / size) __builtin_prefetch(line(rows, ahead, at, size));
        const char *first = line(rows, k, 0, size), *second = line(rows, least(k + 1, depth - 1), 0, size);
        for (i64 at = 0; at < rounded_up(columns, PANEL); at += WIDE) {
            words own = (words)read_wide(first + at * size, size, columns - at);
            if (PER_WORD == 2) own = own >> 16 | (words)read_wide(second + at * size, size, k + 1 < depth ? columns - at : 0);
            *(words *)(panels + (at / PANEL * steps + step) * PANEL + at % PANEL) = own;
        }
    }
}

INLINE void transpose(words *square) {
#pragma GCC unroll 4
    for (int round = 1; round < WIDE; round *= 2) {
        words zipped[WIDE];
#pragma GCC unroll 8
        for (int i = 0; i < WIDE / 2; i++) {
            zipped[2 * i] = ZIP(square[i], square[i + WIDE / 2], 0);
            zipped[2 * i + 1] = ZIP(square[i], square[i + WIDE / 2], WIDE / 2);
        }
#pragma GCC unroll 16
        for (int i = 0; i < WIDE; i++) square[i] = zipped[i];
    }
}

INLINE void pack_columns_of(word *panels, Lines from, i64 depth, i64 columns, const i64 size) {
    static const float zeros[WIDE];
    i64 steps = steps_of(depth), whole = WIDE * PER_WORD;
    for (i64 at = 0; at < rounded_up(columns, PANEL); at += WIDE)
        for (i64 step = 0, k = 0; step < steps; step += WIDE, k += whole) {
            words square[WIDE], edge[WIDE];
            const void *lines[WIDE];
            for (int i = 0; i < WIDE; i++) {
                lines[i] = at + i < columns ? line(from, at + i, k, size) : (const char *)zeros;
                if (at + i + WIDE < columns) __builtin_prefetch(line(from, at + i + WIDE, k, size), 0, 2);
            }
            for (int i = 0; i < WIDE && depth - k < whole; i++)
                edge[i] = (words){0}, lines[i] = memcpy(edge + i, lines[i], (depth - k) * size);
#pragma GCC unroll 16
            for (int i = 0; i < WIDE; i++) square[i] = (words)read_wide(lines[i], size * PER_WORD, WIDE);
            transpose(square);
            word *out = panels + (at / PANEL * steps + step) * PANEL + at % PANEL;
#pragma GCC unroll 16
            for (int i = 0; i < WIDE; i++)
                if (step + i < steps) *(words *)(out + i * PANEL) = square[i];
        }
}

void pack_rows(word *panels, Lines rows, i64 depth, i64 columns) {
    if (rows.size == sizeof(real))
        pack_rows_of(panels, rows, depth, columns, sizeof(real));
    else
        pack_rows_of(panels, rows, depth, columns, sizeof(operand));
}

void pack_columns(word *panels, Lines from, i64 depth, i64 columns) {
    pack_columns_of(panels, from, depth, columns, sizeof(real));
}

INLINE wide multiply_add(wide sums, const operand *x, words weights) {
#if PER_WORD == 2
    return _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_epi32(*(const word *)x), (__m512bh)weights);
#else
    return sums + *x * (wide)weights;
#endif
}

// `height` rows times one panel, with the sums in registers. It fetches `ahead_step` bytes of `next` for each step.
INLINE void multiply_tile(const Block *b, i64 steps, i64 ahead_step, const int pairs, const int height) {
    wide sums[HEIGHT][2];
    const operand *x = b->x;
    const words *weights = (const words *)b->panels;
    const char *ahead = (const char *)b->next;
    i64 x_stride = b->x_stride, x_step = b->x_step;
#pragma GCC unroll 8
    for (int row = 0; row < height; row++) {
        const wide *own = (const wide *)(b->sums + row * b->sums_stride);
        sums[row][0] = b->adds ? own[0] : (wide){0}, sums[row][1] = b->adds ? own[1] : (wide){0};
    }
#pragma GCC unroll 2
    for (const words *end = weights + 2 * steps; weights < end; weights += 2, ahead += ahead_step) {
        __builtin_prefetch(ahead, 0, 2);
        if (WIDE == 16 && height < HEIGHT) __builtin_prefetch(ahead + ahead_step / 2, 0, 2);
#pragma GCC unroll 2
        for (int half = 0; half <= pairs; half++, x += x_step) {
            words left = weights[0], right = weights[1];
            if (pairs && half) left &= 0xFFFF0000, right &= 0xFFFF0000;
            if (pairs && !half) left <<= 16, right <<= 16;
#pragma GCC unroll 8
            for (int row = 0; row < height; row++) {
                sums[row][0] = multiply_add(sums[row][0], x + row * x_stride, left);
                sums[row][1] = multiply_add(sums[row][1], x + row * x_stride, right);
            }
        }
    }
#pragma GCC unroll 8
    for (int row = 0; row < height; row++) {
        wide *own = (wide *)(b->sums + row * b->sums_stride);
        own[0] = sums[row][0], own[1] = sums[row][1];
    }
}

static __attribute__((noinline)) void multiply_rows(const Block *b, i64 steps, i64 ahead_step, i64 height) {
    switch (height) {
#define CASE(rows)                                          \
    case rows:                                              \
        if (PER_WORD == 1 && b->pairs)                      \
            multiply_tile(b, steps, ahead_step, 1, rows);   \
        else                                                \
            multiply_tile(b, steps, ahead_step, 0, rows);   \
        break
        CASE(1); CASE(2); CASE(3); CASE(4); CASE(5); CASE(6);
#if HEIGHT > 6
        CASE(7); CASE(8);
#endif
    }
}

void multiply_block(Block block, i64 rows, i64 columns, i64 depth) {
    i64 per_word = block.pairs ? 2 : PER_WORD, steps = depth / per_word, tiles = (rows + HEIGHT - 1) / HEIGHT;
    // The tiles are of even heights, and share the fetching.
    i64 ahead_step = block.next && tiles ? 4 * PANEL / tiles : 0;
    for (i64 turn = 0, row = 0, height; turn < tiles; turn++, row += height) {
        height = (rows - row + tiles - turn - 1) / (tiles - turn);
        for (i64 panel = 0; panel * PANEL < columns; panel++) {
            Block tile = block;
            tile.sums += row * block.sums_stride + panel * PANEL;
            tile.x += row * block.x_stride, tile.panels += panel * block.panel_stride;
            tile.next = block.next ? block.next + panel * block.panel_stride + turn * steps * PANEL / tiles : tile.panels;
            multiply_rows(&tile, steps, ahead_step, height);
            if (depth % per_word) {  // What follows the last number in x may be NaN, or no memory at all.
                operand last[HEIGHT][2] = {0};
                for (i64 i = 0; i < height; i++) last[i][0] = tile.x[i * block.x_stride + depth - 1];
                tile.x = last[0], tile.x_stride = 2, tile.panels += steps * PANEL, tile.adds = 1;
                multiply_rows(&tile, 1, 0, height);
            }
        }
    }
}
