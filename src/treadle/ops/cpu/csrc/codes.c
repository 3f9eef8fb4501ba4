// Dequantises weights: into rows of numbers, or straight into the panels that a product reads.
#include "codes.h"

#include "threads.h"

#define ROWS_AHEAD 8

INLINE float scale_of(const Coded *w, i64 group) {
    if (w->narrow) return float_of((uint32_t)((const uint16_t *)w->scales)[group] << 16);
    return ((const float *)w->scales)[group];
}

INLINE float zero_of(const Coded *w, i64 group) { return w->zeros ? w->zeros[group] : 0; }

INLINE const uint8_t *codes_at(const Coded *w, i64 row, i64 input) {
    return w->codes + (row * w->inputs + input) / 8 * w->bits;
}

// What each lane's code stands for.
INLINE wide look_up(const Coded *w, ints codes, const int bits, const int counts) {
    if (counts) return __builtin_convertvector(codes, wide);
#if !defined(__clang__) && WIDE == 16
    if (bits == 4) return __builtin_shuffle(*(const wide *)w->table, codes);
#elif !defined(__clang__) && WIDE == 8
    if (bits == 4) return __builtin_shuffle(AT(w->table), AT(w->table + WIDE), codes);
#endif
    wide values = {0};
    for (int lane = 0; lane < WIDE; lane++) values[lane] = w->table[codes[lane]];
    return values;
}

// `count` numbers of one group.
INLINE void widen_group(float *restrict out, const Coded *w, const uint8_t *restrict codes, i64 group, i64 count) {
    float scale = scale_of(w, group);
    float zero = zero_of(w, group);
    if (w->bits == 8 && w->counts) {
        for (i64 i = 0; i < count; i++) out[i] = (codes[i] - zero) * scale;
    } else if (w->bits == 8) {
        for (i64 i = 0; i < count; i++) out[i] = (w->table[codes[i]] - zero) * scale;
    } else {
        ints shifts = {0};
        for (int lane = 0; lane < WIDE; lane++) shifts[lane] = 4 * lane % 32;
        const i64 taken = least(WIDE, 8);  // Eight codes fill a word.
        for (i64 i = 0; i < count; i += taken) {
            int32_t packed = 0;
            memcpy(&packed, codes + i / 2, taken / 2);
            ints own = (packed + (ints){0}) >> shifts & 15;
            write_wide(out + i, (look_up(w, own, 4, w->counts) - zero) * scale, 4, taken);
        }
    }
}

// `count` numbers of one row, of `size` bytes each.
static void widen_line(void *to, i64 size, const Coded *w, i64 row, i64 first, i64 count) {
    float wide_line[size == 4 ? 1 : count];
    float *out = size == 4 ? to : wide_line;
    i64 group = (row * w->inputs + first) / w->group;
    i64 end = w->group - first % w->group;
    for (i64 at = 0; at < count; at = end, end += w->group) {
        __builtin_prefetch(codes_at(w, row + ROWS_AHEAD, first + at));
        widen_group(out + at, w, codes_at(w, row, first + at), group++, least(end, count) - at);
    }
    if (size == 2) convert(to, 2, out, 4, count);
}

void pack_coded_rows(word *panels, const Coded *w, i64 top, i64 rows, i64 first, i64 count) {
    real lines[rows * count];
    for (i64 row = 0; row < rows; row++) widen_line(lines + row * count, sizeof(real), w, top + row, first, count);
    pack_rows(panels, steps_of(rows), (Lines){lines, sizeof(real), count}, rows, count);
}

// A panel's words from the weights of one step, rounded as the model's own dtype would hold them.
INLINE words as_words(const wide *values) {
    if (PER_WORD == 2) return widened(narrowed(values[0])) | widened(narrowed(values[PER_WORD - 1])) << 16;
    if (sizeof(real) == 2) return nearest_bfloat16(values[0]) << 16;
    return (words)values[0];
}

// Writes the steps that one word of codes from each of WIDE rows makes.
INLINE void widen_words(word *out, const Coded *w, words codes, wide zeros, wide scales, const int bits,
                        const int counts) {
    UNROLLED
    for (int step = 0; step < 32 / bits / PER_WORD; step++) {
        wide values[PER_WORD];
        for (int i = 0; i < PER_WORD; i++) {
            ints own = (ints)(codes >> (step * PER_WORD + i) * bits & ((1 << bits) - 1));
            values[i] = (look_up(w, own, bits, counts) - zeros) * scales;
        }
        *(words *)(out + step * PANEL) = as_words(values);
    }
}

// Up to WIDE rows become the lanes of a panel. They are turned while they are still codes, which are far smaller.
INLINE void pack_lanes(word *out, const Coded *w, i64 top, i64 rows, i64 first, i64 count, const int bits,
                       const int counts) {
    const i64 per_word = 32 / bits;
    i64 groups = w->inputs / w->group;
    i64 group = top * groups + first / w->group;
    i64 group_end = -(first % w->group);
    wide zeros = {0};
    wide scales = {0};
    for (i64 k = 0; k < count;) {
        words square[WIDE];
        i64 taken = least(WIDE, (count - k) / per_word);
        UNROLLED
        for (int i = 0; i < WIDE; i++)
            square[i] = (words)read_wide(codes_at(w, top + least(i, rows - 1), first + k), 4, taken);
        transpose(square);
        for (int i = 0; i < taken; i++, k += per_word) {
            if (k >= group_end) {
                float lanes[2][WIDE];
                for (int lane = 0; lane < WIDE; lane++) {
                    i64 own = group + least(lane, rows - 1) * groups;
                    lanes[0][lane] = zero_of(w, own);
                    lanes[1][lane] = lane < rows ? scale_of(w, own) : 0;
                }
                zeros = *(wide *)lanes[0];
                scales = *(wide *)lanes[1];
                group++;
                group_end += w->group;
            }
            widen_words(out + k / PER_WORD * PANEL, w, square[i], zeros, scales, bits, counts);
        }
    }
}

void pack_coded_columns(word *panels, const Coded *weights, i64 top, i64 rows, i64 first, i64 count) {
    const Coded w = *weights;  // A copy, which writing to the panels cannot change.
    i64 steps = steps_of(count);
    for (i64 at = 0; at < rounded_up(rows, PANEL); at += WIDE) {
        word *out = panels + at / PANEL * steps * PANEL + at % PANEL;
        if (at >= rows)
            for (i64 step = 0; step < steps; step++) *(words *)(out + step * PANEL) = (words){0};
        else if (w.bits == 4 && w.counts)
            pack_lanes(out, &w, top + at, rows - at, first, count, 4, 1);
        else if (w.bits == 4)
            pack_lanes(out, &w, top + at, rows - at, first, count, 4, 0);
        else if (w.counts)
            pack_lanes(out, &w, top + at, rows - at, first, count, 8, 1);
        else
            pack_lanes(out, &w, top + at, rows - at, first, count, 8, 0);
    }
}

typedef struct {
    char *y;
    i64 size;
    const Coded *weights;
    i64 rows;
} Widening;

static void widen_row(const void *arguments, i64 row) {
    const Widening *a = arguments;
    i64 inputs = a->weights->inputs;
    widen_line(a->y + row * inputs * a->size, a->size, a->weights, row, 0, inputs);
}

void widen(const Widening *a) { parallel_for(widen_row, a, a->rows, a->weights->inputs); }
