// Flash attention and its gradient. Keys are taken in chunks at fixed positions, so a token's result is the same to
// the bit in any batch.
#include "attention.h"

#include "threads.h"
#include "tiles.h"

#define CHUNK 128

// One piece at one key-value head. It has a row for each token and query head.
typedef struct {
    const Plan *plan;
    const Piece *piece;
    i64 kv;            // The key-value head.
    i64 group;         // The query heads that share it.
    i64 rows;          // The piece's tokens times `group`.
    i64 width;         // Of a head.
    i64 padded_width;  // The same, in whole panels.
    i64 start;         // The position of the current chunk's first key.
    i64 keys;          // How many keys that chunk has.
    i64 slots[CHUNK];  // Their slots in the cache.
} Job;

INLINE i64 first_seen(const Job *job) { return job->piece->position + 1 - job->plan->window; }

INLINE void begin(Job *job, const Plan *plan, i64 piece, i64 kv) {
    job->plan = plan;
    job->piece = &plan->pieces[piece];
    job->kv = kv;
    job->group = plan->heads / plan->kv_heads;
    job->rows = job->piece->tokens * job->group;
    job->width = plan->width;
    job->padded_width = rounded_up(plan->width, PANEL);
    job->start = most(first_seen(job), 0) / RUN * RUN;
    job->keys = 0;
}

// Moves on to the next chunk of keys, and says whether there is one.
INLINE int next_chunk(Job *job) {
    i64 end = job->piece->position + job->piece->tokens;
    i64 first = first_seen(job);
    job->start += job->keys;
    job->keys = least(CHUNK - job->start % CHUNK, end - job->start);
    // A slot before the window may be another's by now, and hold NaN.
    for (i64 j = 0; j < job->keys; j++) job->slots[j] = job->piece->slots[most(job->start + j, first)];
    return job->keys > 0;
}

// A row's place among all the tokens' query heads.
INLINE i64 head_of(const Job *job, i64 row) {
    return (job->piece->token + row / job->group) * job->plan->heads + job->kv * job->group + row % job->group;
}

// The chunk's keys or values, from its key `first` on.
INLINE Lines in_chunk(const Job *job, const real *cache, i64 first) {
    return (Lines){cache + job->kv * job->width, sizeof(real), job->plan->kv_heads * job->width, job->slots + first};
}

// Copies the job's rows out of [tokens, heads, width].
INLINE void gather(operand *rows, const Job *job, const real *from) {
    i64 width = job->width;
    for (i64 row = 0; row < job->rows; row++)
        convert(rows + row * width, sizeof(operand), from + head_of(job, row) * width, sizeof(real), width);
}

// scores[rows, CHUNK] = rows @ the chunk's transpose. `held` already has the first `packed` keys, in whole panels.
INLINE void score(float *scores, const Job *job, const operand *rows, const real *cache, word *held, i64 packed) {
    i64 steps = steps_of(job->width);
    pack_columns(held + packed * steps, in_chunk(job, cache, packed), job->width, job->keys - packed);
    Block block = {scores, CHUNK, 0, rows, job->width, PER_WORD, held, steps * PANEL};
    multiply_block(block, job->rows, job->keys, job->width);
}

// sums[rows, padded width] += weights @ the chunk. A weight of 0 follows an odd number of keys.
INLINE void mix(float *sums, const Job *job, const operand *weights, const real *cache, word *held, i64 packed) {
    i64 steps = steps_of(CHUNK) + 1;  // With no more, each panel would start in the same set of the cache.
    pack_rows(held + steps_of(packed) * PANEL, steps, in_chunk(job, cache, packed), job->keys - packed, job->width);
    Block block = {sums, job->padded_width, 1, weights, CHUNK, PER_WORD, held, steps * PANEL};
    multiply_block(block, job->rows, job->width, rounded_up(job->keys, PER_WORD));
}

// Scales a row's scores and makes the hidden ones -inf. It returns the highest.
INLINE float mask(float *scores, const Job *job, i64 row) {
    i64 seen = job->piece->position + row / job->group + 1 - job->start;
    int low = most(seen - job->plan->window, 0);
    int high = most(least(seen, job->keys), 0);
    float scale = job->plan->scale;
    float peaks[RUN];
    for (int i = 0; i < RUN; i++) peaks[i] = -INFINITY;
    for (int j = 0; j < job->keys; j += RUN, scores += RUN)
#pragma omp simd
        for (int i = 0; i < RUN; i++) {
            scores[i] = ((j + i >= low) & (j + i < high)) ? scores[i] * scale : -INFINITY;
            peaks[i] = larger(scores[i], peaks[i]);
        }
    return run_peak(peaks);
}

