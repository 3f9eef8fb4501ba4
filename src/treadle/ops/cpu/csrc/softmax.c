// Log-probs and draws. Both take a row of logits in the same slabs, so they agree to the bit.
#include <float.h>

#include "threads.h"
#include "tiles.h"

#define SLAB 1024
#define BLOCK 256  // As in drawing.py.
#define GREEDY -2

// A running softmax. `total` and `moment` are the sums of e and of e * log(e), where e = exp(logit - peak).
typedef struct {
    float logprob, entropy, log_sum;
    float chosen, peak, total, moment;
} Softmax;

static const Softmax EMPTY = {.peak = -FLT_MAX / 2};

INLINE float weight_of(float below_peak) { return below_peak < -64 ? 0 : exponential(below_peak); }

// Scales a slab's logits, and fills it up to a whole run with ones that have no weight.
static ONE_COPY void scale_slab(float *slab, const float *logits, i64 count, float scale) {
    for (i64 i = 0; i < count; i++) slab[i] = logits[i] * scale;
    for (i64 i = count; i < rounded_up(count, RUN); i++) slab[i] = -INFINITY;
}

// Takes in a slab of scaled logits, and leaves each one's e in its place. It returns what the old sums shrank by.
static ONE_COPY float fold(Softmax *s, float *slab, i64 count) {
    float peaks[RUN];
    float totals[RUN] = {0};
    float moments[RUN] = {0};
    for (int i = 0; i < RUN; i++) peaks[i] = s->peak;
    for (float *run = slab; run < slab + count; run += RUN)
#pragma omp simd
        for (int i = 0; i < RUN; i++) peaks[i] = larger(run[i], peaks[i]);
    float peak = run_peak(peaks);
    for (float *run = slab; run < slab + count; run += RUN)
#pragma omp simd
        for (int i = 0; i < RUN; i++) {
            float below = run[i] - peak;
            run[i] = weight_of(below);
            totals[i] += run[i];
            moments[i] += run[i] * larger(below, -64);
        }
    float fall = s->peak - peak;
    float decay = expf(fall);
    s->moment = decay * s->moment + decay * fall * s->total + run_sum(moments);
    s->total = decay * s->total + run_sum(totals);
    s->peak = peak;
    return decay;
}

static ONE_COPY void conclude(Softmax *s) {
    float log_total = logf(s->total);
    s->logprob = s->chosen - s->peak - log_total;
    s->entropy = log_total - s->moment / s->total;
    s->log_sum = s->peak + log_total;
}

// Logits for the tokens from `first` on, which is a multiple of SLAB. With `weights`, they are one slab: each e is
// written there, and the `width` numbers of each row of `sums` shrink as the peak rises.
typedef struct {
    Softmax *softmaxes;
    operand *weights;
    float *sums;
    const float *logits, *scales;
    const i64 *targets;
    i64 rows, columns, stride, first, width;
} Scoring;

static void score_row(const void *arguments, i64 row) {
    const Scoring *a = arguments;
    Softmax *s = &a->softmaxes[row];
    float slab[SLAB] ALIGNED;
    float decay = 1;
    if (a->first == 0) *s = EMPTY;
    for (i64 at = 0; at < a->columns; at += SLAB) {
        i64 count = least(SLAB, a->columns - at);
        i64 target = a->targets[row] - a->first - at;
        scale_slab(slab, a->logits + row * a->stride + at, count, a->scales[row]);
        if (0 <= target && target < count) s->chosen = slab[target];
        decay = fold(s, slab, count);
    }
    conclude(s);
    if (!a->weights) return;
    convert(a->weights + row * a->columns, sizeof(operand), slab, 4, a->columns);
    float *sums = a->sums + row * a->width;
    for (i64 i = 0; decay != 1 && i < a->width; i++) sums[i] *= decay;
}

void score(const Scoring *a) { parallel_for(score_row, a, a->rows, 2 * a->columns); }

// Each row has two numbers of `randomness`: one picks a block, and the other a token in it.
typedef struct {
    i64 *tokens;
    float *logprobs;
    const float *logits, *scales;
    const i64 *how;
    const double *randomness;
    i64 rows, columns, stride;
} Drawing;

// The index at which the running sum of the weights passes the share `u` of their total.
static i64 invert_cdf(const float *weights, i64 count, double u) {
    double total = 0;
    double sum = 0;
    for (i64 i = 0; i < count; i++) total += weights[i];
    for (i64 i = 0; i < count - 1; i++) {
        sum += weights[i];
        if (sum > u * total) return i;
    }
    return count - 1;
}

static float block_sum(const float *weights, i64 count) {
    float totals[RUN] = {0};
    for (i64 at = 0; at < count; at += RUN)
        for (int i = 0; i < RUN; i++) totals[i] += weights[at + i];
    return run_sum(totals);
}

static void draw_row(const void *arguments, i64 row) {
    const Drawing *a = arguments;
    const float *logits = a->logits + row * a->stride;
    i64 blocks = divided_up(a->columns, BLOCK);
    float slab[SLAB] ALIGNED;
    float weights[blocks];  // Each block's sum, relative to the peak when it was taken in.
    float peaks[blocks];
    Softmax s = EMPTY;
    i64 token = 0;  // Where the slab with the highest logit starts.
    for (i64 at = 0; at < a->columns; at += SLAB) {
        i64 count = least(SLAB, a->columns - at);
        float before = s.peak;
        scale_slab(slab, logits + at, count, a->scales[row]);
        fold(&s, slab, count);
        if (s.peak > before) token = at;
        for (i64 i = 0; i < count; i += BLOCK) {
            weights[(at + i) / BLOCK] = block_sum(slab + i, least(BLOCK, count - i));
            peaks[(at + i) / BLOCK] = s.peak;
        }
    }
    if (a->how[row] == GREEDY) {
        i64 end = least(token + SLAB, a->columns);
        for (i64 i = token; i < end; i++)
            if (logits[i] > logits[token]) token = i;
    } else {
        for (i64 i = 0; i < blocks; i++) weights[i] *= expf(peaks[i] - s.peak);
        token = invert_cdf(weights, blocks, a->randomness[2 * row]) * BLOCK;
        i64 count = least(BLOCK, a->columns - token);
        scale_slab(slab, logits + token, count, a->scales[row]);
        fold(&(Softmax){.peak = s.peak}, slab, count);
        token += invert_cdf(slab, count, a->randomness[2 * row + 1]);
    }
    scale_slab(slab, logits + token, 1, a->scales[row]);
    s.chosen = slab[0];
    conclude(&s);
    a->tokens[row] = token;
    a->logprobs[row] = s.logprob;
}

void draw(const Drawing *a) { parallel_for(draw_row, a, a->rows, 2 * a->columns); }
