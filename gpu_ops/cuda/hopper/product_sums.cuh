// The inner loop of `product.cu`: `sum_stages`, for each kind of weights.
//
// A warp has 16 rows. A thread has two of them, eight apart, and of each it has the sums for two
// neighbours in every eight tokens.

__device__ int own_row(int r) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + r % 2 * 8; }

__device__ int own_token(int sum) { return sum / 4 * 8 + threadIdx.x % 4 * 2 + sum % 2; }

// Four matrices of 8 rows and 16 bytes. Each lane gives the place of one row.
__device__ void load_matrices(unsigned (&words)[4], unsigned at) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(at) : "memory");
}

// 32 bytes of the warp's rows, from `column` on, as a product takes its left operand.
__device__ void load_weights(unsigned (&words)[4], unsigned stage, int column) {
    const unsigned lane = threadIdx.x % 32, row_at = (threadIdx.x / 32 * 16 + lane % 16) * WIDTH;
    const unsigned swizzle = row_at / LINE_BYTES % (WIDTH / 16) * 16;  // as the copy engine does it
    load_matrices(words, stage + WEIGHTS_AT + ((row_at + lane / 16 * 16) ^ swizzle ^ column));
}

// The factor of one of the thread's rows, for one of the stage's inputs.
__device__ unsigned load_factor(unsigned stage, unsigned input, int r) {
    const unsigned word = (input / LINE_INPUTS * ROWS + own_row(r)) * WORDS + input / 16 % WORDS;
    unsigned factor;
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(factor) : "r"(stage + FACTORS_AT + 4 * word));
    return factor;
}

// Start `sums = left * right`, or `+=`, over 32 bytes of the tokens.
__device__ void multiply(
    float (&sums)[TOKENS / 2], const unsigned (&left)[4], unsigned long long right, int add
) {
    asm volatile(PRODUCT : SUMS
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(add));
}

#if BITS > 4
// In FP8 each stage is summed apart, for its scales, and since FP8's own accumulation is inexact.
__device__ void sum_stages(float (&sums)[TOKENS / 2], Ring ring, int steps) {
    float apart[TOKENS / 2];
    auto& target = FP8 ? apart : sums;
    pin(sums);
#pragma unroll 1
    while (steps--) {
        const unsigned stage = ring.take();
        unsigned weights[4][4], scales[2];
#pragma unroll
        for (int n = 0; n < 4; n++) load_weights(weights[n], stage, 32 * n);
        if (FP8) scales[0] = load_factor(stage, 0, 0), scales[1] = load_factor(stage, 0, 1);
        begin_product(target);
#pragma unroll
        for (int n = 0; n < 4; n++) multiply(target, weights[n], operand(stage, 32 * n), !FP8 || n);
        start_product();
        finish_product<0>(target);
        ring.release(32);
#pragma unroll
        for (int n = 0; FP8 && n < TOKENS / 2; n++)
            sums[n] += apart[n] * __uint_as_float(scales[n / 2 % 2]);
    }
}
#else
#define PAIRWISE(result, operation, a, b) \
    asm(operation "." TYPE "x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b))

constexpr unsigned BLOCKS = STAGE_INPUTS / 128;
// With few tokens there are fewer sums than weights, so it is quicker to scale a block's sums.
constexpr bool SCALES_SUMS = TOKENS <= 16 && !FP4 && GROUP >= 128;

// One block of 4-bit codes. A *part* is the first or the last 16 inputs of one of its four planes.
struct Block {
    // A code in the low bits of this power of two adds itself to it, sooner than a conversion.
    static constexpr unsigned BASE = BFLOAT ? 0x43004300 : 0x64006400;
    unsigned codes[2][4], factors[4][2][2];  // by half; by plane, half and row

    __device__ Block(unsigned stage, unsigned number) {
#pragma unroll
        for (int half = 0; half < 2; half++)
            load_weights(codes[half], stage, 64 * number + 32 * half);
#pragma unroll
        for (int n = 0; n < 16; n++) {
            const int plane = n / 4, half = n / 2 % 2, r = n % 2, input = 32 * plane + 16 * half;
            // The first of the block's inputs that has the same word.
            const int first = FP4 ? input % 32 / GROUP * GROUP : input / GROUP * GROUP;
            factors[plane][half][r] = first == input ? load_factor(stage, 128 * number + input, r)
                                                     : factors[first / 32][first / 16 % 2][r];
        }
    }

    __device__ void unpack(unsigned (&weights)[4], int plane, int half) const {
#pragma unroll
        for (int n = 0; n < 4; n++) {
            const unsigned word = codes[half][n], factor = factors[plane][half][n % 2];
            unsigned pair, scale;  // Each has two 16-bit values.
            if (FP4) {  // As in `quantized_matmul.py`, which has the reasons.
                const int low = 4 * (plane % 2);
                pair = word >> 8 * (plane / 2) & 0x000F000F << low;
                pair = BFLOAT ? pair * (0x1040 >> low) & 0x81C081C0
                              : (pair << (12 - low) | pair << (9 - low)) & 0x8E008E00;
                scale = __byte_perm(factor, 0, 0x4040 + 0x101 * plane);
                scale = BFLOAT ? scale * 16 + 0x70007000 : scale * 128;
            } else {
                unsigned zero;
                PAIRWISE(zero, "add", __byte_perm(factor, 0, 0x3232), BASE);
                asm("lop3.b32 %0, %1, 0x000F000F, %2, 0xEA;"
                    : "=r"(pair) : "r"(word >> 4 * plane), "n"(BASE));
                PAIRWISE(pair, "sub", pair, zero);
                scale = __byte_perm(factor, 0, 0x1010);
            }
            if (!SCALES_SUMS) PAIRWISE(pair, "mul", pair, scale);
            asm volatile("" : "+r"(pair));  // Otherwise this work may move inside a product.
            weights[n] = pair;
        }
    }
};

#if TOKENS <= 16
// For so few tokens the older, synchronous instruction is quicker.
__device__ void multiply_now(float* sums, const unsigned (&left)[4], const unsigned* right) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]));
}

