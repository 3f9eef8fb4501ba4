// Attention over keys that are picked by their slots, for decoding, prefill and training alike.
// Keys are taken in chunks at fixed positions, so a token's result is the same to the bit in all three.
#include "tiles.h"

#define CHUNK 128
#define RUN 32  // A row's weights are summed in this many lanes, whatever the processor's.

// Some tokens that follow each other. `slots` are those of their sequence, where the first stands at `position`.
typedef struct {
    i64 token, tokens, position;
    const i64 *slots;
} Piece;

typedef struct {
    const real *q, *keys, *values;
    const Piece *pieces;
    i64 count, heads, kv_heads, width, window;
    double scale;
} Attention;

// One piece at one key-value head. It has a row for each token and query head.
typedef struct {
    const Attention *all;
    const Piece *piece;
    i64 kv, group, rows, padded_width;
    i64 start, keys, slots[CHUNK];  // The chunk in hand.
} Job;

INLINE Job begin(const Attention *all, const Piece *piece, i64 kv) {
    i64 group = all->heads / all->kv_heads, first = most(piece->position + 1 - all->window, 0);
    return (Job){all, piece, kv, group, piece->tokens * group, rounded_up(all->width, PANEL), first / RUN * RUN};
}

INLINE int next_chunk(Job *job) {
    i64 first = job->piece->position + 1 - job->all->window, end = job->piece->position + job->piece->tokens;
    job->start += job->keys, job->keys = least(CHUNK - job->start % CHUNK, end - job->start);
    // A slot before the window may be another's by now, and hold NaN.
    for (i64 j = 0; j < job->keys; j++) job->slots[j] = job->piece->slots[most(job->start + j, first)];
    return job->keys > 0;
}

INLINE i64 head_of(const Job *job, i64 row) {
    return (job->piece->token + row / job->group) * job->all->heads + job->kv * job->group + row % job->group;
}

INLINE Lines in_chunk(const Job *job, const real *cache) {
    return (Lines){cache + job->kv * job->all->width, sizeof(real), job->all->kv_heads * job->all->width, job->slots};
}

INLINE void gather(operand *rows, const Job *job, const real *from) {
    for (i64 row = 0, width = job->all->width; row < job->rows; row++)
        convert(rows + row * width, sizeof(operand), from + head_of(job, row) * width, sizeof(real), width);
}

// scores[rows, CHUNK] = rows @ the chunk's transpose.
INLINE void score(float *scores, const Job *job, const operand *rows, const real *cache, word *held) {
    i64 width = job->all->width;
    pack_columns(held, in_chunk(job, cache), width, job->keys);
    multiply_block((Block){scores, CHUNK, 0, rows, width, PER_WORD, held, steps_of(width) * PANEL}, job->rows, job->keys, width);
}

// sums[rows, padded width] += weights @ the chunk. A weight of 0 follows an odd number of keys.
INLINE void mix(float *sums, const Job *job, const operand *weights, const real *cache, word *held) {
    i64 steps = steps_of(job->keys);
    pack_rows(held, in_chunk(job, cache), job->keys, job->all->width);
    Block block = {sums, job->padded_width, 1, weights, CHUNK, PER_WORD, held, steps * PANEL};
    multiply_block(block, job->rows, job->all->width, steps * PER_WORD);
}

// Scales a row's scores and makes the hidden ones -inf. It returns the highest.
INLINE float mask(float *scores, const Job *job, i64 row) {
    i64 seen = job->piece->position + row / job->group + 1 - job->start;
    int low = most(seen - job->all->window, 0), high = least(seen, job->keys);
    float peaks[RUN], peak = -INFINITY, scale = job->all->scale;
    for (int i = 0; i < RUN; i++) peaks[i] = peak;
    for (int j = 0; j < job->keys; j += RUN, scores += RUN)
#pragma omp simd
        for (int i = 0; i < RUN; i++) {
            scores[i] = (j + i >= low) & (j + i < high) ? scores[i] * scale : -INFINITY;
            peaks[i] = scores[i] > peaks[i] ? scores[i] : peaks[i];
        }
    for (int i = 0; i < LANES; i++) {
        float a = peaks[i] > peaks[i + 8] ? peaks[i] : peaks[i + 8], b = peaks[i + 16] > peaks[i + 24] ? peaks[i + 16] : peaks[i + 24];
        peaks[i] = a > b ? a : b;
    }
    for (int i = 0; i < LANES; i++) peak = peaks[i] > peak ? peaks[i] : peak;
    return peak;
}

INLINE float weight_of(float score, float peak) { return score == -INFINITY ? 0 : exponential(score - peak); }

