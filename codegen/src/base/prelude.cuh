// What every kernel shares: types, vector loads and stores, and sums over a team of threads. Needs no headers.
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;
typedef float f32;
struct bf16 { unsigned short bits; };

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INF __int_as_float(0x7f800000)
constexpr float LOG2E = 1.4426950408889634f;
constexpr u32 ALL_LANES = 0xffffffffu;

DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE float low_half(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high_half(u32 pair) { return __uint_as_float(pair & 0xffff0000u); }

DEVICE float get(const f32* p) { return *p; }
DEVICE float get(const bf16* p) { return low_half(p->bits); }
DEVICE void put(f32* p, float x) { *p = x; }
DEVICE void put(bf16* p, float x) { p->bits = (unsigned short)pack(x, 0.f); }
DEVICE float2 get_pair(const f32* p) { return *(const float2*)p; }
DEVICE float2 get_pair(const bf16* p) { return make_float2(low_half(*(const u32*)p), high_half(*(const u32*)p)); }
DEVICE void put_pair(f32* p, float first, float second) { *(float2*)p = make_float2(first, second); }
DEVICE void put_pair(bf16* p, float first, float second) { *(u32*)p = pack(first, second); }

DEVICE void prefetch(const void* p) {
// NVRTC 12.8 and 12.9 crash on this hint for sm_120.
#if __CUDA_ARCH__ < 1200 || __CUDACC_VER_MAJOR__ > 12
  asm volatile("prefetch.global.L2 [%0];" :: "l"(p));
#endif
}

// The two halves of a chained kernel's start, on Hopper and later. Every block must wait before it ends.
DEVICE void let_next_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void await_last() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The operations of formulas. `Fast` is far closer than BF16 can show.
struct Exact {
  static DEVICE float abs(float x) { return fabsf(x); }
  static DEVICE float min(float a, float b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
  static DEVICE float max(float a, float b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
  static DEVICE float divide(float a, float b) { return a / b; }
  static DEVICE float exp(float x) { return expf(x); }
  static DEVICE float expm1(float x) { return expm1f(x); }
  static DEVICE float log(float x) { return logf(x); }
  static DEVICE float log1p(float x) { return log1pf(x); }
  static DEVICE float sqrt(float x) { return sqrtf(x); }
  static DEVICE float tanh(float x) { return tanhf(x); }
  static DEVICE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }
  static DEVICE float normal_cdf(float x) { return 0.5f * erfcf(-0.7071067811865476f * x); }
  static DEVICE float sin(float x) { return sinf(x); }
  static DEVICE float cos(float x) { return cosf(x); }
  static DEVICE float floor(float x) { return floorf(x); }
};
struct Fast : Exact {
  static DEVICE float inverse(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
  static DEVICE float divide(float a, float b) { return a * inverse(b); }
  static DEVICE float exp(float x) { return fast_exp2(LOG2E * x); }
  static DEVICE float log(float x) { return __logf(x); }
  static DEVICE float sqrt(float x) { asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
  static DEVICE float sigmoid(float x) { return inverse(1.f + fast_exp2(-LOG2E * x)); }
  // Near zero these three cancel, and take the start of their series.
  static DEVICE float expm1(float x) { return fabsf(x) < 0.01f ? x + 0.5f * x * x : exp(x) - 1.f; }
  static DEVICE float log1p(float x) { return fabsf(x) < 0.01f ? x - 0.5f * x * x : log(1.f + x); }
  static DEVICE float tanh(float x) { return fabsf(x) < 0.01f ? x : 2.f * sigmoid(2.f * x) - 1.f; }
  // Abramowitz and Stegun's 26.2.17, which is within 1e-7.
  static DEVICE float normal_cdf(float x) {
    const float t = inverse(1.f + 0.2316419f * fabsf(x));
    const float tail = exp(-0.5f * (x * x)) * t * (0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576014f + t * 0.530702714f))));
    return x < 0.f ? tail : 1.f - tail;
  }
};

// W consecutive elements, held in FP32. Eight of them move in 16-byte accesses.
template <int W> struct Vec {
  float v[W];
  DEVICE float& operator[](int i) { return v[i]; }
  DEVICE float operator[](int i) const { return v[i]; }
};

DEVICE Vec<8> unpack(const uint4 q) {
  const u32 pairs[4] = {q.x, q.y, q.z, q.w};
  Vec<8> x;
  UNROLL for (int i = 0; i < 4; i++) x[2 * i] = low_half(pairs[i]), x[2 * i + 1] = high_half(pairs[i]);
  return x;
}
template <int W> DEVICE Vec<W> load(const f32* p) {
  Vec<W> x;
  if constexpr (W % 4 == 0) {
    UNROLL for (int i = 0; i < W; i += 4) {
      const float4 q = *(const float4*)(p + i);
      x[i] = q.x, x[i + 1] = q.y, x[i + 2] = q.z, x[i + 3] = q.w;
    }
  } else {
    UNROLL for (int i = 0; i < W; i++) x[i] = p[i];
  }
  return x;
}
template <int W> DEVICE Vec<W> load(const bf16* p) {
  Vec<W> x;
  if constexpr (W == 8) {
    x = unpack(*(const uint4*)p);
  } else if constexpr (W == 4) {
    const uint2 q = *(const uint2*)p;
    x[0] = low_half(q.x), x[1] = high_half(q.x), x[2] = low_half(q.y), x[3] = high_half(q.y);
  } else {
    UNROLL for (int i = 0; i < W; i++) x[i] = get(p + i);
  }
  return x;
}
template <int W> DEVICE void store(f32* p, const Vec<W>& x) {
  if constexpr (W % 4 == 0) {
    UNROLL for (int i = 0; i < W; i += 4) *(float4*)(p + i) = make_float4(x[i], x[i + 1], x[i + 2], x[i + 3]);
  } else {
    UNROLL for (int i = 0; i < W; i++) p[i] = x[i];
  }
}
template <int W> DEVICE void store(bf16* p, const Vec<W>& x) {
  if constexpr (W == 8) {
    *(uint4*)p = make_uint4(pack(x[0], x[1]), pack(x[2], x[3]), pack(x[4], x[5]), pack(x[6], x[7]));
  } else if constexpr (W == 4) {
    *(uint2*)p = make_uint2(pack(x[0], x[1]), pack(x[2], x[3]));
  } else {
    UNROLL for (int i = 0; i < W; i++) put(p + i, x[i]);
  }
}

struct Sum { DEVICE float operator()(float a, float b) const { return a + b; } };
struct Max { DEVICE float operator()(float a, float b) const { return fmaxf(a, b); } };

// Combines each of N values over aligned teams of TEAM threads (a power of two), and gives every member the result.
// The whole block must call it.
template <int TEAM, int N, class Op> DEVICE void team_reduce(float (&x)[N], Op op) {
  UNROLL for (int step = (TEAM < 32 ? TEAM : 32) / 2; step > 0; step /= 2)
    UNROLL for (int i = 0; i < N; i++) x[i] = op(x[i], __shfl_xor_sync(ALL_LANES, x[i], step));
  if constexpr (TEAM > 32) {
    __shared__ float warps[N][32];
    const int first = threadIdx.x / TEAM * (TEAM / 32);
    __syncthreads();
    if (threadIdx.x % 32 == 0) UNROLL for (int i = 0; i < N; i++) warps[i][threadIdx.x / 32] = x[i];
    __syncthreads();
    UNROLL for (int i = 0; i < N; i++) {
      x[i] = warps[i][first];
      UNROLL for (int w = 1; w < TEAM / 32; w++) x[i] = op(x[i], warps[i][first + w]);
    }
  }
}
template <int TEAM> DEVICE float team_sum(float x) {
  float one[1] = {x};
  team_reduce<TEAM>(one, Sum());
  return one[0];
}
template <int TEAM> DEVICE float team_max(float x) {
  float one[1] = {x};
  team_reduce<TEAM>(one, Max());
  return one[0];
}

// Sums `x` over the block's teams, member by member. The first team gets the result. The whole block must call it.
template <int THREADS, int TEAM, int W> DEVICE void sum_over_teams(Vec<W>& x) {
  if constexpr (THREADS > TEAM) {
    __shared__ float all[W][THREADS];
    __syncthreads();
    UNROLL for (int i = 0; i < W; i++) all[i][threadIdx.x] = x[i];
    for (int half = THREADS / 2; half >= TEAM; half /= 2) {
      __syncthreads();
      if (threadIdx.x < half) UNROLL for (int i = 0; i < W; i++) all[i][threadIdx.x] = x[i] += all[i][threadIdx.x + half];
    }
  }
}