__device__ void add_block(float (&sums)[TOKENS / 2], unsigned stage, int number) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned own = lane % 8 * LINE_BYTES + (lane / 8 ^ lane % 8) * 16;
    const Block block(stage, number);
    float by_half[2][TOKENS / 2] = {};  // so that a product needn't wait for the one before
#pragma unroll
    for (int plane = 0; plane < 4; plane++) {
        const unsigned at = stage + (2 * number + plane / 2) * SLAB_BYTES + (own ^ plane % 2 * 64);
        unsigned x[TOKENS / 8][4], weights[4];
#pragma unroll
        for (int t = 0; t < TOKENS / 8; t++) load_matrices(x[t], at + t * 8 * LINE_BYTES);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            block.unpack(weights, plane, half);
#pragma unroll
            for (int t = 0; t < TOKENS / 8; t++)
                multiply_now(by_half[half] + 4 * t, weights, x[t] + 2 * half);
        }
    }
#pragma unroll
    for (int n = 0; n < TOKENS / 2; n++) {
        const float scale = SCALES_SUMS ? widen(block.factors[0][0][n / 2 % 2]) : 1;
        sums[n] += (by_half[0][n] + by_half[1][n]) * scale;
    }
}

__device__ void sum_stages(float (&sums)[TOKENS / 2], Ring ring, int steps) {
#pragma unroll 1
    while (steps--) {
        const unsigned stage = ring.take();
#pragma unroll
        for (int number = 0; number < BLOCKS; number++) add_block(sums, stage, number);
        ring.release(32);
    }
}
#else
// A stage is one block. Four parts are unpacked while the last four are being multiplied.
__device__ void sum_stages(float (&sums)[TOKENS / 2], Ring ring, int steps) {
    static_assert(BLOCKS == 1);
    Ring behind = ring;
    __builtin_assume(steps > 0);
    pin(sums);
#pragma unroll 1
    for (int step = 0; step < steps; step++, ring.advance()) {
        const unsigned stage = ring.take();
        const Block block(stage, 0);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            unsigned weights[4][4];
#pragma unroll
            for (int plane = 0; plane < 4; plane++) block.unpack(weights[plane], plane, half);
            begin_product(sums);
#pragma unroll
            for (int plane = 0; plane < 4; plane++) {
                const int at = plane / 2 * SLAB_BYTES + plane % 2 * 64 + half * 32;
                multiply(sums, weights[plane], operand(stage, at), 1);
            }
            start_product();
            finish_product<1>(sums);
            if (half == 0 && step > 0) behind.release(32);
        }
    }
    finish_product<0>(sums);
}
#endif
#endif