static void attend(real *y, float *log_sums, const float *sinks, Job job) {
    i64 rows = job.rows, width = job.all->width, padded = job.padded_width;
    operand q[rows * width], weights[rows][CHUNK] ALIGNED;
    float sums[rows][padded] ALIGNED, scores[rows][CHUNK] ALIGNED, totals[rows][RUN] ALIGNED, peaks[rows];
    word held[CHUNK * padded] ALIGNED;
    gather(q, &job, job.all->q);
    memset(sums, 0, sizeof sums), memset(totals, 0, sizeof totals);
    for (i64 row = 0; row < rows; row++)
        peaks[row] = sinks ? sinks[head_of(&job, row) % job.all->heads] : -INFINITY, totals[row][0] = sinks != 0;
    while (next_chunk(&job)) {
        score(scores[0], &job, q, job.all->keys, held);
        for (i64 row = 0; row < rows; row++) {
            float *own = scores[row], *total = totals[row], peak = mask(own, &job, row);
            if (peak > peaks[row]) {
                float decay = exponential(peaks[row] - peak);
                for (i64 i = 0; i < padded; i += WIDE) *(wide *)(sums[row] + i) *= decay;
                for (i64 i = 0; i < RUN; i += WIDE) *(wide *)(total + i) *= decay;
                peaks[row] = peak;
            }
            peak = peaks[row];
            for (i64 j = 0; j < job.keys; j += RUN, own += RUN) {
#pragma omp simd
                for (int i = 0; i < RUN; i++) total[i] += own[i] = weight_of(own[i], peak);
                convert(weights[row] + j, sizeof(operand), own, 4, RUN);
            }
        }
        mix(sums[0], &job, weights[0], job.all->values, held);
    }
    for (i64 row = 0; row < rows; row++) {
        const float *own = totals[row];
        float total = lane_sum((AT(own) + AT(own + 8)) + (AT(own + 16) + AT(own + 24)));
        for (i64 i = 0; i < padded; i += WIDE) *(wide *)(sums[row] + i) *= 1 / total;
        convert(y + head_of(&job, row) * width, sizeof(real), sums[row], 4, width);
        log_sums[head_of(&job, row)] = peaks[row] + logf(total);
    }
}

void attention(real *y, float *log_sums, const float *sinks, const Attention *all) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (i64 piece = 0; piece < all->count; piece++)
        for (i64 kv = 0; kv < all->kv_heads; kv++) attend(y, log_sums, sinks, begin(all, all->pieces + piece, kv));
}

// The chunk's rows of `gradient` += weights.T @ rows. Once packed, the weights can be read as their own transpose.
INLINE void spread(float *gradient, const Job *job, const operand *weights, const word *rows, word *held) {
    i64 steps = steps_of(job->rows), width = job->all->width;
    float sums[PANEL][job->padded_width] ALIGNED;
    pack_rows(held, (Lines){weights, sizeof(operand), CHUNK}, job->rows, job->keys);
    for (i64 first = 0; first < job->keys; first += PANEL) {
        i64 keys = least(PANEL, job->keys - first);
        const operand *x = (const operand *)(held + first * steps);
        Block block = {sums[0], job->padded_width, 0, x, PER_WORD, PANEL * PER_WORD, rows, steps * PANEL};
        multiply_block(block, keys, width, steps * PER_WORD);
        for (i64 j = 0; j < keys; j++) {
            float *own = gradient + (job->slots[first + j] * job->all->kv_heads + job->kv) * width;
#pragma omp simd
            for (i64 i = 0; i < width; i++) own[i] += sums[j][i];
        }
    }
}

static void attend_backward(real *d_q, float *d_keys, float *d_values, float *deltas, const real *dy, const real *y,
                            const float *log_sums, Job job) {
    i64 rows = job.rows, width = job.all->width, padded = job.padded_width;
    operand q[rows * width], d_out[rows * width], weights[rows][CHUNK] ALIGNED, slopes[rows][CHUNK] ALIGNED;
    float sums[rows][padded] ALIGNED, scores[rows][CHUNK] ALIGNED, pulls[rows][CHUNK] ALIGNED, scale = job.all->scale;
    word held[CHUNK * most(padded, rows)] ALIGNED, q_panels[rows * padded] ALIGNED, d_panels[rows * padded] ALIGNED;
    gather(q, &job, job.all->q), gather(d_out, &job, dy);
    pack_rows(q_panels, (Lines){q, sizeof(operand), width}, rows, width);
    pack_rows(d_panels, (Lines){d_out, sizeof(operand), width}, rows, width);
    memset(sums, 0, sizeof sums);
    for (i64 row = 0; row < rows; row++) {
        i64 head = head_of(&job, row);
        float delta = 0;
#pragma omp simd reduction(+ : delta)
        for (i64 i = head * width; i < (head + 1) * width; i++) delta += get(y[i]) * get(dy[i]);
        deltas[head] = delta;
    }
    while (next_chunk(&job)) {
        score(scores[0], &job, q, job.all->keys, held);
        score(pulls[0], &job, d_out, job.all->values, held);
        for (i64 row = 0; row < rows; row++) {
            float *own = scores[row], *pull = pulls[row], delta = deltas[head_of(&job, row)];
            float log_sum = log_sums[head_of(&job, row)];
            mask(own, &job, row);
            for (i64 j = 0; j < job.keys; j += RUN, own += RUN, pull += RUN) {
#pragma omp simd
                for (int i = 0; i < RUN; i++) {
                    own[i] = weight_of(own[i], log_sum);
                    pull[i] = own[i] == 0 ? 0 : own[i] * (pull[i] - delta) * scale;
                }
                convert(weights[row] + j, sizeof(operand), own, 4, RUN);
                convert(slopes[row] + j, sizeof(operand), pull, 4, RUN);
            }
        }
        mix(sums[0], &job, slopes[0], job.all->keys, held);
        spread(d_values, &job, weights[0], d_panels, held);
        spread(d_keys, &job, slopes[0], q_panels, held);
    }
    for (i64 row = 0; row < rows; row++) convert(d_q + head_of(&job, row) * width, sizeof(real), sums[row], 4, width);
}

// Pieces have keys in common, so each of `shares` adds to its own copy of their gradients, `size` numbers long.
void attention_backward(real *d_q, float *d_keys, float *d_values, float *deltas, const real *dy, const real *y,
                        const float *log_sums, const Attention *all, i64 shares, i64 size) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (i64 share = 0; share < shares; share++)
        for (i64 kv = 0; kv < all->kv_heads; kv++)
            for (i64 piece = share; piece < all->count; piece += shares)
                attend_backward(d_q, d_keys + share * size, d_values + share * size, deltas, dy, y, log_sums,
                                begin(all, all->pieces + piece, kv));
}
