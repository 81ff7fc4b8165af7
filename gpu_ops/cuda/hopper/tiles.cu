// The work list of `attention/worklist.py` on Hopper's asynchronous tensor cores.
//
// The launcher defines these, and puts `tile_stages.cu` before this file:
//   BFLOAT            whether the 16-bit type is bfloat16
//   SIZE, VALUE_SIZE  64, 128, 256 or 512 for both; or a latent's 576, and its first 512
//   SCALE             log2(e) / sqrt(SIZE), since scores are in base 2
//   GROUPS, GROUP     the groups of query heads that each get programs, and the heads in each
//   SLICES            how many of those groups read one KV head
//   KEYS, STAGES      the keys in a stage, and the stages for keys and for values
//   BLOCK             tokens in a block of the pool: a multiple of PAGE
//   WINDOW            how many keys a query sees, or 0 for all
//   SINKS             whether each head has a logit that joins the softmax's denominator
//
// Two warps copy pages of keys and of values to shared memory. Two teams of four warps each hold
// 64 rows of queries, and take turns: one multiplies while the other exponentiates.
// A thread has two rows, eight apart, and of each it has two neighbours in every eight columns.
//
// The sums of 512 columns don't fit in one team's registers. So for those *wide* values both teams
// take the same 64 rows and work out the same scores, and each sums half of the columns.

constexpr int RECORD = 8;
constexpr bool WIDE = VALUE_SIZE == 512, LATENT = VALUE_SIZE < SIZE;
constexpr float NONE = -1e30f;  // a finite stand-in for -inf, so that empty rows make no NaN
constexpr float SLACK = 4;      // how far a score may pass its row's peak without a rescaling
constexpr float LOG2_E = 1.44269504f;
constexpr int MANY_TILES = 64;

// Named barriers.
constexpr int TURN = 1, OWN_TEAM = 3, BOTH_TEAMS = 5;

__device__ void pass_turn(int team) {
    asm volatile("bar.arrive %0, %1;" :: "r"(TURN + 1 - team), "n"(2 * TEAM) : "memory");
}

