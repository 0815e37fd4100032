/* What the runtime needs of the system: a clock, threads, and a condition variable with its mutex. */

typedef void *(*ad_thread_body)(void *);

#ifdef _WIN32

/* Declared here, since <windows.h> would turn words that kernels use into macros. A lock and a condition are
   each one pointer, which starts null. */
int QueryPerformanceCounter(int64_t *), QueryPerformanceFrequency(int64_t *), SwitchToThread(void), CloseHandle(void *);
void *CreateThread(void *, uint64_t, ad_thread_body, void *, unsigned long, unsigned long *);
void AcquireSRWLockExclusive(void **), ReleaseSRWLockExclusive(void **), WakeConditionVariable(void **);
int SleepConditionVariableSRW(void **, void **, unsigned long, unsigned long);

typedef struct {
  void *mutex, *condition;
} ad_condvar;

AD_INLINE void ad_init_condvar(ad_condvar *condvar) { *condvar = (ad_condvar){0}; }
AD_INLINE void ad_lock(ad_condvar *condvar) { AcquireSRWLockExclusive(&condvar->mutex); }
AD_INLINE void ad_unlock(ad_condvar *condvar) { ReleaseSRWLockExclusive(&condvar->mutex); }
AD_INLINE void ad_sleep(ad_condvar *condvar) { SleepConditionVariableSRW(&condvar->condition, &condvar->mutex, -1 /* no time limit */, 0); }
AD_INLINE void ad_wake(ad_condvar *condvar) { WakeConditionVariable(&condvar->condition); }
AD_INLINE void ad_yield(void) { SwitchToThread(); }
AD_INLINE void ad_in_forked_child(void (*action)(void)) {}

AD_INLINE double ad_seconds(void) {
  int64_t ticks, rate;
  QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
  return (double)ticks / (double)rate;
}

AD_INLINE int ad_start_thread(ad_thread_body body, void *argument) {
  void *thread = CreateThread(0, 0, body, argument, 0, 0);
  if (thread) CloseHandle(thread);
  return thread != 0;
}

#else

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <time.h>

typedef struct {
  pthread_mutex_t mutex;
  pthread_cond_t condition;
} ad_condvar;

AD_INLINE void ad_init_condvar(ad_condvar *condvar) { pthread_mutex_init(&condvar->mutex, NULL), pthread_cond_init(&condvar->condition, NULL); }
AD_INLINE void ad_lock(ad_condvar *condvar) { pthread_mutex_lock(&condvar->mutex); }
AD_INLINE void ad_unlock(ad_condvar *condvar) { pthread_mutex_unlock(&condvar->mutex); }
AD_INLINE void ad_sleep(ad_condvar *condvar) { pthread_cond_wait(&condvar->condition, &condvar->mutex); }
AD_INLINE void ad_wake(ad_condvar *condvar) { pthread_cond_signal(&condvar->condition); }
AD_INLINE void ad_yield(void) { sched_yield(); }
AD_INLINE void ad_in_forked_child(void (*action)(void)) { pthread_atfork(NULL, NULL, action); }

AD_INLINE double ad_seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

AD_INLINE int ad_start_thread(ad_thread_body body, void *argument) {
  sigset_t all, before;
  pthread_t thread;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before); /* signals belong to Python's threads */
  const int has_started = !pthread_create(&thread, NULL, body, argument);
  pthread_sigmask(SIG_SETMASK, &before, NULL);
  if (has_started) pthread_detach(thread);
  return has_started;
}

#endif
