// The C library's math functions on a CPU's SIMD vectors, accurate to a few ulp.

#define SCALAR(name) INLINE float name(float x) { return __builtin_##name(x); }
#define BY_LANE(name) SCALAR(name) \
  INLINE Floats name(Floats x) { for (int l = 0; l < WIDTH; l++) x[l] = name(x[l]); return x; }
#define BY_PAIR(name) INLINE float name(float x, float y) { return __builtin_##name(x, y); } \
  INLINE Floats name(Floats x, Floats y) { for (int l = 0; l < WIDTH; l++) x[l] = name(x[l], y[l]); return x; }
SCALAR(erfcf) SCALAR(erff) SCALAR(expf) SCALAR(expm1f) SCALAR(fabsf) SCALAR(log1pf) SCALAR(logf) SCALAR(tanhf)
BY_LANE(cosf) BY_LANE(floorf) BY_LANE(log2f) BY_LANE(rintf) BY_LANE(roundf) BY_LANE(sinf) BY_LANE(tanf)
BY_PAIR(atan2f) BY_PAIR(fmodf) BY_PAIR(nextafterf) BY_PAIR(powf)
#ifdef __AVX2__  // Clang does not vectorize BY_LANE's loop, and Adam's speed depends on sqrt.
SCALAR(sqrtf) INLINE Floats sqrtf(Floats x) { asm("vsqrtps %1, %0" : "=v"(x) : "v"(x)); return x; }
#else
BY_LANE(sqrtf)
#endif

constexpr float INFINITE = __builtin_inff();
INLINE Floats all(float x) { return splat<Floats>(x); }
INLINE Floats fabsf(Floats x) { return (Floats)((Words)x & 0x7fffffffu); }
INLINE Floats signed_as(Floats size, Floats x) { return (Floats)((Words)size | ((Words)x & 0x80000000u)); }
// Horner's rule. The coefficients come highest degree first.
template <class... Rest> INLINE Floats polynomial(Floats x, float first, Rest... rest) {
  Floats sum = all(first);
  ((sum = sum * x + rest), ...);
  return sum;
}

// exp(r) - 1 for |r| up to log(2) / 2, by Taylor's series.
INLINE Floats small_expm1(Floats r) {
  return r + r * r * polynomial(r, 1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f);
}
// Sets n and returns r, where x = n log(2) + r. Adding 1.5 * 2^23 rounds to the integer n, and
// leaves it in the low bits.
INLINE Floats reduced(Floats x, Ints& n) {
  const Floats shifted = x * 1.44269504f + 12582912.f, whole = shifted - 12582912.f;
  n = (Ints)shifted - (Ints)all(12582912.f);
  return x - whole * 0.693359375f + whole * 2.12194440e-4f;
}
INLINE Floats two_to(Ints n) { return (Floats)((Words)(n + 127) << 23); }
INLINE Floats expf(Floats x) {
  Ints n;
  x = x < -104 ? all(-104) : x;
  const Floats rest = 1 + small_expm1(reduced(x > 89 ? all(89) : x, n));
  return rest * two_to(n >> 1) * two_to(n - (n >> 1));
}
INLINE Floats expm1f(Floats x) { return fabsf(x) < 0.34f ? small_expm1(x) : expf(x) - 1; }
INLINE Floats tanhf(Floats x) {
  Ints n;
  const Floats twice = 2 * fabsf(x), rest = small_expm1(reduced(twice > 20 ? all(20) : twice, n));
  const Floats excess = two_to(n) * rest + (two_to(n) - 1);
  return signed_as(excess / (excess + 2), x);
}

// x = 2^n m with m within a factor sqrt(2) of 1, and log(m) = 2 atanh((m - 1) / (m + 1)).
INLINE Floats logf(Floats x) {
  const Ints n = (Ints)((Words)x - 0x3f3504f3u) >> 23;
  const Floats m = (Floats)((Words)x - ((Words)n << 23)), s = (m - 1) / (m + 1);
  const Floats y = convert<Floats>(n) * 0.693147181f + s * polynomial(s * s, 2 / 9.f, 2 / 7.f, 2 / 5.f, 2 / 3.f, 2.f);
  return x > 0 ? x < INFINITE ? y : x : x == 0 ? all(-INFINITE) : all(__builtin_nanf(""));
}
// The second term corrects for the rounding error in 1 + x.
INLINE Floats log1pf(Floats x) {
  const Floats u = 1 + x, lost = (x - (u - 1)) / u;
  return logf(u) + (lost == lost ? u == 0 ? all(0) : lost : all(0));
}

// The long polynomials are least-squares fits at Chebyshev points, with relative errors below 1e-7.
INLINE Floats erfcf(Floats x) {
  const Floats t = 2 / (2 + fabsf(x));
  const Floats y = t * expf(-x * x) * polynomial(t - 0.5f, -0.0601549399f, 0.0490461782f, 0.0954743469f,
      -0.103148881f, -0.171870724f, 0.145749758f, 0.558939124f, 0.687160838f, 0.510791372f);
  return x < 0 ? 2 - y : y;
}
INLINE Floats erff(Floats x) {
  const Floats series = polynomial(x * x, -1 / 1320.f, 1 / 216.f, -1 / 42.f, 0.1f, -1 / 3.f, 1.f);
  return fabsf(x) < 0.5f ? 1.12837917f * x * series : signed_as(1 - erfcf(fabsf(x)), x);
}
// In the variables of Giles (2010), "Approximating the erfinv function".
INLINE Floats erfinvf(Floats x) {
  const Floats w = -logf((1 - x) * (1 + x));
  const Floats middle = polynomial(w - 2.5f, 2.79895561e-08f, 3.43073433e-07f, -3.52223649e-06f,
      -4.38963429e-06f, 0.000218577379f, -0.00125372984f, -0.00417767872f, 0.246640744f, 1.50140942f);
  const Floats tail = polynomial(sqrtf(w) - 3, -0.000159030623f, 7.95539104e-05f, 0.00129211717f,
      -0.00365276259f, 0.00576539886f, -0.0076276578f, 0.00943502462f, 1.00167436f, 2.83297701f);
  return x * (w < 5 ? middle : w == INFINITE ? w : tail);
}
INLINE float erfinvf(float x) { return erfinvf(all(x))[0]; }
