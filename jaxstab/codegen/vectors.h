// SIMD vectors of WIDTH numbers, in the extension that GCC and Clang share.

typedef float Floats __attribute__((vector_size(4 * WIDTH)));
typedef int Ints __attribute__((vector_size(4 * WIDTH)));
typedef unsigned Words __attribute__((vector_size(4 * WIDTH)));
static const Ints LANES = {EACH_LANE};

INLINE Ints flag(Ints x) { return x; }
template <class V, class T> INLINE V splat(T x) { return x - V{}; }
template <class To, class T> INLINE To convert(T x) {
  if constexpr (sizeof x == 4) return (To)x; else return __builtin_convertvector(x, To);
}
template <class V> INLINE V load(const void* from) { V x; memcpy(&x, from, sizeof x); return x; }
template <class V> INLINE void put(void* to, V x) { memcpy(to, &x, sizeof x); }
// A kernel's argument has no padding, so a load must not read past its `end`, if that is given.
template <class V, class T> INLINE V load(const T* from, const T* end) {
  if (__builtin_expect(!end || end - from >= WIDTH, 1)) return load<V>(from);
  V x;
  for (int l = 0; l < WIDTH; l++) x[l] = from[smaller<long>(l, end - from - 1)];
  return x;
}

// Reduces the N lanes of a vector with `join`, by repeatedly combining its two halves.
template <class T, int N, class V, class Join> INLINE T fold(V x, Join join) {
  typedef T Half __attribute__((vector_size(2 * N)));
  if constexpr (N == 2) return join(x[0], x[1]);
  else return fold<T, N / 2>(join(load<Half>(&x), load<Half>((const char*)&x + 2 * N)), join);
}

// A tile of a matrix product, ROWS by VECTORS, which stays in registers during the sum over K.
template <int ROWS, int VECTORS, int K, int AM, int AK, int BK, int CM>
INLINE void tile(float* c, const float* a, const float* b) {
  Floats sums[ROWS][VECTORS] = {};
  for (int k = 0; k < K; k++, a += AK, b += BK) {
    Floats right[VECTORS];
    UNROLL for (int v = 0; v < VECTORS; v++) right[v] = load<Floats>(b + v * WIDTH);
    UNROLL for (int r = 0; r < ROWS; r++)
      UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += a[r * AM] * right[v];
  }
  UNROLL for (int r = 0; r < ROWS; r++)
    UNROLL for (int v = 0; v < VECTORS; v++) put(c + r * CM + v * WIDTH, sums[r][v]);
}

// c = a b, where c has M rows and N vectors of columns, and the sum has K terms. AM is the stride
// of a along M, and likewise AK, BK and CM.
template <int M, int N, int K, int AM, int AK, int BK, int CM>
static __attribute__((noinline)) void product(float* c, const float* a, const float* b) {
  constexpr int WIDEST = REGISTERS / 8 * (M < 3 ? 2 : 1), V = N < WIDEST ? N : WIDEST;
  constexpr int TALLEST = V < 3 ? REGISTERS > 16 ? 8 : 6 : 3 * REGISTERS / 4 / V;
  // Tiles have R or R - 1 rows, since one of only a few rows would wait for its own additions.
  constexpr int TILES = (M + TALLEST - 1) / TALLEST, R = (M + TILES - 1) / TILES;
  constexpr int FULL = (M - TILES * (R - 1)) * R;
  for (int n = 0; n < N / V * V * WIDTH; n += V * WIDTH) {
    for (int m = 0; m < FULL; m += R) tile<R, V, K, AM, AK, BK, CM>(c + m * CM + n, a + m * AM, b + n);
    if constexpr (FULL < M)
      for (int m = FULL; m < M; m += R - 1) tile<R - 1, V, K, AM, AK, BK, CM>(c + m * CM + n, a + m * AM, b + n);
  }
  constexpr int n = N / V * V * WIDTH;
  if constexpr (N % V > 0) product<M, N % V, K, AM, AK, BK, CM>(c + n, a, b + n);
}

#ifdef __clang__
#define SHUFFLE(a, b, order) __builtin_shufflevector(a, b, order)
#else
#define SHUFFLE(a, b, order) __builtin_shuffle(a, b, Ints{order})
#endif
// to[j, i] = from[i, j], in WIDTH by WIDTH tiles. Interleaving its rows log2(WIDTH) times
// transposes a tile.
static __attribute__((noinline)) void transpose(float* to, int to_stride, const float* from, int stride, int rows, int columns) {
  for (int i = 0; i < rows; i += WIDTH) for (int j = 0; j < columns; j += WIDTH) {
    Floats x[WIDTH], y[WIDTH];
    UNROLL for (int r = 0; r < WIDTH; r++) x[r] = load<Floats>(from + smaller(i + r, rows - 1) * stride + j);
    UNROLL for (int pass = 1; pass < WIDTH; pass *= 2) {
      UNROLL for (int r = 0; r < WIDTH / 2; r++) {
        y[2 * r] = SHUFFLE(x[r], x[r + WIDTH / 2], LOW_HALVES);
        y[2 * r + 1] = SHUFFLE(x[r], x[r + WIDTH / 2], HIGH_HALVES);
      }
      UNROLL for (int r = 0; r < WIDTH; r++) x[r] = y[r];
    }
    UNROLL for (int r = 0; r < WIDTH; r++) put(to + (j + r) * to_stride + i, x[r]);
  }
}
