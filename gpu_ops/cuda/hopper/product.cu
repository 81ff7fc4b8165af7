// A few tokens' product with 16-bit or packed weights (gpu_ops/weight_layout.py), on Hopper.
//
// Defined by the launcher:
//   BITS, FP4      16, 8 for FP8, or 4 for int4 and FP4. With FP8 the tokens are FP8 too.
//   GROUP          the inputs that share a factor
//   BFLOAT         whether the model's 16-bit type is bfloat16
//   TOKENS         the tokens in a tile
//   WIDTH, STAGES  the bytes of each row in a stage, and the stages
//   RESIDENT       how many blocks fit on a processor
//   PRODUCT, SUMS  the asynchronous instruction for so many tokens, and its operands
//
// One thread has the copy engine fill stages with weights, factors and tokens. It asks for the
// first weights while the kernel before is still running. Two teams multiply weights by tokens, in
// that order, so that codes are unpacked in registers and few tokens waste little of a product.
//
// A tile takes the same 64 rows of each half of the matrix, which brings a gate's rows to its up
// rows. The blocks of a cluster share out a tile's inputs, and add their sums in a fixed order.

#include "primitives.cuh"
#include "hopper/pipeline.cuh"

constexpr bool FP8 = BITS == 8;
constexpr int ROWS = 2 * TEAM_ROWS, MULTIPLIERS = 2 * TEAM, STAGE_INPUTS = 8 * WIDTH / BITS;
// A stage has the tokens, as slabs of [TOKENS, 128 bytes], then the weights, then the factors.
constexpr int SLABS = BITS == 4 ? STAGE_INPUTS / 64 : 1, SLAB_BYTES = TOKENS * LINE_BYTES;
constexpr int WEIGHTS_AT = SLABS * SLAB_BYTES, FACTORS_AT = WEIGHTS_AT + ROWS * WIDTH;
// The factors are [LINES, ROWS, WORDS]. An FP4 word has a scale for each of a block's four planes.
constexpr int LINE_INPUTS = FP4 ? 128 : GROUP, WORDS = FP4 ? 32 / GROUP : 1;
constexpr int LINES = BITS == 16 ? 0 : (STAGE_INPUTS + LINE_INPUTS - 1) / LINE_INPUTS;
constexpr int FILLED_BYTES = FACTORS_AT + LINES * ROWS * WORDS * 4;
constexpr int STAGE_BYTES = (FILLED_BYTES + 1023) / 1024 * 1024;
// At the end, the stages' memory holds the sums as [TOKENS, PITCH], padded against bank conflicts.
constexpr int PITCH = ROWS + 4;
static_assert(TOKENS * PITCH * 4 <= STAGES * STAGE_BYTES);

// Each multiplying warp is a reader.
struct Ring : Stages<STAGE_BYTES, MULTIPLIERS / 32> {
    __device__ void copy(const TensorMap& map, int to, int x, int y, int z) const {
        asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     " [%0], [%1, {%2, %3, %4}], [%5];"
                     :: "r"(current() + to), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(filled())
                     : "memory");
    }
};

#include "hopper/product_sums.cuh"

// True in one thread of a warp. The compiler knows that, which halves that thread's instructions.
__device__ bool is_elected() {
    int elected;
    asm volatile("{ .reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one; }"
                 : "=r"(elected));
    return elected;
}

__device__ void fill_stages(
    Ring ring, const TensorMap& x, const TensorMap& weights, const TensorMap& factors, int row,
    int token, int begin, int end
) {
    auto copy_weights = [&](const Ring& ring, unsigned step) {
        ring.expect(FILLED_BYTES);
        ring.copy(weights, WEIGHTS_AT, step * WIDTH, row, 0);
        if (LINES)
            ring.copy(factors, FACTORS_AT, row * WORDS, 0, step * STAGE_INPUTS / LINE_INPUTS);
    };
    // Where blocks can share a processor, those that come so early crowd onto too few.
    if (RESIDENT == 1) asm volatile("griddepcontrol.launch_dependents;");
    asm volatile("prefetch.tensormap [%0];" :: "l"(&x));
    const int first_lap_end = min(begin + STAGES, end);
    Ring ahead = ring;
#pragma unroll 1
    for (int step = begin; step < first_lap_end; step++, ahead.advance()) copy_weights(ahead, step);
    await_inputs();
#pragma unroll 1
    for (int step = begin; step < end; step++, ring.advance()) {
        if (step >= first_lap_end) {
            ring.await_room();
            copy_weights(ring, step);
        }
        ring.copy(x, 0, 0, token, step * SLABS);
    }
}

