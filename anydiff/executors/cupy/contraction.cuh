/* One block's tile of C = A B. Element (m, k) of A is at outer(m) + inner(k), and likewise for B and C, so a
   convolution's windows are read where they lie. */

AD_INLINE float ad_multiply_add(float a, float b, float c) { return fmaf(a, b, c); }
AD_INLINE double ad_multiply_add(double a, double b, double c) { return fma(a, b, c); }

/* Brings SIZE x DEPTH elements of an operand into shared memory, as [DEPTH][SIZE], by way of registers, so that
   the next panel's loads are under way while this one is multiplied. A thread takes runs of four, which go along k
   if ALONG_K, and which are one aligned load if VECTORIZED. */
template <class T, class I, int SIZE, int DEPTH, bool ALONG_K, bool VECTORIZED> struct ad_panel {
  static constexpr int RUNS = SIZE * DEPTH / 4, TURNS = (RUNS + AD_THREADS - 1) / AD_THREADS;
  static constexpr int ACROSS = (ALONG_K ? DEPTH : SIZE) / 4;
  I starts[ALONG_K ? TURNS : 4];
  ad_vector<T> held[TURNS];

  /* Each four values of k have their columns permuted, or writing along k would meet bank conflicts. */
  static __device__ __forceinline__ int swizzle(int k) {
    return ALONG_K ? k / 4 * (DEPTH == 16 ? 8 : 4) % (SIZE < 32 ? SIZE : 32) : 0;
  }
  static __device__ __forceinline__ int near() { return threadIdx.x % ACROSS * 4; }
  static __device__ __forceinline__ int far(int turn) { return (threadIdx.x + turn * AD_THREADS) / ACROSS; }
  static __device__ __forceinline__ bool takes_part() { return RUNS >= AD_THREADS || threadIdx.x < RUNS; }

  /* Rows past the end repeat the first, and their results are not stored. */
  template <class Outer> __device__ __forceinline__ ad_panel(Outer outer, I first, I end) {
    AD_UNROLL for (int n = 0; n < (ALONG_K ? TURNS : VECTORIZED ? 1 : 4); n++) {
      const I row = first + (ALONG_K ? far(n) : near() + n);
      starts[n] = outer(row < end ? row : first);
    }
  }

  template <class Stored, class Inner, class Widen>
  __device__ __forceinline__ void fetch(Stored *array, Inner inner, Widen widen, I first, I end) {
    AD_UNROLL for (int turn = 0; turn < TURNS; turn++) {
      ad_vector<Stored> run = {};
      AD_UNROLL for (int n = 0; n < (VECTORIZED ? 1 : 4); n++) {
        const I k = first + (ALONG_K ? near() + n : far(turn));
        Stored *const at = array + (starts[ALONG_K ? turn : n] + inner(k));
        if (k < end && takes_part()) {
          if (VECTORIZED) run = ad_vector_at(at);
          else run.at[n] = *at;
        }
      }
      AD_UNROLL for (int n = 0; n < 4; n++) held[turn].at[n] = widen(run.at[n]);
    }
  }

  __device__ __forceinline__ void put(T *panel) {
    if (!takes_part()) return;
    AD_UNROLL for (int turn = 0; turn < TURNS; turn++) {
      if (ALONG_K) {
        AD_UNROLL for (int n = 0; n < 4; n++) panel[(near() + n) * SIZE + (far(turn) ^ swizzle(near()))] = held[turn].at[n];
      } else {
        ad_vector_at(panel + far(turn) * SIZE + near()) = held[turn];
      }
    }
  }
};

/* A thread sums DOWN x ACROSS squares of 4 x 4 elements. If a tile has too few of those for the block, the threads
   form slices that share out k, and the slices' sums are added at the end, in a fixed order. */
template <class T, int ROWS, int COLUMNS, int DEPTH, int DOWN, int ACROSS> struct ad_block_tile {
  static constexpr int HEIGHT = ROWS / DOWN, WIDTH = COLUMNS / ACROSS;
  static constexpr int SLICE = HEIGHT * WIDTH / 16, SLICES = AD_THREADS / SLICE;
  T sums[DOWN][ACROSS][4][4] = {};

  static __device__ __forceinline__ int slice() { return threadIdx.x / SLICE; }
  static __device__ __forceinline__ int row() { return threadIdx.x % SLICE / (WIDTH / 4) * 4; }
  static __device__ __forceinline__ int column() { return threadIdx.x % (WIDTH / 4) * 4; }

  template <class A, class B, class I> __device__ __forceinline__ void multiply(T *a_panel, T *b_panel, I depth) {
    AD_UNROLL for (int turn = 0; turn < DEPTH / 4 / SLICES; turn++) {
      const int first = (turn * SLICES + slice()) * 4;
      if (first >= depth) break;
      T *const a_first = a_panel + first * ROWS, *const b_first = b_panel + first * COLUMNS;
      AD_UNROLL for (int k = 0; k < 4; k++) {
        ad_vector<T> a[DOWN], b[ACROSS];
        AD_UNROLL for (int i = 0; i < DOWN; i++) a[i] = ad_vector_at(a_first + k * ROWS + ((i * HEIGHT + row()) ^ A::swizzle(first)));
        AD_UNROLL for (int j = 0; j < ACROSS; j++) b[j] = ad_vector_at(b_first + k * COLUMNS + ((j * WIDTH + column()) ^ B::swizzle(first)));
        AD_UNROLL for (int i = 0; i < DOWN; i++) AD_UNROLL for (int j = 0; j < ACROSS; j++)
          AD_UNROLL for (int m = 0; m < 4; m++) AD_UNROLL for (int n = 0; n < 4; n++)
            sums[i][j][m][n] = ad_multiply_add(a[i].at[m], b[j].at[n], sums[i][j][m][n]);
      }
    }
  }

  /* Calls `store(row, column, four sums)`, with neighbouring threads along the columns. */
  template <class Store> __device__ __forceinline__ void finish(T *shared, Store store) {
    AD_UNROLL for (int i = 0; i < DOWN; i++) AD_UNROLL for (int j = 0; j < ACROSS; j++) {
      if (SLICES > 1) {
        __syncthreads();
        AD_UNROLL for (int m = 0; m < 4; m++) {
          const T *sum = sums[i][j][m];
          ad_vector_at(shared + (slice() * HEIGHT + row() + m) * WIDTH + column()) = ad_vector<T>{{sum[0], sum[1], sum[2], sum[3]}};
        }
        __syncthreads();
        AD_UNROLL for (int turn = 0; turn < (4 + SLICES - 1) / SLICES; turn++) {
          const int at = (turn * AD_THREADS + threadIdx.x) * 4;
          if (at >= HEIGHT * WIDTH) break;
          ad_vector<T> acc = ad_vector_at(shared + at);
          AD_UNROLL for (int other = 1; other < SLICES; other++) {
            const ad_vector<T> more = ad_vector_at(shared + other * HEIGHT * WIDTH + at);
            AD_UNROLL for (int n = 0; n < 4; n++) acc.at[n] += more.at[n];
          }
          store(i * HEIGHT + at / WIDTH, j * WIDTH + at % WIDTH, acc);
        }
      } else {
        AD_UNROLL for (int m = 0; m < 4; m++) {
          const T *sum = sums[i][j][m];
          store(i * HEIGHT + row() + m, j * WIDTH + column(), ad_vector<T>{{sum[0], sum[1], sum[2], sum[3]}});
        }
      }
    }
  }
};
