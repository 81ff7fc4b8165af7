// The first half of the source of `tiles.cu`, which lists the constants: copying pages to
// stages in shared memory, and multiplying by them on the asynchronous tensor cores.

#include "hopper/pipeline.cuh"

constexpr int PAGE = 16;
// A stage of keys or values is slabs of 64 columns, each [KEYS, 128 bytes], swizzled.
constexpr int SLAB = 64, SLABS = SIZE / SLAB;
constexpr int SLAB_BYTES = KEYS * LINE_BYTES, STAGE_BYTES = SLABS * SLAB_BYTES;
constexpr int QUERY_SLAB_BYTES = TEAM_ROWS * LINE_BYTES;
constexpr int PAGES = KEYS / PAGE, PAGE_LANES = 32 / PAGES;  // A warp's lanes share out the pages.
// A team sums up to 256 columns of the values, up to 128 in a product, of which a thread has SUMS.
constexpr int TEAM_COLUMNS = VALUE_SIZE < 256 ? VALUE_SIZE : 256;
constexpr int PRODUCTS = (TEAM_COLUMNS + 127) / 128, SUMS = TEAM_COLUMNS / PRODUCTS / 2;

// Stages of keys or of values, which both teams read.
struct Ring : Stages<STAGE_BYTES, 2> {
    // By one warp. Each lane copies slabs of its page, which is at `place` in the pool.
    __device__ void fill(const TensorMap& pool, int kv_head, int place) {
        const int lane = threadIdx.x % 32, page = lane / PAGE_LANES;
        await_room();
        if (lane == 0) expect(STAGE_BYTES);
        __syncwarp();
#pragma unroll 1
        for (int slab = lane % PAGE_LANES; slab < SLABS && page < PAGES; slab += PAGE_LANES)
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1, {%2, %3}], [%4];"
                :: "r"(current() + slab * SLAB_BYTES + page * PAGE * LINE_BYTES), "l"(&pool),
                   "r"(kv_head * SIZE + slab * SLAB), "r"(place), "r"(filled()) : "memory");
        __syncwarp();
        advance();
    }
};

#define FOUR(d, n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3])
#define SIXTEEN(d, n) FOUR(d, n), FOUR(d, n + 4), FOUR(d, n + 8), FOUR(d, n + 12)
#define ALL_32(d) SIXTEEN(d, 0), SIXTEEN(d, 16)
#define ALL_40(d) ALL_32(d), FOUR(d, 32), FOUR(d, 36)
#define ALL_64(d) ALL_32(d), SIXTEEN(d, 32), SIXTEEN(d, 48)
#define FIRST_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21," \
                 "%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_40 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define FIRST_64 FIRST_40 ",%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56," \
                          "%57,%58,%59,%60,%61,%62,%63"
#define PRODUCT(columns, add) \
    "{ .reg .pred add; setp.ne.b32 add, " add ", 0;\n" \
    "wgmma.mma_async.sync.aligned.m64n" columns "k16.f32." TYPE "." TYPE

// Each `multiply` starts `sums = left * right`, or `+=`, over 16 of the inner dimension.
// The left operand is in registers or in shared memory.
template <bool VALUES>
__device__ void multiply(
    float (&sums)[64], const unsigned* left, unsigned long long right, int add
) {
    asm volatile(PRODUCT("128", "%69") " {" FIRST_64 "}, {%64,%65,%66,%67}, %68, add, 1, 1, %70; }"
                 : ALL_64(sums)
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(add),
                   "n"(int(VALUES)));
}

template <bool VALUES>
__device__ void multiply(
    float (&sums)[32], const unsigned* left, unsigned long long right, int add
) {
    asm volatile(PRODUCT("64", "%37") " {" FIRST_32 "}, {%32,%33,%34,%35}, %36, add, 1, 1, %38; }"
                 : ALL_32(sums)
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(add),
                   "n"(int(VALUES)));
}

__device__ void multiply(
    float (&sums)[40], unsigned long long left, unsigned long long right, int add
) {
    asm volatile(PRODUCT("80", "%42") " {" FIRST_40 "}, %40, %41, add, 1, 1, 0, 0; }"
                 : ALL_40(sums) : "l"(left), "l"(right), "r"(add));
}

__device__ void multiply(
    float (&sums)[32], unsigned long long left, unsigned long long right, int add
) {
    asm volatile(PRODUCT("64", "%34") " {" FIRST_32 "}, %32, %33, add, 1, 1, 0, 0; }"
                 : ALL_32(sums) : "l"(left), "l"(right), "r"(add));
}

// A team's 64 rows. Heads of up to 128 fit in its registers. Wider ones lie in slabs, as keys do.
struct Queries {
    unsigned registers[32], memory;
};

// Start `scores = queries * keys^T`.
__device__ void start_scores(float (&scores)[KEYS / 2], const Queries& q, unsigned stage) {
    begin_product(scores);
#pragma unroll
    for (int n = 0; n < SIZE / 16; n++) {
        const auto keys = operand(stage, n / 4 * SLAB_BYTES + n % 4 * 32);
#if SIZE <= 128
        multiply<false>(scores, q.registers + 4 * n, keys, n > 0);
#else
        const auto queries = operand(q.memory, n / 4 * QUERY_SLAB_BYTES + n % 4 * 32);
        multiply(scores, queries, keys, n > 0);
#endif
    }
    start_product();
}

// Start `total += shares * values`. `columns` is the team's first slab in the stage.
__device__ void start_sums(
    float (&total)[PRODUCTS][SUMS], const unsigned (&shares)[KEYS / 4], unsigned columns
) {
    begin_product(total);
#pragma unroll
    for (int n = 0; n < KEYS / 16; n++)
#pragma unroll
        for (int part = 0; part < PRODUCTS; part++) {
            const unsigned offset = 2 * part * SLAB_BYTES + n * 16 * LINE_BYTES;
            multiply<true>(total[part], shares + 4 * n, operand<SLAB_BYTES>(columns, offset), 1);
        }
    start_product();
}