struct __align__(8) Halves { Half value[4]; };

// Add four neighbouring sums from the memory of one of the cluster's blocks.
__device__ void add_split(float (&total)[4], unsigned at, int split) {
    float part[4];
    asm volatile("{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5;\n"
                 "ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }"
                 : "=f"(part[0]), "=f"(part[1]), "=f"(part[2]), "=f"(part[3])
                 : "r"(at), "r"(split));
#pragma unroll
    for (int n = 0; n < 4; n++) total[n] += part[n];
}

// out = x * weights, with the gate or the residual after it fused in.
extern "C" __global__ void __launch_bounds__(MULTIPLIERS + 32, RESIDENT) product(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights,
    const __grid_constant__ TensorMap factors, const float* token_scales,
    const float* output_scales, const Half* bias, Half* out, int tokens, int half_outputs,
    int steps, int splits, int gated, int onto
) {
    extern __shared__ __align__(1024) float memory[];
    const unsigned base = __cvta_generic_to_shared(memory);
    const Ring ring{{base, base + STAGES * STAGE_BYTES}};
    // Tiles that share weights are neighbours, so all but one find them in the L2 cache.
    const int tile = blockIdx.x / splits, token_tiles = (tokens + TOKENS - 1) / TOKENS;
    const int first_row = tile / token_tiles * TEAM_ROWS, first_token = tile % token_tiles * TOKENS;
    const int split = blockIdx.x % splits;
    const int begin = steps * split / splits, end = steps * (split + 1) / splits;
    if (threadIdx.x == 0) {
        ring.create();
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();

    if (__shfl_sync(~0u, threadIdx.x / MULTIPLIERS, 0) == 0) {
        float sums[TOKENS / 2] = {};
        sum_stages(sums, ring, end - begin);
        meet(1, MULTIPLIERS);
#pragma unroll
        for (int n = 0; n < TOKENS / 2; n++)
            memory[own_token(n) * PITCH + own_row(n / 2)] = sums[n];
    } else if (is_elected()) {
        fill_stages(ring, x, weights, factors, first_row, first_token, begin, end);
    }
    __syncwarp();
    await_inputs();
    if (splits > 1) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
    else __syncthreads();

    // An item is four rows of each half, for one token.
    constexpr int QUADS = TEAM_ROWS / 4;
    const int items = min(tokens - first_token, TOKENS) * QUADS;
    const unsigned items_begin = items * split / splits, items_end = items * (split + 1) / splits;
#pragma unroll 1
    for (unsigned item = items_begin + threadIdx.x; item < items_end; item += blockDim.x) {
        const int token = first_token + item / QUADS, row = first_row + item % QUADS * 4;
        if (row >= half_outputs) continue;
        Halves* target = (Halves*)(out + token * (gated ? 1ll : 2ll) * half_outputs + row);
        Halves results[2] = {};
        if (onto) results[0] = target[0], results[1] = target[half_outputs / 4];
        float sums[2][4] = {};
        const unsigned at = base + 4 * (item / QUADS * PITCH + item % QUADS * 4);
#pragma unroll 4
        for (int other = 0; other < splits; other++)
            add_split(sums[0], at, other), add_split(sums[1], at + 4 * TEAM_ROWS, other);
#pragma unroll
        for (int n = 0; n < 8; n++) {
            const int output = n / 4 * half_outputs + row + n % 4;
            sums[n / 4][n % 4] *= FP8 ? token_scales[token] : FP4 ? output_scales[output] : 1;
            if (bias) sums[n / 4][n % 4] += widen(bias[output]);
        }
#pragma unroll
        for (int n = 0; n < 4; n++) {
            if (gated) sums[0][n] *= __fdividef(sums[1][n], 1 + __expf(-sums[0][n]));
            results[0].value[n] = narrow(sums[0][n] + widen(results[0].value[n]));
            results[1].value[n] = narrow(sums[1][n] + widen(results[1].value[n]));
        }
        target[0] = results[0];
        if (!gated) target[half_outputs / 4] = results[1];
    }
    // No block may exit while another reads its memory.
    if (splits > 1)
        asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}
