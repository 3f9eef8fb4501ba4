// RMSNorm, RoPE and gated activations, with their gradients.
#include "elementwise.h"

#include "threads.h"

ONE_COPY void norm_row(real *y, const real *x, const float *weight, i64 width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (i64 i = 0; i < width; i++) squares += get(x[i]) * get(x[i]);
    float inverse = 1 / sqrtf(squares / width + eps);
#pragma omp simd
    for (i64 i = 0; i < width; i++) y[i] = put(get(x[i]) * inverse * weight[i]);
}

// With `dy`, `y` takes the gradient of x.
typedef struct {
    real *y;
    const real *dy, *x;
    const float *weight;
    i64 rows, width;
    double eps;
} RmsNorm;

static void norm_forward(const void *arguments, i64 row) {
    const RmsNorm *a = arguments;
    norm_row(a->y + row * a->width, a->x + row * a->width, a->weight, a->width, a->eps);
}

static void norm_backward(const void *arguments, i64 row) {
    const RmsNorm a = *(const RmsNorm *)arguments;
    const real *x = a.x + row * a.width;
    const real *dy = a.dy + row * a.width;
    real *dx = a.y + row * a.width;
    float squares = 0;
    float along_x = 0;
#pragma omp simd reduction(+ : squares, along_x)
    for (i64 i = 0; i < a.width; i++) {
        squares += get(x[i]) * get(x[i]);
        along_x += get(dy[i]) * a.weight[i] * get(x[i]);
    }
    float inverse = 1 / sqrtf(squares / a.width + (float)a.eps);
    float back = along_x / a.width * inverse * inverse;
#pragma omp simd
    for (i64 i = 0; i < a.width; i++) dx[i] = put((get(dy[i]) * a.weight[i] - get(x[i]) * back) * inverse);
}

void rms_norm(const RmsNorm *a) { parallel_for(a->dy ? norm_backward : norm_forward, a, a->rows, a->width); }

ONE_COPY void rotate_heads(real *y, const real *x, const real *cosines, const real *sines, i64 heads, i64 width,
                           float direction) {
    i64 half = width / 2;
    for (i64 head = 0; head < heads; head++, x += width, y += width)
#pragma omp simd
        for (i64 i = 0; i < half; i++) {
            float first = get(x[i]);
            float second = get(x[half + i]);
            float cosine = get(cosines[i]);
            float sine = direction * get(sines[half + i]);
            y[i] = put(first * cosine - second * sine);
            y[half + i] = put(second * cosine + first * sine);
        }
}

typedef struct {
    real *y;
    const real *x, *cosines, *sines;
    i64 tokens, token_stride, heads, width;
    double direction;
} Rope;

static void rotate_token(const void *arguments, i64 token) {
    const Rope *a = arguments;
    real *y = a->y + token * a->heads * a->width;
    const real *x = a->x + token * a->token_stride;
    rotate_heads(y, x, a->cosines + token * a->width, a->sines + token * a->width, a->heads, a->width, a->direction);
}

void rope(const Rope *a) { parallel_for(rotate_token, a, a->tokens, a->heads * a->width); }

static void swiglu_row(const void *arguments, i64 row) {
    const SwiGlu a = *(const SwiGlu *)arguments;
    const real *gate = a.gate_up + 2 * row * a.width;
    const real *up = gate + a.width;
    real *y = a.y + row * a.width;
#pragma omp simd
    for (i64 i = 0; i < a.width; i++) y[i] = put(get(gate[i]) / (1 + exponential(-get(gate[i]))) * get(up[i]));
}

void swiglu(const SwiGlu *a) { parallel_for(swiglu_row, a, a->rows, 2 * a->width); }

typedef struct {
    real *gradient;
    const real *dy, *gate_up;
    i64 rows, width;
} SwiGluBackward;

static void swiglu_backward_row(const void *arguments, i64 row) {
    const SwiGluBackward a = *(const SwiGluBackward *)arguments;
    const real *dy = a.dy + row * a.width;
    const real *gate = a.gate_up + 2 * row * a.width;
    const real *up = gate + a.width;
    real *d_gate = a.gradient + 2 * row * a.width;
    real *d_up = d_gate + a.width;
#pragma omp simd
    for (i64 i = 0; i < a.width; i++) {
        float g = get(gate[i]);
        float sigmoid = 1 / (1 + exponential(-g));
        float scaled = get(dy[i]) * sigmoid;
        d_gate[i] = put(scaled * get(up[i]) * (1 + g * (1 - sigmoid)));
        d_up[i] = put(scaled * g);
    }
}

void swiglu_backward(const SwiGluBackward *a) { parallel_for(swiglu_backward_row, a, a->rows, 2 * a->width); }

// The numbers from `slope` on are a `Gating`. With `dy`, `y` takes the gradient of the gates.
typedef struct {
    real *y, *d_up;
    const real *dy, *gates, *ups;
    i64 rows, width, gate_stride, up_stride;
    double slope, cubic, times_gate, limit, shift;
} Gated;

INLINE void gated_row(const Gated a, i64 row, const int backward) {
    const float slope = a.slope;
    const float cubic = a.cubic;
    const float times_gate = a.times_gate;
    const float limit = a.limit;
    const float shift = a.shift;
    const real *gates = a.gates + row * a.gate_stride;
    const real *ups = a.ups + row * a.up_stride;
    i64 start = row * a.width;
#pragma omp simd
    for (i64 i = 0; i < a.width; i++) {
        float raw_gate = get(gates[i]);
        float raw_up = get(ups[i]);
        float gate = raw_gate > limit ? limit : raw_gate;
        float up = raw_up > limit ? limit : raw_up < -limit ? -limit : raw_up;
        float sigmoid = 1 / (1 + exponential(-gate * (slope + cubic * gate * gate)));
        float factor = times_gate ? gate : 1;
        if (backward) {
            float scaled = get(a.dy[start + i]) * sigmoid;
            float rise = times_gate + factor * (1 - sigmoid) * (slope + 3 * cubic * gate * gate);
            a.y[start + i] = put(gate == raw_gate ? scaled * (up + shift) * rise : 0);
            a.d_up[start + i] = put(up == raw_up ? scaled * factor : 0);
        } else {
            a.y[start + i] = put(sigmoid * factor * (up + shift));
        }
    }
}

static void gated_forward(const void *arguments, i64 row) { gated_row(*(const Gated *)arguments, row, 0); }
static void gated_backward(const void *arguments, i64 row) { gated_row(*(const Gated *)arguments, row, 1); }

void gated(const Gated *a) { parallel_for(a->dy ? gated_backward : gated_forward, a, a->rows, 2 * a->width); }

typedef struct {
    float *cosines, *sines;
    const float *angles;
    i64 count;
} Waves;

// The library's own functions, one number at a time. Vector forms may round an array's last few numbers differently.
static void wave(const void *arguments, i64 i) {
    const Waves *a = arguments;
    a->cosines[i] = cosf(a->angles[i]);
    a->sines[i] = sinf(a->angles[i]);
}

void waves(const Waves *a) { parallel_for(wave, a, a->count, 16); }
