// Prints the processor's peak in GFLOP/s: the kernels' own multiply-add in a bare loop, on as many threads as asked.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "threads.c"
#include "tiles.c"

#define SUMS (HEIGHT * ACROSS)
#define ROUNDS 100000000

static volatile float kept;

static void multiply(const void *unused, i64 thread) {
    const operand x[2] = {kept, kept};
    words weights = (words)((wide){0} + kept);
    wide sums[SUMS];
    UNROLLED
    for (int i = 0; i < SUMS; i++) sums[i] = (wide){0} + kept;
    for (i64 round = 0; round < ROUNDS; round++) {
        UNROLLED
        for (int i = 0; i < SUMS; i++) {
#ifdef __aarch64__
            __asm__ volatile("" : "+w"(weights));  // Or the product would be made once, outside the loop.
#else
            __asm__ volatile("" : "+v"(weights));
#endif
            sums[i] = multiply_add(sums[i], x, weights);
        }
    }
    UNROLLED
    for (int i = 0; i < SUMS; i++) kept += sums[i][0];
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int main(int count, char **arguments) {
    int threads = atoi(arguments[1]);
    set_thread_count(threads);
    double start = now();
    parallel_for(multiply, NULL, threads, WORTH_A_THREAD);
    printf("%f\n", 2e-9 * threads * ROUNDS * SUMS * WIDE * PER_WORD / (now() - start));
}
