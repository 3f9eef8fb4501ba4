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
