// Parallel loops. An iteration's result never depends on which thread runs it.
#pragma once
#include "vectors.h"

// With fewer numbers than this to go through, one thread is done before another has begun.
#define WORTH_A_THREAD 4096

typedef void Iteration(const void *arguments, i64 index);

// Calls `iteration` for each index below `count`. `cost` is roughly how many numbers one call goes through.
void parallel_for(Iteration *iteration, const void *arguments, i64 count, i64 cost);

i64 thread_count(void);

// How many threads there are to be where there is no OpenMP, which asks torch itself.
void set_thread_count(int count);
