/* What on_cpu.h declares, and the scheduler. */
#include <stdlib.h>
#include <ucontext.h>

#include "on_cpu.h"

enum { THREADS = 256, STACK_BYTES = 1 << 18, MAX_ADDRESSES = 4096 };

Index threadIdx, blockIdx, gridDim;

extern "C" {
long long addresses[MAX_ADDRESSES]; /* that the first thread of any block took for pointers */
int address_count, is_misaligned;
}

/* The compiler's own jumps, since swapcontext makes a system call each time. */
static void *scheduler[5], *fibers[THREADS][5];
static char stacks[THREADS][STACK_BYTES];
static int finished;
static void (*current)(const long long *);
static const long long *arguments;

static void __attribute__((noinline, noipa)) jump(void **to) { __builtin_longjmp(to, 1); }

void __syncthreads() {
  if (!__builtin_setjmp(fibers[threadIdx.x])) jump(scheduler);
}

/* Each fiber serves one thread of every block, since starting one is slow. */
static void fiber() {
  for (;; finished++) {
    __syncthreads();
    current(arguments);
  }
}

static void __attribute__((noinline)) resume(ucontext_t *start) {
  if (__builtin_setjmp(scheduler)) return;
  if (start) setcontext(start);
  jump(fibers[threadIdx.x]);
}

void *__cvta_global_to_generic(long long address) {
  if (threadIdx.x == 0) {
    int place = 0;
    while (place < address_count && addresses[place] != address) place++;
    if (place == address_count && place < MAX_ADDRESSES) addresses[address_count++] = address;
  }
  return (void *)address;
}

void *assume_aligned(const void *address, int bytes) {
  alignas(16) static char harmless[32];
  if ((unsigned long long)address % bytes == 0) return (void *)address;
  is_misaligned = 1;
  return harmless;
}

extern "C" void run_grid(void (*thread)(const long long *), const long long *words, int blocks, int backward) {
  static int started;
  for (static ucontext_t start; started < THREADS; started++) {
    getcontext(&start);
    start.uc_stack = {stacks[started], 0, STACK_BYTES};
    makecontext(&start, fiber, 0);
    threadIdx.x = started;
    resume(&start);
  }
  current = thread, arguments = words, gridDim.x = blocks, address_count = is_misaligned = 0;
  for (int block = 0; block < blocks; block++) {
    blockIdx.x = backward ? blocks - 1 - block : block;
    for (finished = 0; finished < THREADS;) {
      if (finished) abort(); /* only some of the threads came to a barrier */
      for (int turn = 0; turn < THREADS; turn++) {
        threadIdx.x = backward ? THREADS - 1 - turn : turn;
        resume(nullptr);
      }
    }
  }
}