INLINE float weight_of(float score, float peak) { return score == -INFINITY ? 0 : exponential(score - peak); }

INLINE void multiply_by(float *x, i64 count, float factor) {
    for (i64 i = 0; i < count; i += WIDE) *(wide *)(x + i) *= factor;
}

// A running softmax for some rows. `totals` has RUN lanes for each.
typedef struct {
    operand *q;
    float *sums, *totals, *peaks;
} Running;

static void begin_rows(const Attention *a, const Job *job, Running running) {
    gather(running.q, job, a->q);
    memset(running.sums, 0, job->rows * job->padded_width * sizeof(float));
    memset(running.totals, 0, job->rows * RUN * sizeof(float));
    for (i64 row = 0; row < job->rows; row++) {
        running.peaks[row] = a->sinks ? a->sinks[head_of(job, row) % a->plan->heads] : -INFINITY;
        running.totals[row * RUN] = a->sinks != NULL;
    }
}

// Adds the current chunk to each row's running softmax.
static void take_chunk(const Attention *a, const Job *job, Running running, word *keys, word *values, i64 packed) {
    operand weights[job->rows][CHUNK] ALIGNED;
    float scores[job->rows][CHUNK] ALIGNED;
    score(scores[0], job, running.q, a->keys, keys, packed);
    for (i64 row = 0; row < job->rows; row++) {
        float *restrict own = scores[row];
        float *restrict total = running.totals + row * RUN;
        float peak = larger(mask(own, job, row), running.peaks[row]);
        if (peak > running.peaks[row]) {
            float decay = exponential(running.peaks[row] - peak);
            multiply_by(running.sums + row * job->padded_width, job->padded_width, decay);
            multiply_by(total, RUN, decay);
            running.peaks[row] = peak;
        }
        for (i64 j = 0; j < job->keys; j += RUN, own += RUN) {
#pragma omp simd
            for (int i = 0; i < RUN; i++) {
                own[i] = weight_of(own[i], peak);
                total[i] += own[i];
            }
            convert(weights[row] + j, sizeof(operand), own, 4, RUN);
        }
    }
    mix(running.sums, job, weights[0], a->values, values, packed);
}

static void finish_rows(const Attention *a, const Job *job, Running running) {
    for (i64 row = 0; row < job->rows; row++) {
        i64 head = head_of(job, row);
        float *sums = running.sums + row * job->padded_width;
        float total = run_sum(running.totals + row * RUN);
        multiply_by(sums, job->padded_width, 1 / total);
        convert(a->y + head * job->width, sizeof(real), sums, 4, job->width);
        if (a->log_sums) a->log_sums[head] = running.peaks[row] + logf(total);
    }
}

// How many of a chunk's first keys are those of another's chunk, in whole panels.
static i64 keys_in_common(const Job *job, const Job *other) {
    i64 count = 0;
    while (count < least(job->keys, other->keys) && job->slots[count] == other->slots[count]) count++;
    return count / PANEL * PANEL;
}

// A bundle's pieces go through their chunks in step, so that the keys of a prefix that they share are packed once.
static void attend(const void *arguments, i64 index) {
    const Attention *a = arguments;
    const Plan *plan = a->plan;
    i64 first = index / plan->kv_heads * plan->bundle;
    i64 count = least(plan->bundle, plan->count - first);
    i64 padded = rounded_up(plan->width, PANEL);
    i64 rows = 0;
    Job jobs[count];
    for (i64 i = 0; i < count; i++) {
        begin(&jobs[i], plan, first + i, index % plan->kv_heads);
        rows += jobs[i].rows;
    }
    operand q[rows][plan->width];
    float sums[rows][padded] ALIGNED;
    float totals[rows][RUN] ALIGNED;
    float peaks[rows];
    word keys[CHUNK * padded] ALIGNED;
    word values[(CHUNK + 1) * padded] ALIGNED;
    Running running[count];
    i64 row = 0;
    for (i64 i = 0; i < count; i++) {
        running[i] = (Running){q[row], sums[row], totals[row], &peaks[row]};
        begin_rows(a, &jobs[i], running[i]);
        row += jobs[i].rows;
    }
    const Job *last;  // Whose chunk has been packed.
    do {
        last = NULL;
        for (i64 i = 0; i < count; i++) {
            if (!next_chunk(&jobs[i])) continue;
            take_chunk(a, &jobs[i], running[i], keys, values, last ? keys_in_common(&jobs[i], last) : 0);
            last = &jobs[i];
        }
    } while (last);
    for (i64 i = 0; i < count; i++) finish_rows(a, &jobs[i], running[i]);
}

