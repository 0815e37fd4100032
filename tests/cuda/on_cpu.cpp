/* The scheduler that on_cpu.h declares. */
#include <stdlib.h>
#include <ucontext.h>

#include "on_cpu.h"

enum { MOST_THREADS = 1024, STACK_BYTES = 1 << 16 };

Index threadIdx, blockIdx, gridDim;

static ucontext_t scheduler, contexts[MOST_THREADS];
static char stacks[MOST_THREADS][STACK_BYTES];
static int finished;
static void (*current)(const long long *);
static const long long *arguments;

/* Each fiber serves one thread of every block, since starting one is slow. */
static void fiber() {
  for (;;) {
    current(arguments);
    finished++;
    __syncthreads();
  }
}

void __syncthreads() { swapcontext(&contexts[threadIdx.x], &scheduler); }

void run_grid(void (*thread)(const long long *), const long long *words, int blocks, int threads, int fibers, int backward) {
  static int started;
  for (; fibers && started < threads; started++) {
    getcontext(&contexts[started]);
    contexts[started].uc_stack = {stacks[started], 0, STACK_BYTES};
    makecontext(&contexts[started], fiber, 0);
  }
  current = thread, arguments = words, gridDim.x = blocks;
  for (int block = 0; block < blocks; block++) {
    blockIdx.x = backward ? blocks - 1 - block : block;
    for (finished = 0; finished < threads;) {
      if (finished) abort(); /* only some of the threads came to a barrier */
      for (int turn = 0; turn < threads; turn++) {
        threadIdx.x = backward ? threads - 1 - turn : turn;
        if (fibers) swapcontext(&scheduler, &contexts[threadIdx.x]);
        else thread(words), finished++;
      }
    }
  }
}
