// The small operators of a decoder layer. As torch calls, they take over a third of a decode step.
#include "vectors.h"

void rms_norm(real *y, const real *x, const float *weight, i64 rows, i64 width, double eps) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        const real *in = x + row * width;
        float squares = 0;
#pragma omp simd reduction(+ : squares)
        for (i64 i = 0; i < width; i++) squares += get(in[i]) * get(in[i]);
        float inverse = 1 / sqrtf(squares / width + (float)eps);
#pragma omp simd
        for (i64 i = 0; i < width; i++) y[row * width + i] = put(get(in[i]) * inverse * weight[i]);
    }
}

// The gradient of x alone.
void rms_norm_backward(real *dx, const real *dy, const real *x, const float *weight, i64 rows, i64 width, double eps) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        const real *in = x + row * width, *pull = dy + row * width;
        float squares = 0, along = 0;
#pragma omp simd reduction(+ : squares, along)
        for (i64 i = 0; i < width; i++) squares += get(in[i]) * get(in[i]), along += get(pull[i]) * weight[i] * get(in[i]);
        float inverse = 1 / sqrtf(squares / width + (float)eps), back = along / width * inverse * inverse;
#pragma omp simd
        for (i64 i = 0; i < width; i++) dx[row * width + i] = put((get(pull[i]) * weight[i] - get(in[i]) * back) * inverse);
    }
}

// `direction` -1 turns the other way, which is the gradient.
void rope(real *y, const real *x, const real *cosines, const real *sines, i64 tokens, i64 token_stride, i64 heads,
          i64 width, double direction) {
    i64 half = width / 2;
    float sign = direction;
#pragma omp parallel for if (tokens * heads * width > WORTH_THREADS)
    for (i64 token = 0; token < tokens; token++)
        for (i64 head = 0; head < heads; head++) {
            const real *in = x + token * token_stride + head * width;
            const real *c = cosines + token * width, *s = sines + token * width + half;
            real *out = y + (token * heads + head) * width;
#pragma omp simd
            for (i64 i = 0; i < half; i++) {
                out[i] = put(get(in[i]) * get(c[i]) - sign * get(in[half + i]) * get(s[i]));
                out[half + i] = put(get(in[half + i]) * get(c[i]) + sign * get(in[i]) * get(s[i]));
            }
        }
}

void swiglu(real *y, const real *gate_up, i64 rows, i64 width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        const real *gate = gate_up + 2 * row * width, *up = gate + width;
#pragma omp simd
        for (i64 i = 0; i < width; i++)
            y[row * width + i] = put(get(gate[i]) / (1 + exponential(-get(gate[i]))) * get(up[i]));
    }
}

void swiglu_backward(real *gradient, const real *dy, const real *gate_up, i64 rows, i64 width) {
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        const real *gate = gate_up + 2 * row * width, *up = gate + width;
        real *d_gate = gradient + 2 * row * width, *d_up = d_gate + width;
#pragma omp simd
        for (i64 i = 0; i < width; i++) {
            float g = get(gate[i]), sigmoid = 1 / (1 + exponential(-g)), scaled = get(dy[row * width + i]) * sigmoid;
            d_gate[i] = put(scaled * get(up[i]) * (1 + g * (1 - sigmoid)));
            d_up[i] = put(scaled * g);
        }
    }
}

// `form` is a Gating: slope, cubic, times_gate, limit, shift. With `dy` it writes the two gradients instead.
void gated(real *y, real *d_up, const real *dy, const real *gates, const real *ups, const float *form, i64 rows,
           i64 width, i64 gate_stride, i64 up_stride) {
    float slope = form[0], cubic = form[1], times = form[2], limit = form[3], shift = form[4];
#pragma omp parallel for if (rows * width > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) {
        const real *gate = gates + row * gate_stride, *up = ups + row * up_stride;
#define OPEN                                                                                                     \
    float g_in = get(gate[i]), u_in = get(up[i]);                                                                \
    float g = g_in > limit ? limit : g_in, u = u_in > limit ? limit : u_in < -limit ? -limit : u_in;             \
    float sigmoid = 1 / (1 + exponential(-g * (slope + cubic * g * g))), factor = times ? g : 1
        if (!dy) {
#pragma omp simd
            for (i64 i = 0; i < width; i++) {
                OPEN;
                y[row * width + i] = put(sigmoid * factor * (u + shift));
            }
            continue;
        }
#pragma omp simd
        for (i64 i = 0; i < width; i++) {
            OPEN;
            float scaled = get(dy[row * width + i]) * sigmoid;
            float rise = times + factor * (1 - sigmoid) * (slope + 3 * cubic * g * g);
            y[row * width + i] = put(g == g_in ? scaled * (u + shift) * rise : 0);
            d_up[row * width + i] = put(u == u_in ? scaled * factor : 0);
        }
    }
}

// The library's own functions, one number at a time. Vector forms may round an array's last few numbers differently.
void waves(float *cosines, float *sines, const float *angles, i64 count) {
#pragma omp parallel for if (count > WORTH_THREADS / 8)
    for (i64 i = 0; i < count; i++) cosines[i] = cosf(angles[i]), sines[i] = sinf(angles[i]);
}

