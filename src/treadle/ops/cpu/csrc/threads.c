// Runs parallel loops on OpenMP's threads, which are torch's own. Without OpenMP, as on a Mac, it keeps a pool.
#include "threads.h"

#include <stdatomic.h>

#define MOST_THREADS 256

// Each thread has a run of neighbouring iterations, so that it can fetch the next one's memory ahead of time.
typedef struct {
    _Alignas(128) _Atomic i64 next;
    i64 end;
} Share;

typedef struct {
    Iteration *iteration;
    const void *arguments;
    i64 threads, grain;
    Share *shares;
} Loop;

// A thread that has finished its own share helps with the others'.
static void work(const Loop *loop, i64 thread) {
    for (i64 turn = 0; turn < loop->threads; turn++) {
        Share *share = &loop->shares[(thread + turn) % loop->threads];
        while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
            i64 first = atomic_fetch_add_explicit(&share->next, loop->grain, memory_order_relaxed);
            i64 end = least(first + loop->grain, share->end);
            for (i64 index = first; index < end; index++) loop->iteration(loop->arguments, index);
        }
    }
}

#ifdef _OPENMP
#include <omp.h>

i64 thread_count(void) { return omp_get_max_threads(); }

void set_thread_count(int count) {}

// Always with the whole team: OpenMP ends the threads that a smaller one leaves out.
static void run(const Loop *loop) {
#pragma omp parallel
    work(loop, omp_get_thread_num());
}
#else
#include <pthread.h>

#define SPINS 200000  // A few hundred microseconds, which outlasts the Python between two kernels.
#define STACK_BYTES (8 << 20)

static _Atomic i64 wanted_threads = 1;

static struct Pool {
    pthread_mutex_t in_use, sleeping;
    pthread_cond_t woken;
    i64 workers;
    const Loop *_Atomic loop;
    _Atomic i64 posted;  // How many loops there have been.
    _Atomic i64 inside;  // How many workers may be looking at `loop`.
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

i64 thread_count(void) { return wanted_threads; }

void set_thread_count(int count) { wanted_threads = count; }

static void wait_for_another_loop(i64 seen) {
    for (i64 spin = 0; spin < SPINS; spin++)
        if (pool.posted != seen) return;
    pthread_mutex_lock(&pool.sleeping);
    while (pool.posted == seen) pthread_cond_wait(&pool.woken, &pool.sleeping);
    pthread_mutex_unlock(&pool.sleeping);
}

static void *serve(void *number) {
    i64 thread = (intptr_t)number;
    for (;;) {
        i64 seen = pool.posted;
        pool.inside++;
        const Loop *loop = pool.loop;
        if (loop && thread < loop->threads) work(loop, thread);
        pool.inside--;
        wait_for_another_loop(seen);
    }
    return NULL;
}

// A forked child has none of its parent's threads.
static void forget_workers(void) {
    pool = (struct Pool){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

__attribute__((constructor)) static void watch_for_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

// The share of a worker that cannot be started is taken by the others.
static void start_workers(i64 count) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    for (pthread_t worker; pool.workers < count; pool.workers++)
        if (pthread_create(&worker, &attributes, serve, (void *)(intptr_t)(pool.workers + 1))) break;
    pthread_attr_destroy(&attributes);
}

static void run(const Loop *loop) {
    pthread_mutex_lock(&pool.in_use);
    if (pool.workers < loop->threads - 1) start_workers(loop->threads - 1);
    pool.loop = loop;
    pthread_mutex_lock(&pool.sleeping);
    pool.posted++;
    pthread_cond_broadcast(&pool.woken);
    pthread_mutex_unlock(&pool.sleeping);
    work(loop, 0);
    // Every iteration has been taken, so a worker that is not awake yet need not be waited for.
    pool.loop = NULL;
    while (pool.inside) continue;
    pthread_mutex_unlock(&pool.in_use);
}
#endif

void parallel_for(Iteration *iteration, const void *arguments, i64 count, i64 cost) {
    i64 grain = divided_up(WORTH_A_THREAD, most(cost, 1));
    i64 threads = least(least(thread_count(), MOST_THREADS), count / grain);
    if (threads < 2) {
        for (i64 index = 0; index < count; index++) iteration(arguments, index);
        return;
    }
    Share shares[MOST_THREADS];
    for (i64 thread = 0; thread < threads; thread++) {
        atomic_init(&shares[thread].next, count * thread / threads);
        shares[thread].end = count * (thread + 1) / threads;
    }
    run(&(Loop){iteration, arguments, threads, grain, shares});
}