void attention(const Attention *a) {
    parallel_for(attend, a, divided_up(a->plan->count, a->plan->bundle) * a->plan->kv_heads, WORTH_A_THREAD);
}

// Pieces have keys in common, so each of `shares` adds to its own copy of their gradients, `size` numbers long.
// `deltas` takes each row's y . dy.
typedef struct {
    real *d_q;
    float *d_keys, *d_values, *deltas;
    const real *dy;
    i64 shares, size;
    Attention forward;
} AttentionBackward;

// The chunk's rows of `gradient` += weights.T @ rows. Once packed, the weights can be read as their own transpose.
INLINE void spread(float *gradient, const Job *job, const operand *weights, const word *rows, word *held) {
    i64 steps = steps_of(job->rows);
    i64 width = job->width;
    float sums[PANEL][job->padded_width] ALIGNED;
    pack_rows(held, steps, (Lines){weights, sizeof(operand), CHUNK}, job->rows, job->keys);
    for (i64 first = 0; first < job->keys; first += PANEL) {
        i64 keys = least(PANEL, job->keys - first);
        const operand *x = (const operand *)(held + first * steps);
        Block block = {sums[0], job->padded_width, 0, x, PER_WORD, PANEL * PER_WORD, rows, steps * PANEL};
        multiply_block(block, keys, width, steps * PER_WORD);
        for (i64 j = 0; j < keys; j++) {
            float *own = gradient + (job->slots[first + j] * job->plan->kv_heads + job->kv) * width;
#pragma omp simd
            for (i64 i = 0; i < width; i++) own[i] += sums[j][i];
        }
    }
}

static void attend_backward(const AttentionBackward *a, i64 share, i64 piece, i64 kv) {
    const Attention *forward = &a->forward;
    Job job;
    begin(&job, forward->plan, piece, kv);
    i64 rows = job.rows;
    i64 width = job.width;
    i64 padded = job.padded_width;
    float scale = job.plan->scale;
    operand q[rows * width];
    operand d_out[rows * width];
    operand weights[rows][CHUNK] ALIGNED;  // The softmax of the chunk's scores.
    operand slopes[rows][CHUNK] ALIGNED;   // The gradient of those scores.
    float sums[rows][padded] ALIGNED;      // The gradient of the queries so far.
    float scores[rows][CHUNK] ALIGNED;
    float pulls[rows][CHUNK] ALIGNED;  // The gradient of the weights.
    word held[(CHUNK + 1) * most(padded, rows)] ALIGNED;
    word q_panels[rows * padded] ALIGNED;
    word d_panels[rows * padded] ALIGNED;
    gather(q, &job, forward->q);
    gather(d_out, &job, a->dy);
    pack_rows(q_panels, steps_of(rows), (Lines){q, sizeof(operand), width}, rows, width);
    pack_rows(d_panels, steps_of(rows), (Lines){d_out, sizeof(operand), width}, rows, width);
    memset(sums, 0, sizeof sums);
    for (i64 row = 0; row < rows; row++) {
        i64 head = head_of(&job, row);
        float delta = 0;
#pragma omp simd reduction(+ : delta)
        for (i64 i = head * width; i < (head + 1) * width; i++) delta += get(forward->y[i]) * get(a->dy[i]);
        a->deltas[head] = delta;
    }
    while (next_chunk(&job)) {
        score(scores[0], &job, q, forward->keys, held, 0);
        score(pulls[0], &job, d_out, forward->values, held, 0);
        for (i64 row = 0; row < rows; row++) {
            float *own = scores[row];
            float *pull = pulls[row];
            float delta = a->deltas[head_of(&job, row)];
            float log_sum = forward->log_sums[head_of(&job, row)];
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
        mix(sums[0], &job, slopes[0], forward->keys, held, 0);
        spread(a->d_values + share * a->size, &job, weights[0], d_panels, held);
        spread(a->d_keys + share * a->size, &job, slopes[0], q_panels, held);
    }
    for (i64 row = 0; row < rows; row++)
        convert(a->d_q + head_of(&job, row) * width, sizeof(real), sums[row], 4, width);
}

static void attend_share_backward(const void *arguments, i64 index) {
    const AttentionBackward *a = arguments;
    const Plan *plan = a->forward.plan;
    i64 share = index / plan->kv_heads;
    for (i64 piece = share; piece < plan->count; piece += a->shares)
        attend_backward(a, share, piece, index % plan->kv_heads);
}

void attention_backward(const AttentionBackward *a) {
    parallel_for(attend_share_backward, a, a->shares * a->forward.plan->kv_heads, WORTH_A_THREAD);
}