typedef int32_t lanes __attribute__((vector_size(32)));
#define PAIR_SUMS(a, b) (PICK(lanes, a, b, 0, 2, 8, 10, 4, 6, 12, 14) + PICK(lanes, a, b, 1, 3, 9, 11, 5, 7, 13, 15))

// The dot products of `height` rows of x with four rows of a weight. Each is summed lane by lane and then in one tree.
INLINE void dot_tile(float *y, i64 y_stride, const float *x, const float *const w[4], i64 depth, i64 columns,
                     const float *ahead, const int height) {
    vec sums[3][4] = {0};
    for (i64 k = 0; k < depth; k += LANES) {
        __builtin_prefetch(ahead + k, 0, 2);
#pragma GCC unroll 4
        for (int column = 0; column < 4; column++) {
            vec weights = AT(w[column] + k);
#ifdef __AVX2__
            __asm__("" : "+x"(weights));  // Keeps it in a register, or it is loaded again for every row.
#endif
#pragma GCC unroll 3
            for (int row = 0; row < height; row++) sums[row][column] += AT(x + row * depth + k) * weights;
        }
    }
#pragma GCC unroll 3
    for (int row = 0; row < height; row++) {
        vec first = PAIR_SUMS(sums[row][0], sums[row][1]), second = PAIR_SUMS(sums[row][2], sums[row][3]);
        vec halves = PAIR_SUMS(first, second), whole = halves + PICK(lanes, halves, halves, 4, 5, 6, 7, 0, 1, 2, 3);
        if (columns >= 4)
            memcpy(y + row * y_stride, &whole, 4 * sizeof(float));
        else
            for (int column = 0; column < columns; column++) y[row * y_stride + column] = whole[column];
    }
}

// Quantised weights, as `Codes` has them. Scales are bfloat16 if they are `narrow`, and a group is a multiple of LANES.
typedef struct {
    const uint8_t *codes, *zeros;
    const void *scales;
    const float *table;
    i64 bits, group, narrow, counts;
} Coded;

INLINE void widen_row(float *restrict out, const Coded *w, i64 row, i64 depth) {
    const uint8_t *restrict codes = w->codes + row * (depth * w->bits / 8);
    for (i64 at = 0, index = row * (depth / w->group), size = w->group; at < depth; at += size, index++) {
        uint32_t bits = w->narrow ? (uint32_t)((const uint16_t *)w->scales)[index] << 16 : ((const uint32_t *)w->scales)[index];
        float scale, zero = w->zeros ? w->zeros[index] : 0;
        memcpy(&scale, &bits, 4);
        if (w->bits == 4) {
            vec low = (AT(w->table) - zero) * scale, high = (AT(w->table + LANES) - zero) * scale;
            for (i64 i = at; i < at + size; i += LANES) {
                int32_t word;
                memcpy(&word, codes + i / 2, 4);
                lanes picks = (word + (lanes){0}) >> (lanes){0, 4, 8, 12, 16, 20, 24, 28} & 15;
#ifdef __clang__
                for (int j = 0; j < LANES; j++) out[i + j] = picks[j] < LANES ? low[picks[j] & 7] : high[picks[j] & 7];
#else
                AT(out + i) = __builtin_shuffle(low, high, picks);
#endif
            }
        } else if (w->counts) {
#pragma omp simd
            for (i64 i = at; i < at + size; i++) out[i] = (codes[i] - zero) * scale;
        } else
            for (i64 i = at; i < at + size; i++) out[i] = (w->table[codes[i]] - zero) * scale;
    }
}

void widen(float *y, const Coded *coded, i64 rows, i64 depth) {
#pragma omp parallel for if (rows * depth > WORTH_THREADS)
    for (i64 row = 0; row < rows; row++) widen_row(y + row * depth, coded, row, depth);
}

// y = x @ weight.T, where depth is a multiple of LANES. An entry is summed in one order, whatever surrounds it.
// With `coded` in place of a weight, each four rows are widened just before they are used.
void exact_product(float *y, const float *x, const float *weight, const Coded *coded, i64 rows, i64 columns, i64 depth) {
    enum { PANEL = 64, X_FLOATS = 49152 };  // A block of x stays in the second-level cache.
    i64 block = X_FLOATS / depth < 48 ? 48 : X_FLOATS / depth / 3 * 3;
#pragma omp parallel for collapse(2) schedule(static) if (rows * columns * depth > 8 * WORTH_THREADS)
    for (i64 first = 0; first < rows; first += block)
        for (i64 panel = 0; panel < columns; panel += PANEL)
            for (i64 column = panel; column < panel + PANEL && column < columns; column += 4) {
                i64 left = columns - column, end = first + block < rows ? first + block : rows, row = first, turn = 0;
                float widened[coded ? 4 * depth : 1];
                const float *w[4];
                for (int i = 0; i < 4; i++) {
                    i64 own = column + (i < left ? i : 0);
                    if (coded) widen_row(widened + i * depth, coded, own, depth);
                    w[i] = coded ? widened + i * depth : weight + own * depth;
                }
                // Each tile fetches one of the next four rows of the weight.
#define TILE(height)                                                                     \
    dot_tile(y + row * columns + column, columns, x + row * depth, w, depth, left, \
             coded ? widened : w[turn++ % 4] + 4 * depth, height)
                for (; row + 3 <= end; row += 3) TILE(3);
                if (end - row == 2) TILE(2);
                if (end - row == 1) TILE(1);
            }
}
