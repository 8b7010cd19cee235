// Does to a GPU's memory what a collective would, at an even pace over `nanoseconds`. The other arguments are those of
// `Mirror`, in bytes; `source` moves on by `advance` for each piece.

typedef unsigned long long u64;

__device__ u64 now() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}

// `seen` is the clock's last reading. A block that has fallen behind loses no more time by reading it.
__device__ void wait_until(u64 time, u64& seen) {
    while (seen < time && (seen = now()) < time) __nanosleep(100);
}

__device__ unsigned bits(uint4 word) { return word.x ^ word.y ^ word.z ^ word.w; }
__device__ unsigned bits(unsigned char word) { return word; }

// As we have NCCL place its blocks, where the GPU has clusters.
#if __CUDA_ARCH__ >= 900
#define CLUSTERS __cluster_dims__(2, 1, 1)
#else
#define CLUSTERS
#endif

// Each thread has so many loads in flight.
constexpr int DEPTH = 10;

template <class Word>
__device__ void mirror(const Word* from, const Word* source, u64 advance, Word* to, u64 from_stride, u64 stride, u64 reads, u64 read,
                       u64 valid, u64 pieces, u64 filled, u64 nanoseconds) {
    extern __shared__ unsigned held[];
    const u64 start = now(), threads = u64(gridDim.x) * blockDim.x, own = u64(blockIdx.x) * blockDim.x + threadIdx.x;
    const u64 longest = read > filled ? read : filled, most = reads > pieces ? reads : pieces;
    const float pace = float(nanoseconds) / (float(most) * float(longest ? longest : 1));
    unsigned seen = 0;
    u64 clock = start;
    for (u64 piece = 0; piece < most; ++piece) {
        for (u64 first = 0; first < longest; first += DEPTH * threads) {
            const u64 due = start + u64(pace * float(piece * longest + first));
            wait_until(due, clock);
            Word sent[DEPTH], received[DEPTH];
#pragma unroll
            for (int step = 0; step < DEPTH; ++step) {
                const u64 at = first + step * threads + own;
                sent[step] = received[step] = Word{};
                // A single piece to send is the source itself.
                if (reads > 1 && piece < reads && at < read) sent[step] = from[piece * from_stride + at];
                if (piece < pieces && at < filled && valid) received[step] = source[piece * advance + (at < valid ? at : at % valid)];
            }
#pragma unroll
            for (int step = 0; step < DEPTH; ++step) {
                const u64 at = first + step * threads + own;
                seen ^= bits(sent[step]);
                if (piece < pieces && at < filled) to[piece * stride + at] = received[step];
            }
        }
    }
    // The store keeps the loads of what is sent from being dropped.
    static_cast<volatile unsigned*>(held)[threadIdx.x] = seen;
    wait_until(start + nanoseconds, clock);
}

extern "C" __global__ void CLUSTERS __launch_bounds__(512)
stand_in(u64 from, u64 source, u64 advance, u64 to, u64 from_stride, u64 stride, u64 reads, u64 read, u64 valid, u64 pieces, u64 filled,
         u64 nanoseconds) {
    if ((from | source | to | from_stride | stride | valid | filled) % 16 == 0) {
        mirror((const uint4*)from, (const uint4*)source, advance / 16, (uint4*)to, from_stride / 16, stride / 16, reads, read / 16,
               valid / 16, pieces, filled / 16, nanoseconds);
    } else {
        typedef unsigned char Byte;
        mirror((const Byte*)from, (const Byte*)source, advance, (Byte*)to, from_stride, stride, reads, read, valid, pieces, filled,
               nanoseconds);
    }
}