__device__ unsigned pack(float low, float high) {
    unsigned both;
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

__device__ float power_of_2(float x) {
    asm volatile("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// A tile, or a span, which is then a tile of one token.
struct Tile {
    int group, first, count, slot, position, begin, end, cut;

    __device__ Tile(const int* records, int record_count, int item, bool is_span) {
        // With many tiles, all processors work on one head at a time, whose keys then stay in L2.
        const bool by_head = record_count >= MANY_TILES && !is_span;
        const int* record = records + (by_head ? item % record_count : item / GROUPS) * RECORD;
        group = by_head ? item / record_count : item % GROUPS;
        first = record[0];
        if (is_span) {  // Its `cut` is the partial that it writes.
            count = 1, slot = record[1], begin = record[2], end = record[3], cut = record[4];
            position = end - 1;
        } else {
            count = record[1], slot = record[2], position = record[3];
            begin = record[4], end = record[5], cut = record[6];
        }
        // A cut that lies wholly behind the window keeps its last page, all of which is masked.
        if (WINDOW) begin = min(max(begin, position + 1 - WINDOW), end - 1) / PAGE * PAGE;
    }
};

// The online softmax of a thread's two rows.
struct Softmax {
    float peak[2] = {NONE, NONE}, weight[2] = {}, decay[2];

    // Turn scores into shares. True if the sums so far have to be multiplied by `decay`.
    __device__ bool absorb(float (&scores)[KEYS / 2]) {
        float highest[2];
#pragma unroll
        for (int r = 0; r < 2; r++) {
            float top = scores[2 * r];
#pragma unroll
            for (int n = 1; n < KEYS / 4; n++)
                top = fmaxf(top, scores[n / 2 * 4 + 2 * r + n % 2]);
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
            highest[r] = fmaxf(top, __shfl_xor_sync(~0u, top, 2)) * SCALE;
        }
        const bool rose =
            __any_sync(~0u, highest[0] > peak[0] + SLACK || highest[1] > peak[1] + SLACK);
#pragma unroll
        for (int r = 0; r < 2; r++) {
            const float raised = rose ? fmaxf(peak[r], highest[r]) : peak[r];
            decay[r] = power_of_2(peak[r] - raised);
            peak[r] = raised, weight[r] *= decay[r];
        }
#pragma unroll
        for (int n = 0; n < KEYS / 2; n++) {
            scores[n] = power_of_2(scores[n] * SCALE - peak[n / 2 % 2]);
            weight[n / 2 % 2] += scores[n];
        }
        return rose;
    }
};

// Hide the keys, from `start` on, that the thread's two tokens don't see.
__device__ void mask(
    float (&scores)[KEYS / 2], const Tile& tile, const int (&token)[2], int start
) {
    start += threadIdx.x % 4 * 2;
#pragma unroll
    for (int n = 0; n < KEYS / 2; n++) {
        const int position = tile.position + token[n / 2 % 2], column = n / 4 * 8 + n % 2;
        const bool ahead = column > min(position, tile.end - 1) - start;
        const bool behind = WINDOW && column <= position - WINDOW - start;
        if (ahead || behind) scores[n] = __int_as_float(0xFF800000);
    }
}

// Unused entries may hold NaN, which a share of 0 wouldn't cancel.
__device__ void clear_values(unsigned columns, int used, int team) {
    for (int at = used * LINE_BYTES + threadIdx.x % TEAM * 16; at < SLAB_BYTES; at += TEAM * 16)
        for (int slab = 0; slab < TEAM_COLUMNS / SLAB; slab++)
            asm volatile("st.shared.v4.u32 [%0], {0, 0, 0, 0};"
                         :: "r"(columns + slab * SLAB_BYTES + at) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    meet(OWN_TEAM + team, TEAM);
}

__device__ void attend(
    float (&total)[PRODUCTS][SUMS], Softmax& softmax, const Queries& q, const Tile& tile,
    const int (&token)[2], int team, Ring& keys, Ring& values
) {
    float scores[KEYS / 2];
    unsigned shares[KEYS / 4];
    auto absorb = [&](int start) {
        const bool all_see_all = start + KEYS <= min(tile.position + 1, tile.end)
            && !(WINDOW && start < tile.position + tile.count - WINDOW);
        if (!all_see_all) mask(scores, tile, token, start);
        return softmax.absorb(scores);
    };
    auto narrow = [&] {
#pragma unroll
        for (int n = 0; n < KEYS / 4; n++) shares[n] = pack(scores[2 * n], scores[2 * n + 1]);
    };
    auto rescale = [&] {
#pragma unroll
        for (int n = 0; n < SUMS * PRODUCTS; n++)
            total[n / SUMS][n % SUMS] *= softmax.decay[n / 2 % 2];
    };

    if (WIDE) {
        // Shared memory has no room for a stage to wait for the next one's scores.
        for (int start = tile.begin; start < tile.end; start += KEYS) {
            start_scores(scores, q, keys.take());
            finish_product<0>(scores);
            if (!LATENT) keys.release();
            if (absorb(start)) rescale();
            narrow();
            Ring& ring = LATENT ? keys : values;
            const unsigned columns = ring.take() + team * TEAM_COLUMNS / SLAB * SLAB_BYTES;
            if (tile.end - start < KEYS) clear_values(columns, tile.end - start, team);
            start_sums(total, shares, columns);
            finish_product<0>(total);
            ring.release();
        }
        return;
    }
    int start = tile.begin;
    start_scores(scores, q, keys.take());
    finish_product<0>(scores);
    keys.release();
    absorb(start);
    narrow();
    // Each turn's softmax runs beside the product of the turn before with its values.
    while (start + KEYS < tile.end) {
        start += KEYS;
        const unsigned stage = keys.take();
        meet(TURN + team, 2 * TEAM);
        start_scores(scores, q, stage);
        start_sums(total, shares, values.take());
        pass_turn(team);
        finish_product<1>(scores);
        keys.release();
        const bool rose = absorb(start);
        // The branch keeps the assembler from moving the wait that follows ahead of the softmax.
        if (start + KEYS < tile.end) keys.take();
        finish_product<0>(total);
        values.release();
        narrow();
        if (rose) rescale();
    }
    const unsigned stage = values.take();
    if (tile.end - start < KEYS) clear_values(stage, tile.end - start, team);
    start_sums(total, shares, stage);
    finish_product<0>(total);
    values.release();
}

// Copy 64 rows to shared memory, with all the threads that will use them.
template <typename Source>
__device__ void stage_queries(unsigned memory, int team, Source source_of_row) {
    constexpr int THREADS = WIDE ? 2 * TEAM : TEAM, ROWS_AT_ONCE = THREADS / 8;
    const int barrier = WIDE ? BOTH_TEAMS : OWN_TEAM + team, piece = threadIdx.x % 8;
    meet(barrier, THREADS);  // All have finished with the last tile's queries.
#pragma unroll
    for (int first = 0; first < TEAM_ROWS; first += ROWS_AT_ONCE) {
        const int row = first + threadIdx.x % THREADS / 8;
        const unsigned* source = source_of_row(row) + 4 * piece;
        const unsigned target = memory + row * LINE_BYTES + (piece ^ row % 8) * 16;
#pragma unroll
        for (int slab = 0; slab < SLABS; slab++)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                         :: "r"(target + slab * QUERY_SLAB_BYTES), "l"(source + slab * SLAB / 2)
                         : "memory");
    }
    asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
    meet(barrier, THREADS);
}

extern "C" __global__ void __launch_bounds__(3 * TEAM, 1) tiles(
    const __grid_constant__ TensorMap key_pool, const __grid_constant__ TensorMap value_pool,
    const unsigned* queries, unsigned* out, const int* tables, const int* work,
    float2* partials, float* log_sums, const float* sinks,
    int query_stride, int table_stride, int takes_spans
) {
    constexpr int RINGS = LATENT ? 1 : 2, RING_BYTES = STAGES * STAGE_BYTES;
    constexpr int BARRIER_BYTES = 1024;  // which keeps the slabs after them aligned
    extern __shared__ unsigned char shared[];
    const unsigned barriers = (unsigned(__cvta_generic_to_shared(shared)) + 1023) & ~1023;
    const unsigned base = barriers + BARRIER_BYTES;
    Ring keys{{base, barriers}}, values{{base + RING_BYTES, barriers + 16 * STAGES}};
    if (threadIdx.x == 0) {
        keys.create(), values.create();
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }
    __syncthreads();
    // The work list was written before the step's first kernel, so reading it needn't wait.
    const bool spans = SIZE > 128 && takes_spans;
    const int* records = work + (1 + (spans ? 0 : work[0])) * RECORD;
    const int record_count = work[spans ? 0 : 1];
    const int team = __shfl_sync(~0u, threadIdx.x / TEAM, 0) - 1;
    // If the next kernel started early, its blocks would crowd onto the first free processors.
    asm volatile("griddepcontrol.wait;" ::: "memory");

    if (team < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
        const int page = threadIdx.x % 32 / PAGE_LANES;
        if (warp >= RINGS) return;
        Ring ring = warp ? values : keys;
        for (int item = blockIdx.x; item < record_count * GROUPS; item += gridDim.x) {
            const Tile tile(records, record_count, item, spans);
            const int* table = tables + (long long)tile.slot * table_stride;
#pragma unroll 1
            for (int start = tile.begin; start < tile.end; start += KEYS) {
                // Past the end, the last page repeats.
                const int at = min(start + page * PAGE, (tile.end - 1) / PAGE * PAGE);
                const int place = table[at / BLOCK] * BLOCK + at % BLOCK;
                ring.fill(warp ? value_pool : key_pool, tile.group / SLICES, place);
            }
        }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        if (team == 1 && !WIDE) pass_turn(team);
        const int* cut_rows = records + record_count * RECORD;
        const int warp = threadIdx.x % TEAM / 32, team_row = WIDE ? 0 : team * TEAM_ROWS;
        const int first_row = team_row + warp * 16 + threadIdx.x % 32 / 4;
        const int token[2] = {first_row / GROUP, (first_row + 8) / GROUP}, pair = threadIdx.x % 4;
        const int first_column = WIDE ? team * TEAM_COLUMNS : 0;
        Queries q;
        q.memory = base + RINGS * RING_BYTES + team_row * SIZE * 2;
        for (int item = blockIdx.x; item < record_count * GROUPS; item += gridDim.x) {
            const Tile tile(records, record_count, item, spans);
            auto head = [&](int row) { return tile.group * GROUP + row % GROUP; };
            auto query = [&](int row) {
                // Rows past the tile's tokens repeat its last one, and aren't stored.
                const int listed = tile.first + min(row / GROUP, tile.count - 1);
                const long long at = tile.cut < 0 || spans ? listed : cut_rows[2 * listed];
                return queries + (at * query_stride + head(row) * SIZE) / 2;
            };
            if (SIZE <= 128) {
#pragma unroll
                for (int r = 0; r < 2; r++) {
                    const unsigned* source = query(first_row + 8 * r) + pair;
#pragma unroll
                    for (int n = 0; n < SIZE / 8; n++) q.registers[2 * n + r] = source[4 * n];
                }
            } else {
                stage_queries(q.memory, team, [&](int row) { return query(team_row + row); });
            }
            float total[PRODUCTS][SUMS] = {};
            Softmax softmax;
            // A sink is a first key whose value is zero, in the range with the rows' own tokens.
            if (SINKS && tile.end > tile.position) {
#pragma unroll
                for (int r = 0; r < 2; r++) {
                    softmax.peak[r] = sinks[head(first_row + 8 * r)] * LOG2_E;
                    softmax.weight[r] = pair == 0;
                }
            }
            attend(total, softmax, q, tile, token, team, keys, values);
#pragma unroll
            for (int r = 0; r < 2; r++) {
                float weight = softmax.weight[r] + __shfl_xor_sync(~0u, softmax.weight[r], 1);
                weight = fmaxf(weight + __shfl_xor_sync(~0u, weight, 2), 1e-30f);
                if (token[r] >= tile.count) continue;
                long long row = tile.first + token[r];
                if (tile.cut >= 0) row = tile.cut + (spans ? 0 : cut_rows[2 * row + 1]);
                const long long at = row * GROUPS * GROUP + head(first_row + 8 * r);
                const long long first_pair = at * VALUE_SIZE / 2 + first_column / 2 + pair;
                const float share = __fdividef(1, weight);
#pragma unroll
                for (int n = 0; n < TEAM_COLUMNS / 8; n++) {
                    const float* sums = total[4 * n / SUMS] + 4 * n % SUMS + 2 * r;
                    const float2 two{sums[0] * share, sums[1] * share};
                    if (tile.cut < 0) out[first_pair + 4 * n] = pack(two.x, two.y);
                    else partials[first_pair + 4 * n] = two;
                }
                if (tile.cut >= 0 && pair == 0) log_sums[at] = softmax.peak[r] + __log2f(weight);
            }
        }
    }
}
