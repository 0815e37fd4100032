/* Prints the CPU's rate of float32 multiply-adds, in FLOP/s: the best of several short runs on argv[1] threads. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#if defined(__AVX512F__)
enum { LANES = 16, CHAINS = 16 };
#elif defined(__AVX__)
enum { LANES = 8, CHAINS = 12 };
#else
enum { LANES = 4, CHAINS = 12 };
#endif
enum { TRIPS = 20000000 };
typedef float Vector __attribute__((vector_size(4 * LANES)));

static volatile float factor = 0.999f;

static void *multiply_and_add(void *unused) {
  Vector sums[CHAINS], by = (Vector){0} + factor;
  for (int i = 0; i < CHAINS; i++) sums[i] = by * (float)i;
  for (long trip = 0; trip < TRIPS; trip++) {
    _Pragma("GCC unroll 16") for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * by + by;
  }
  volatile Vector kept;
  for (int i = 0; i < CHAINS; i++) kept = sums[i];
  return unused;
}

static double seconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(int count, char **arguments) {
  int threads = atoi(arguments[1]);
  pthread_t started[threads];
  double best = 0;
  for (int run = 0; run < 20; run++) {
    double began = seconds();
    for (int i = 0; i < threads; i++) pthread_create(&started[i], NULL, multiply_and_add, NULL);
    for (int i = 0; i < threads; i++) pthread_join(started[i], NULL);
    double rate = 2.0 * LANES * CHAINS * TRIPS * threads / (seconds() - began);
    best = rate > best ? rate : best;
  }
  printf("%.0f\n", best);
}
