/* Runs a plan's instructions, sharing large kernels out to one pool of threads.

   The caller does the first share of a kernel itself, and then takes back any share that its worker has
   not begun. So a sleeping or descheduled worker costs parallelism, but never holds the plan up. */
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <time.h>

/* The includer defines the opcodes, SCRATCH_SLOT, SCRATCH_BYTES, MOST_POINTERS and MOST_THREADS. */

typedef void (*Kernel)(char *const *, const int64_t *, int64_t, int64_t, char *);

enum { IDLE, OFFERED, TAKEN };

typedef struct {
  _Alignas(128) atomic_int state;
  atomic_int sleeping;
  Kernel kernel;
  char *const *pointers;
  const int64_t *sizes;
  int64_t first, last;
  char *scratch;
  pthread_mutex_t mutex;
  pthread_cond_t wake;
} Worker;

static Worker workers[MOST_THREADS];
static int started;
static atomic_int pool_in_use;

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

/* Spins at first, and then lets other processes have the core between looks. */
static void wait_briefly(int64_t looks) {
  if (looks > 400) {
    sched_yield();
  } else {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
  }
}

static int take(Worker *worker, int new_state) {
  int expected = OFFERED;
  return atomic_load(&worker->state) == OFFERED && atomic_compare_exchange_strong(&worker->state, &expected, new_state);
}

static void *work(void *argument) {
  Worker *worker = argument;
  for (;;) {
    double idle_since = 0;
    for (int64_t looks = 1; !take(worker, TAKEN); looks++) {
      wait_briefly(looks);
      if (looks % 64) continue;
      if (idle_since == 0) idle_since = seconds();
      if (seconds() - idle_since < 1e-3) continue;
      pthread_mutex_lock(&worker->mutex);
      atomic_store(&worker->sleeping, 1);
      if (atomic_load(&worker->state) != OFFERED) pthread_cond_wait(&worker->wake, &worker->mutex);
      atomic_store(&worker->sleeping, 0);
      pthread_mutex_unlock(&worker->mutex);
      looks = 0, idle_since = 0;
    }
    worker->kernel(worker->pointers, worker->sizes, worker->first, worker->last, worker->scratch);
    atomic_store(&worker->state, IDLE);
  }
  return NULL;
}

/* A forked child has none of the threads. */
static void forget_workers(void) {
  started = 0;
  atomic_store(&pool_in_use, 0);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, forget_workers); }

static void start_workers(int count) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before); /* signals belong to Python's threads */
  for (; started < count; started++) {
    Worker *worker = &workers[started];
    pthread_t thread;
    atomic_store(&worker->state, IDLE);
    atomic_store(&worker->sleeping, 0);
    pthread_mutex_init(&worker->mutex, NULL);
    pthread_cond_init(&worker->wake, NULL);
    if (!worker->scratch) worker->scratch = aligned_alloc(64, SCRATCH_BYTES);
    if (!worker->scratch || pthread_create(&thread, NULL, work, worker)) break;
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &before, NULL);
}

static void share_out(Kernel kernel, char *const *pointers, const int64_t *sizes, int64_t tasks, int64_t threads, char *scratch) {
  /* If another plan has the pool, this one does all of its tasks itself. */
  if (threads < 2 || atomic_exchange(&pool_in_use, 1)) {
    kernel(pointers, sizes, 0, tasks, scratch);
    return;
  }
  if (started < threads - 1) start_workers((int)threads - 1);
  int64_t shares = threads < started + 1 ? threads : started + 1;
  for (int64_t share = 1; share < shares; share++) {
    Worker *worker = &workers[share - 1];
    worker->kernel = kernel, worker->pointers = pointers, worker->sizes = sizes;
    worker->first = tasks * share / shares, worker->last = tasks * (share + 1) / shares;
    atomic_store(&worker->state, OFFERED);
    if (atomic_load(&worker->sleeping)) {
      pthread_mutex_lock(&worker->mutex);
      pthread_cond_signal(&worker->wake);
      pthread_mutex_unlock(&worker->mutex);
    }
  }
  kernel(pointers, sizes, 0, tasks / shares, scratch);
  for (Worker *worker = workers; worker < workers + shares - 1; worker++)
    if (take(worker, IDLE)) kernel(pointers, sizes, worker->first, worker->last, scratch);
  for (Worker *worker = workers; worker < workers + shares - 1; worker++)
    for (int64_t looks = 1; atomic_load(&worker->state) != IDLE; looks++) wait_briefly(looks);
  atomic_store(&pool_in_use, 0);
}

/* An address is a slot's value plus an offset. */
#define ADDRESS(words) ((char *)(intptr_t)(slots[(words)[0]] + (words)[1]))

/* Runs from the instruction at `position`. Returns -1 at the end, or the position of an instruction that
   needs Python: a HOST, a failed CHECK, or a WHILE that has run long enough to look for Ctrl-C.
   Each instruction is its opcode, its length, and its arguments. Unless `spent` is null, each kernel's
   time is added to it, at the instruction's position. */
int64_t AD_THIS_KERNEL(const int64_t *code, int64_t *slots, int64_t position, double *spent) {
  char *pointers[MOST_POINTERS];
  double began = 0;
  for (;;) {
    const int64_t *arguments = code + position + 2;
    int64_t next = position + code[position + 1];
    switch (code[position]) {
      case CALL: { /* kernel, tasks, threads, whether to combine, pointer count, addresses, sizes */
        Kernel kernel = (Kernel)(intptr_t)arguments[0];
        const int64_t *sizes = arguments + 5 + 2 * arguments[4];
        char *scratch = (char *)(intptr_t)slots[SCRATCH_SLOT];
        for (int64_t i = 0; i < arguments[4]; i++) pointers[i] = ADDRESS(arguments + 5 + 2 * i);
        if (spent) spent[position] -= seconds();
        share_out(kernel, pointers, sizes, arguments[1], arguments[2], scratch);
        if (arguments[3]) kernel(pointers, sizes, -1, 0, scratch);
        if (spent) spent[position] += seconds();
        break;
      }
      case CHECK: { /* address of the least index, of the greatest, the lowest allowed, the limit */
        int64_t least = *(int64_t *)ADDRESS(arguments), greatest = *(int64_t *)ADDRESS(arguments + 2);
        if (least < arguments[4] || greatest < arguments[4] || greatest >= arguments[5]) return position;
        break;
      }
      case SET: /* slot, address */
        slots[arguments[0]] = (int64_t)(intptr_t)ADDRESS(arguments + 1);
        break;
      case JUMP_IF_ZERO: /* target, slot */
        if (!slots[arguments[1]]) next = arguments[0];
        break;
      case JUMP_IF_FALSE: /* target, address */
        if (!*ADDRESS(arguments + 1)) next = arguments[0];
        break;
      case WHILE:
        if (began == 0) began = seconds();
        if (seconds() - began > 0.1) return position;
        break;
      case HOST:
        return position;
      default:
        return -1;
    }
    position = next;
  }
}
