// Products with packed weights (gpu_ops/weight_layout.py) for a few tokens, and unpacking for many.
//
// Defined by the launcher:
//   BITS, FP4, FP8   the kind of code
//   BFLOAT           whether the model's 16-bit type is bfloat16
//   RUNS             how many of an item's runs share a scale: 1, 2 or 4
//   TOKENS           how many tokens a block multiplies
//
// A thread takes an *item*: four runs of eight inputs, from one or two 16-byte loads. A code that
// is masked in place reads as a tiny float, so unpacking is one instruction, and the powers of two
// are put right on the activations and on the sums.

#include "primitives.cuh"

constexpr int ROWS = 8;
constexpr int LOADS = BITS / 4;
constexpr int MOST_WARPS = 8;
constexpr float LIFT = 0x1p100f;  // on activations
// On sums. The codes are short by 2^126, 2^120 or 2^149.
constexpr float RESTORE = FP4 ? 0x1p26f : FP8 ? 0x1p20f : 0x1p49f;

struct __align__(16) Run { Half value[8]; };

#ifdef __CUDA_ARCH__
// CuPy compiles with subnormals flushed, and the codes are subnormal.
__device__ float exact_fma(float a, float b, float c) {
    asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
    return c;
}
#endif

__device__ float scale_of(unsigned factor, int run) {
    if (FP4) return __uint_as_float(((factor >> 8 * run & 255) + 98 * 8) << 20);
    return FP8 ? __uint_as_float(factor) : widen(factor);
}

__device__ float zero_of(unsigned factor) { return FP4 || FP8 ? 0 : widen(factor >> 16); }

// An FP4 word has a scale for each of an item's runs. A row has one or two words for a block.
__device__ unsigned fp4_factor(const unsigned* factors, int outputs, int group, int row, int item) {
    return factors[(item / 4 * outputs + row) * (32 / group) + item % 4 * 8 / group];
}

__device__ int first_input(int item, int run) {
    int block = item / 4 * 128, quarter = item % 4;
    if (BITS == 4) return block + 32 * run + 8 * quarter;
    return block + 64 * (run / 2) + 16 * quarter + 8 * (run % 2);
}

__device__ void load_item(Words* into, const Words* row, int item) {
#pragma unroll
    for (int n = 0; n < LOADS; n++) into[n] = stream(row + (item / 4 * LOADS + n) * 4 + item % 4);
}

// What `tiny_code` leaves a code multiplied by, for its place in the word.
__device__ float place_value(int run, int n) {
    return FP4 || FP8 ? 1 : BITS == 4 ? 1 << 4 * run : 1 << 8 * (n % 2);
}

__device__ float tiny_code(const Words* item, int run, int n) {
    if (FP4) {
        // Of two copies of the code, one gives the sign and the other the rest.
        unsigned code = item->word[n / 2] >> (16 * (n % 2) + 4 * run) & 15;
        return __uint_as_float(code * 0x10400000 & 0x81C00000);
    }
    if (BITS == 4) return __uint_as_float((item->word[n / 2] >> 16 * (n % 2)) & (15 << 4 * run));
    unsigned word = item[run / 2].word[run % 2 * 2 + n / 4];
    if (FP8) return __uint_as_float((int)(word << (24 - 8 * (n % 4))) >> 4 & 0x87F00000);
    return __uint_as_float((word >> 16 * (n % 4 / 2)) & (255 << 8 * (n % 2)));
}

