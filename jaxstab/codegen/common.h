// Helpers for both the CPU and CUDA targets. T is a scalar or, on a CPU, a SIMD vector.

template <class To, class T> INLINE To bitcast(T x) { To y; memcpy(&y, &x, sizeof y); return y; }
// A flag is a boolean held as 0 or -1, which is what a comparison of vectors gives.
INLINE int flag(bool x) { return -(int)x; }
// XLA's maximum and minimum propagate NaN, which fmaxf and fminf do not.
template <class T> INLINE T larger(T a, T b) { const T c = a > b ? a : b; return a != a ? a : c; }
template <class T> INLINE T smaller(T a, T b) { const T c = a < b ? a : b; return a != a ? a : c; }

// Threefry-2x32 (Salmon et al., 2011) of the counter (0, y), as in jax.random. WHICH selects the
// result: 1 for its first word, 2 for its second, and 3 for their exclusive or.
template <int WHICH, class T> INLINE T threefry(T first, T second, T y) {
  const T keys[3] = {first, second, first ^ second ^ 0x1BD11BDAu};
  const unsigned turns[2][4] = {{13, 15, 26, 6}, {17, 29, 16, 24}};
  T x = first;
  y += second;
  UNROLL for (unsigned block = 1; block <= 5; block++) {
    UNROLL for (int round = 0; round < 4; round++) {
      const unsigned turn = turns[(block + 1) % 2][round];
      x += y;
      y = x ^ (y << turn | y >> (32 - turn));
    }
    x += keys[block % 3];
    y += keys[(block + 1) % 3] + block;
  }
  return WHICH == 1 ? x : WHICH == 2 ? y : x ^ y;
}
