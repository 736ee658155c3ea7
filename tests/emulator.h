// A CUDA block on a CPU. Each thread is a coroutine that runs until a barrier or a shuffle stops it,
// and a warp runs as far ahead of the others as it can. Shared memory starts as NaN, so a missing
// barrier gives a wrong answer in one of the two orders of the threads.
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>
#define __device__
#define __forceinline__ inline
#define __global__
#define __shared__
#define __launch_bounds__(threads)

extern "C" {
float cosf(float), erff(float), erfcf(float), expf(float), expm1f(float), fabsf(float), floorf(float),
    logf(float), log1pf(float), log2f(float), rintf(float), roundf(float), sinf(float), sqrtf(float), tanf(float),
    tanhf(float), nextafterf(float, float), atan2f(float, float), fmodf(float, float), powf(float, float);
double erf(double);
}
static float erfinvf(float x) {
  if (!(fabsf(x) < 1)) return fabsf(x) == 1 ? x / 0.f : __builtin_nanf("");
  double low = -5, high = 5;
  for (int k = 0; k < 160; k++) (erf((low + high) / 2) < x ? low : high) = (low + high) / 2;
  return x ? low : 0;
}

static struct { unsigned x; } threadIdx, blockIdx;
float block_memory[65536];
static ucontext_t scheduler, threads[1024];
static unsigned size;
// How many barriers of its warp, and of its block, each thread has come to.
static long arrived[2][1024];
static bool moved, ended[1024];

static void barrier(int kind, unsigned first, unsigned count) {
  const unsigned self = threadIdx.x;
  arrived[kind][self]++;
  moved = true;
  for (unsigned t = first; t < first + count && t < size; t++)
    while (arrived[kind][t] < arrived[kind][self]) swapcontext(&threads[self], &scheduler);
}
static void __syncwarp() { barrier(0, threadIdx.x / 32 * 32, 32); }
static void __syncthreads() { barrier(1, 0, size); }
template <class T> static T __shfl_xor_sync(unsigned, T x, unsigned distance) {
  static T held[2][1024];
  T* turn = held[arrived[0][threadIdx.x] % 2];
  turn[threadIdx.x] = x;
  __syncwarp();
  return turn[threadIdx.x ^ distance];
}
static bool vote(int kind, unsigned first, unsigned count, bool x) {
  static bool held[2][2][1024];
  bool* turn = held[kind][arrived[kind][threadIdx.x] % 2];
  turn[threadIdx.x] = x;
  barrier(kind, first, count);
  for (unsigned t = first; t < first + count && t < size; t++) x |= turn[t];
  return x;
}
static bool __any_sync(unsigned, bool x) { return vote(0, threadIdx.x / 32 * 32, 32, x); }
static bool __syncthreads_or(bool x) { return vote(1, 0, size, x); }

static void** given;
static void call();
static void enter() { call(); moved = ended[threadIdx.x] = true; }

// 0, or 1 if threads wait for each other for ever, or 2 if they write past their shared memory.
extern "C" int launch(void** pointers, unsigned blocks, unsigned count, unsigned bytes, bool backward) {
  static char stacks[1024][1 << 17];
  given = pointers, size = count;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    memset(block_memory, 0xff, sizeof block_memory);
    memset(arrived, 0, sizeof arrived);
    for (unsigned t = 0; t < size; t++) {
      getcontext(&threads[t]);
      threads[t].uc_stack = {stacks[t], 0, sizeof stacks[t]};
      threads[t].uc_link = &scheduler;
      makecontext(&threads[t], enter, 0);
      ended[t] = false;
    }
    const auto advance = [&](unsigned warp) {
      bool any = false;
      do {
        moved = false;
        for (unsigned k = 32 * warp; k < 32 * warp + 32 && k < size; k++)
          if (!ended[threadIdx.x = backward ? size - 1 - k : k]) swapcontext(&scheduler, &threads[threadIdx.x]);
        any |= moved;
      } while (moved);
      return any;
    };
    for (bool any = true; any;) {
      any = false;
      for (unsigned warp = 0; 32 * warp < size; warp++) any |= advance(warp);
    }
    for (unsigned t = 0; t < size; t++) if (!ended[t]) return 1;
    for (size_t k = bytes / 4; k < 65536; k++) if (((int*)block_memory)[k] != -1) return 2;
  }
  return 0;
}
