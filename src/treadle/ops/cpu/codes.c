// Turns quantised weights back into numbers.
#include "tiles.h"

typedef int32_t lanes __attribute__((vector_size(32)));

// `count` numbers of one group, which start at `codes`.
INLINE void widen_run(float *restrict out, const Coded *w, const uint8_t *restrict codes, i64 group, i64 count) {
    uint32_t bits = w->narrow ? (uint32_t)((const uint16_t *)w->scales)[group] << 16 : ((const uint32_t *)w->scales)[group];
    float scale, zero = w->zeros ? w->zeros[group] : 0;
    memcpy(&scale, &bits, 4);
    if (w->bits == 4) {
        vec low = (AT(w->table) - zero) * scale, high = (AT(w->table + LANES) - zero) * scale;
        for (i64 i = 0; i < count; i += LANES, codes += LANES / 2) {
            int32_t eight;
            memcpy(&eight, codes, 4);
            lanes picks = (eight + (lanes){0}) >> (lanes){0, 4, 8, 12, 16, 20, 24, 28} & 15;
#ifdef __clang__
            for (int j = 0; j < LANES; j++) out[i + j] = picks[j] < LANES ? low[picks[j] & 7] : high[picks[j] & 7];
#else
            AT(out + i) = __builtin_shuffle(low, high, picks);
#endif
        }
    } else if (w->counts) {
#pragma omp simd
        for (i64 i = 0; i < count; i++) out[i] = (codes[i] - zero) * scale;
    } else
        for (i64 i = 0; i < count; i++) out[i] = (w->table[codes[i]] - zero) * scale;
}

void widen_block(void *to, i64 size, const Coded *w, i64 top, i64 rows, i64 first, i64 count) {
    float line[count] ALIGNED;
    i64 groups = w->inputs / w->group, first_group = first / w->group, first_end = w->group - first % w->group;
    for (i64 row = top; row < top + rows; row++, to = (char *)to + count * size) {
        i64 group = row * groups + first_group;
        for (i64 at = 0, end = first_end; at < count; at = end, end += w->group, group++) {
            const uint8_t *codes = w->codes + (row * w->inputs + first + at) / LANES * w->bits;
            __builtin_prefetch(codes + w->inputs * w->bits);  // Eight rows on.
            widen_run((size == 4 ? (float *)to : line) + at, w, codes, group, least(end, count) - at);
        }
        if (size == 2) convert(to, 2, line, 4, count);
    }
}

void widen(char *y, i64 size, const Coded *w, i64 rows) {
#pragma omp parallel for if (rows * w->inputs > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) widen_block(y + row * w->inputs * size, size, w, row, 1, 0, w->inputs);
}
