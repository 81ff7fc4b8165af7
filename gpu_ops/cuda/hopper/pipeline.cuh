// What Hopper's kernels share: stages in shared memory that the copy engine fills, and operands of
// the asynchronous tensor cores. BFLOAT says whether the 16-bit type is bfloat16 or float16.

// A team is the four warps that run a product together, on 64 rows of its left operand.
constexpr int TEAM = 128, TEAM_ROWS = 64, LINE_BYTES = 128;

struct __align__(64) TensorMap { unsigned char opaque[128]; };

#if BFLOAT
#define TYPE "bf16"
#else
#define TYPE "f16"
#endif

// STAGES stages of BYTES, each with a barrier for "filled" and one for "read by all READERS".
template <int BYTES, int READERS>
struct Stages {
    unsigned memory, barriers;
    unsigned stage = 0, lap = 0;

    __device__ unsigned current() const { return memory + stage * BYTES; }
    __device__ unsigned filled() const { return barriers + 16 * stage; }
    __device__ unsigned emptied() const { return filled() + 8; }

    __device__ void advance() {
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }

    __device__ void create() const {
        for (unsigned at = barriers; at < barriers + 16 * STAGES; at += 16)
            asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.init.shared.b64 [%0+8], %1;"
                         :: "r"(at), "n"(READERS) : "memory");
    }

    __device__ static void await(unsigned barrier, unsigned parity) {
        asm volatile("{ .reg .pred done;\n"
                     "again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
                     "@!done bra again; }" :: "r"(barrier), "r"(parity) : "memory");
    }

    __device__ void await_room() const { await(emptied(), lap ^ 1); }

    // The stage counts as filled once the copy engine has brought this much.
    __device__ void expect(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
                     :: "r"(filled()), "r"(bytes) : "memory");
    }

    __device__ unsigned take() const {
        await(filled(), lap);
        return current();
    }

    // One thread speaks for each reader, which is a team or a warp.
    __device__ void release(int reader_threads = TEAM) {
        asm volatile("{ .reg .pred first; setp.eq.u32 first, %1, 0;\n"
                     "@first mbarrier.arrive.shared.b64 _, [%0]; }"
                     :: "r"(emptied()), "r"(threadIdx.x % reader_threads) : "memory");
        advance();
    }
};

// Wait at a named barrier. Number 0 is __syncthreads.
__device__ void meet(int barrier, int threads) {
    asm volatile("bar.sync %0, %1;" :: "r"(barrier), "r"(threads) : "memory");
}

// An operand in shared memory, swizzled in lines of 128 bytes. One that is read transposed has its
// next 64 columns SLAB_BYTES on.
template <int SLAB_BYTES = 16>
__device__ unsigned long long operand(unsigned start, unsigned offset) {
    constexpr unsigned long long LAYOUT =
        1ull << 62 | (8ull * LINE_BYTES >> 4) << 32 | (SLAB_BYTES >> 4) << 16;
    return LAYOUT | ((start >> 4) + (offset >> 4));
}

// The compiler must not move its own use of the sums across this point.
template <int COUNT>
__device__ void pin(float (&sums)[COUNT]) {
#pragma unroll
    for (int n = 0; n < COUNT; n++) asm volatile("" : "+f"(sums[n]) :: "memory");
}

template <int PARTS, int COUNT>
__device__ void pin(float (&sums)[PARTS][COUNT]) {
#pragma unroll
    for (int n = 0; n < PARTS; n++) pin(sums[n]);
}

// The instructions of one product go between these two.
template <typename Sums>
__device__ void begin_product(Sums& sums) {
    pin(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ void start_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int LATER, typename Sums>  // LATER products were started after this one.
__device__ void finish_product(Sums& sums) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(LATER) : "memory");
    pin(sums);
}
