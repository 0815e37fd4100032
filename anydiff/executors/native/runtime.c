/* Interprets a plan's bytecode, sharing large kernels out to one pool of threads.

   Each thread begins with a share of a kernel's tasks, the same each time so that its data stay in its cache, and
   then steals what is left of the others'. So a sleeping or slow worker costs parallelism, but holds the plan up for
   one task at most. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>

/* The includer brings threads.h, and defines the opcodes, SCRATCH_SLOT, PRIVATE_SLOT, SCRATCH_BYTES,
   MAX_POINTERS and MAX_THREADS. */

typedef void (*Kernel)(char *const *, const int64_t *, int64_t, int64_t, char *);

enum { IDLE, OFFERED, TAKEN };

typedef struct {
  Kernel kernel;
  char *const *pointers;
  const int64_t *sizes;
  int64_t tasks, threads;
} Work;

typedef struct {
  _Alignas(128) atomic_int state;
  atomic_int sleeping;
  atomic_llong next; /* task of its share */
  Work work;
  char *scratch;
  ad_condvar condvar;
} Worker;

static Worker workers[MAX_THREADS]; /* the first stands for the caller */
static int started = 1;
static atomic_int pool_in_use;

/* Spins at first, and then lets other processes have the core between looks. */
static void wait_briefly(int64_t looks) {
  if (looks > 400) {
    ad_yield();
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

/* With one task each, a worker does only its own: looking at the others' would cost more than it could gain. */
static void do_tasks(const Work *work, int64_t me, char *scratch) {
  const int64_t tasks = work->tasks, threads = work->threads, handful = tasks / (threads * 16) + 1;
  if (tasks == threads) {
    work->kernel(work->pointers, work->sizes, me, me + 1, scratch);
    return;
  }
  for (int64_t turn = 0; turn < threads; turn++) {
    const int64_t share = (me + turn) % threads, end = ad_split(tasks, share + 1, threads);
    for (int64_t task; atomic_load(&workers[share].next) < end && (task = atomic_fetch_add(&workers[share].next, handful)) < end;)
      work->kernel(work->pointers, work->sizes, task, ad_min(task + handful, end), scratch);
  }
}

static void *work(void *argument) {
  Worker *worker = argument;
  char *const scratch = worker->scratch + -(uintptr_t)worker->scratch % 64;
  *(int64_t *)(scratch + SCRATCH_BYTES) = worker - workers; /* for `run_tiles` */
  for (;;) {
    double idle_since = 0;
    for (int64_t looks = 1; !take(worker, TAKEN); looks++) {
      wait_briefly(looks);
      if (looks % 64) continue;
      if (idle_since == 0) idle_since = ad_seconds();
      if (ad_seconds() - idle_since < 1e-3) continue;
      ad_lock(&worker->condvar);
      atomic_store(&worker->sleeping, 1);
      if (atomic_load(&worker->state) != OFFERED) ad_sleep(&worker->condvar);
      atomic_store(&worker->sleeping, 0);
      ad_unlock(&worker->condvar);
      looks = 0, idle_since = 0;
    }
    do_tasks(&worker->work, worker - workers, scratch);
    atomic_store(&worker->state, IDLE);
  }
  return NULL;
}

/* A forked child has none of the threads. */
static void forget_workers(void) {
  started = 1;
  atomic_store(&pool_in_use, 0);
}

__attribute__((constructor)) static void watch_forks(void) { ad_in_forked_child(forget_workers); }

static void start_workers(int count) {
  for (; started < count; started++) {
    Worker *worker = &workers[started];
    atomic_store(&worker->state, IDLE);
    atomic_store(&worker->sleeping, 0);
    ad_init_condvar(&worker->condvar);
    if (!worker->scratch) worker->scratch = malloc(SCRATCH_BYTES + 128); /* Windows has no aligned_alloc */
    if (!worker->scratch || !ad_start_thread(work, worker)) break;
  }
}

static void share_out(Kernel kernel, char *const *pointers, const int64_t *sizes, int64_t tasks, int64_t threads, char *scratch) {
  /* If another plan has the pool, this one does all of its tasks itself. */
  if (threads < 2 || atomic_exchange(&pool_in_use, 1)) {
    kernel(pointers, sizes, 0, tasks, scratch);
    return;
  }
  if (started < threads) start_workers((int)threads);
  const Work work = {kernel, pointers, sizes, tasks, ad_min(threads, started)};
  Worker *const end = workers + work.threads;
  for (int64_t share = 0; share < work.threads && tasks > work.threads; share++)
    atomic_store_explicit(&workers[share].next, ad_split(tasks, share, work.threads), memory_order_relaxed);
  for (Worker *worker = workers + 1; worker < end; worker++) {
    worker->work = work;
    atomic_store(&worker->state, OFFERED);
    if (atomic_load(&worker->sleeping)) {
      ad_lock(&worker->condvar);
      ad_wake(&worker->condvar);
      ad_unlock(&worker->condvar);
    }
  }
  do_tasks(&work, 0, scratch);
  for (Worker *worker = workers + 1; worker < end; worker++)
    if (take(worker, IDLE)) do_tasks(&work, worker - workers, scratch);
  for (Worker *worker = workers + 1; worker < end; worker++)
    for (int64_t looks = 1; atomic_load(&worker->state) != IDLE; looks++) wait_briefly(looks);
  atomic_store(&pool_in_use, 0);
}

/* An address is a slot's value plus an offset. */
#define ADDRESS(words) ((char *)(intptr_t)(slots[(words)[0]] + (words)[1]))

static int64_t interpret(const int64_t *code, int64_t *slots, int64_t position, double *spent);

/* A kernel whose tasks are the runs of tiles of the TILES `command`. Its arguments are: where the next command is, where
   the last tile's commands are, how many slots they use, the tiles, the threads, the slot of the first window, the tiles
   in a run, and for each window an address, a stride, the tiles between its moves, and its moves. The other tiles'
   commands follow it. */
static void run_tiles(char *const *given, const int64_t *command, int64_t first, int64_t last, char *scratch) {
  const int64_t *code = (int64_t *)given[0], *outer = (int64_t *)given[1], *arguments = command + 2;
  const int64_t *end = command + command[1];
  int64_t slots[arguments[2]];
  for (int64_t slot = 0; slot < arguments[5]; slot++) slots[slot] = outer[slot];
  slots[SCRATCH_SLOT] = (int64_t)(intptr_t)scratch;
  if (slots[SCRATCH_SLOT] != outer[SCRATCH_SLOT]) slots[PRIVATE_SLOT] += *(int64_t *)(scratch + SCRATCH_BYTES) * slots[PRIVATE_SLOT + 1];
  for (int64_t tile = first * arguments[6]; tile < ad_min(last * arguments[6], arguments[3]); tile++) {
    int64_t *slot = slots + arguments[5];
    for (const int64_t *window = arguments + 7; window < end; window += 5)
      *slot++ = slots[window[0]] + window[1] + tile / window[3] % window[4] * window[2];
    double *spent = slots[SCRATCH_SLOT] == outer[SCRATCH_SLOT] ? (double *)given[2] : NULL; /* the caller's times stand for all */
    interpret(code, slots, tile + 1 < arguments[3] ? end - code : arguments[1], spent);
  }
}

/* Runs from the command at `position`. Returns -1 at the end, or the position of a command that needs Python: a
   HOST, a failed CHECK, or a WHILE that has run long enough to look for Ctrl-C. Each command is its opcode, its
   length, and its arguments. Unless `spent` is null, each kernel's time is added to it, at the command's position. */
static int64_t interpret(const int64_t *code, int64_t *slots, int64_t position, double *spent) {
  char *pointers[MAX_POINTERS + 1];
  double began = 0;
  for (;;) {
    const int64_t *arguments = code + position + 2;
    int64_t next = position + code[position + 1];
    switch (code[position]) {
      case TRY: /* a CALL with one more pointer, to a flag and two counters. Unless the flag is set, the command after it is skipped */
      case CALL: { /* kernel, tasks, threads, whether to combine, pointer count, addresses, sizes */
        Kernel kernel = (Kernel)(intptr_t)arguments[0];
        const int64_t *sizes = arguments + 5 + 2 * arguments[4];
        char *scratch = (char *)(intptr_t)slots[SCRATCH_SLOT];
        for (int64_t i = 0; i < arguments[4]; i++) pointers[i] = ADDRESS(arguments + 5 + 2 * i);
        int64_t progress[3] = {0};
        pointers[arguments[4]] = (char *)progress;
        if (spent) spent[position] -= ad_seconds();
        share_out(kernel, pointers, sizes, arguments[1], arguments[2], scratch);
        if (arguments[3]) kernel(pointers, sizes, -1, 0, scratch);
        if (spent) spent[position] += ad_seconds();
        if (code[position] == TRY && !*(char *)progress) next += code[next + 1];
        break;
      }
      case TILES:
        pointers[0] = (char *)code, pointers[1] = (char *)slots, pointers[2] = (char *)spent;
        share_out(run_tiles, pointers, code + position, (arguments[3] + arguments[6] - 1) / arguments[6], arguments[4], (char *)(intptr_t)slots[SCRATCH_SLOT]);
        next = arguments[0];
        break;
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
        if (began == 0) began = ad_seconds();
        if (ad_seconds() - began > 0.1) return position;
        break;
      case HOST:
        return position;
      default:
        return -1;
    }
    position = next;
  }
}

/* Py_buffer, which is part of Python's stable ABI from 3.11. */
typedef struct {
  void *buf, *obj;
  intptr_t len, itemsize;
  int readonly, ndim;
  char *format;
  intptr_t *shape, *strides, *suboffsets;
  void *internal;
} PythonBuffer;

/* The first words of the bytecode: the slots of the feeds and results, and the addresses of Python's functions. */
typedef struct {
  int64_t first_slot, end_slot, get_buffer, release_buffer, save_thread, restore_thread;
} Header;

/* `interpret`, for a caller that holds the GIL. Position 0 begins a run. The slots of the feeds and results then hold
   NumPy arrays, whose data are found here by the buffer protocol: `array.ctypes.data` would add a third to a
   small call. The caller keeps the arrays alive, so their data stay where they are. If one is not contiguous, this
   returns -1 with Python's exception set. */
int64_t AD_THIS_KERNEL(const int64_t *code, int64_t *slots, int64_t position, double *spent) {
  const Header *header = (const Header *)code;
  int (*const get_buffer)(void *, PythonBuffer *, int) = (void *)(intptr_t)header->get_buffer;
  void (*const release_buffer)(PythonBuffer *) = (void *)(intptr_t)header->release_buffer;
  void *(*const save_thread)(void) = (void *)(intptr_t)header->save_thread;
  void (*const restore_thread)(void *) = (void *)(intptr_t)header->restore_thread;
  if (position == 0) {
    for (int64_t slot = header->first_slot; slot < header->end_slot; slot++) {
      PythonBuffer buffer;
      if (get_buffer((void *)(intptr_t)slots[slot], &buffer, 0 /* PyBUF_SIMPLE */)) return -1;
      slots[slot] = (int64_t)(intptr_t)buffer.buf;
      release_buffer(&buffer);
    }
    position = sizeof(Header) / sizeof *code;
  }
  void *const thread = save_thread();
  position = interpret(code, slots, position, spent);
  restore_thread(thread);
  return position;
}