// out = x * weights, with the norm before it and the gate or the residual after it fused in.
extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS) multiply(
    const Half* x, const Words* codes, const unsigned* factors, const float* output_scales,
    const Half* bias, const Half* gain, Half* out, float eps, int tokens, int outputs, int inputs,
    int group, int gated, int onto
) {
    const int items = (inputs + 127) / 128 * 4, teams = (tokens + TOKENS - 1) / TOKENS;
    const int first_token = blockIdx.x % teams * TOKENS;
    // Two sets of four rows: neighbours, or gate rows and their up rows.
    const int low = blockIdx.x / teams * (gated ? ROWS / 2 : ROWS);
    const int first_row[2] = {low, low + (gated ? outputs / 2 : ROWS / 2)};

    float sums[TOKENS][ROWS + 1] = {};  // the last is the sum of squares, for the norm
    for (int item = threadIdx.x; item < items; item += blockDim.x) {
        Words weights[ROWS][LOADS];
#pragma unroll
        for (int r = 0; r < ROWS; r++)
            load_item(
                weights[r], codes + (long long)(first_row[r / 4] + r % 4) * items * LOADS, item);
#pragma unroll
        for (int first_run = 0; first_run < 4; first_run += RUNS) {
            Words factor[2];
#pragma unroll
            for (int set = 0; set < 2; set++) {
                int at = first_input(item, first_run) / group * outputs + first_row[set];
                if (!FP4) factor[set] = *(const Words*)(factors + at);
#pragma unroll
                for (int r = 0; FP4 && r < 4; r++)
                    factor[set].word[r] =
                        fp4_factor(factors, outputs, group, first_row[set] + r, item);
            }
            if (first_run == 0) await_inputs();
            float dots[TOKENS][ROWS] = {}, totals[TOKENS] = {};
#pragma unroll
            for (int run = first_run; run < first_run + RUNS; run++) {
                const int at = first_input(item, run);
                Run gains = {}, values[TOKENS] = {};
                if (at < inputs) {
                    if (gain) gains = *(const Run*)(gain + at);
#pragma unroll
                    for (int t = 0; t < TOKENS; t++)
                        values[t] =
                            *(const Run*)(x + min(first_token + t, tokens - 1) * inputs + at);
                }
#pragma unroll
                for (int n = 0; n < 8; n++) {
#pragma unroll
                    for (int t = 0; t < TOKENS; t++) {
                        float value = widen(values[t].value[n]);
                        if (gain) {
                            sums[t][ROWS] += value * value;
                            value *= widen(gains.value[n]);
                        }
                        totals[t] += value;
                        value *= LIFT / place_value(run, n);
#pragma unroll
                        for (int r = 0; r < ROWS; r++)
                            dots[t][r] =
                                exact_fma(tiny_code(weights[r], run, n), value, dots[t][r]);
                    }
                }
            }
#pragma unroll
            for (int t = 0; t < TOKENS; t++) {
#pragma unroll
                for (int r = 0; r < ROWS; r++) {
                    float dot = dots[t][r] * RESTORE;
                    if (!FP4 && !FP8) dot -= zero_of(factor[r / 4].word[r % 4]) * totals[t];
                    sums[t][r] += dot * scale_of(factor[r / 4].word[r % 4], first_run);
                }
            }
        }
    }

    __shared__ float by_warp[MOST_WARPS][TOKENS][ROWS + 1];
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
#pragma unroll
        for (int r = 0; r <= ROWS; r++) {
#pragma unroll
            for (int gap = 16; gap; gap /= 2) sums[t][r] += __shfl_xor_sync(~0u, sums[t][r], gap);
            if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32][t][r] = sums[t][r];
        }
    }
    __syncthreads();  // thread 0 has an item, so all that follows is after `await_inputs`

    const int t = threadIdx.x / ROWS, r = threadIdx.x % ROWS;
    if (t >= TOKENS || first_token + t >= tokens || (gated && r >= ROWS / 2)) return;
    auto total = [&](int row) {
        float sum = 0;
        for (int warp = 0; warp < blockDim.x / 32; warp++) sum += by_warp[warp][t][row];
        return sum;
    };
    const float factor = gain ? rsqrtf(total(ROWS) / inputs + eps) : 1;
    auto finished = [&](float sum, int row) {
        return sum * factor * (FP4 ? output_scales[row] : 1) + (bias ? widen(bias[row]) : 0);
    };
    float result = finished(total(r), low + r);
    if (gated) result *= finished(total(r + ROWS / 2), first_row[1] + r) / (1 + expf(-result));
    Half* target = out + (first_token + t) * (gated ? outputs / 2 : outputs) + low + r;
    *target = narrow(onto ? result + widen(*target) : result);
}

// The weights as a 16-bit matrix. A block takes one row.
extern "C" __global__ void dequantize(
    const Words* codes, const unsigned* factors, const float* output_scales, Half* out,
    int outputs, int inputs, int group
) {
    const int items = (inputs + 127) / 128 * 4;
    const long long row = blockIdx.x;
    await_inputs();
    for (int item = threadIdx.x; item < items; item += blockDim.x) {
        Words weights[LOADS];
        load_item(weights, codes + row * items * LOADS, item);
#pragma unroll
        for (int run = 0; run < 4; run++) {
            const int at = first_input(item, run);
            const unsigned factor = FP4 ? fp4_factor(factors, outputs, group, row, item)
                                        : factors[at / group * outputs + row];
            const float scale = scale_of(factor, run) * (FP4 ? output_scales[row] : 1);
            const float zero = zero_of(factor);
            Run values;
#pragma unroll
            for (int n = 0; n < 8; n++) {
                float code = exact_fma(tiny_code(weights, run, n), LIFT / place_value(run, n), 0);
                values.value[n] = narrow((code * RESTORE - zero) * scale);
            }
            if (at < inputs) *(Run*)(out + row * inputs + at) = values;
        }
    }
}
