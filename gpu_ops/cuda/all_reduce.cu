// A one-shot all-reduce. Each rank writes its tensor into every rank's inbox, raises a flag there,
// waits for the flags in its own, and adds up what it was sent. All ranks add in rank order and in
// float32, so all get the same bits.
//
// Defined by the launcher:
//   RANKS            how many take part
//   CAPACITY         the most 16-byte packets in a tensor
//   BLOCKS, THREADS  the most blocks in a launch, and the threads of each
//   FLOAT, BFLOAT    whether the type is float32 or bfloat16; otherwise it is float16
//
// A packet belongs to the same block in every call, so a block only has to keep in step with the
// blocks of its own number on the other ranks. It can be at most one call ahead of them, since it
// needs their flags to finish a call. So the inbox has two halves, which calls use in turn, and no
// second wait is needed. The calls are counted in device memory, so that a graph can replay them.

#include "primitives.cuh"

#if FLOAT
typedef float Element;
#else
typedef Half Element;
#endif

constexpr int ELEMENTS = 16 / sizeof(Element);

struct __align__(16) Packet { Element element[ELEMENTS]; };

struct Inbox {
    Packet packets[2][RANKS][CAPACITY];
    unsigned last_call[BLOCKS][RANKS];  // the last call for which that rank's packets are all here
};

struct Inboxes { Inbox* of_rank[RANKS]; };

#ifdef __CUDA_ARCH__
// With the block's barriers, this pair makes one GPU's packets visible to another before its flag.
__device__ void store_release(unsigned* flag, unsigned value) {
    asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
}

__device__ unsigned load_acquire(unsigned* flag) {
    unsigned value;
    asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    return value;
}

__device__ unsigned long long nanoseconds() {
    unsigned long long time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
#endif

// Returns whether the flag reached `call`. With a patience of 0 it waits for ever.
__device__ bool await_flag(unsigned* flag, unsigned call, int patience_ms) {
    unsigned long long give_up = patience_ms ? nanoseconds() + patience_ms * 1000000ull : 0;
    while ((int)(load_acquire(flag) - call) < 0) {  // The difference is right when the count wraps.
        if (patience_ms && nanoseconds() > give_up) return false;
    }
    return true;
}

__device__ Packet add_up(const Packet (*by_rank)[CAPACITY], int index) {
    Packet parts[RANKS], total;
#pragma unroll
    for (int rank = 0; rank < RANKS; rank++) parts[rank] = by_rank[rank][index];
#pragma unroll
    for (int n = 0; n < ELEMENTS; n++) {
        float sum = 0;
#pragma unroll
        for (int rank = 0; rank < RANKS; rank++) {
            sum += FLOAT ? parts[rank].element[n] : widen(parts[rank].element[n]);
        }
        total.element[n] = FLOAT ? sum : narrow(sum);
    }
    return total;
}

extern "C" __global__ void __launch_bounds__(THREADS) all_reduce(
    Packet* tensor,
    int packets,
    Inboxes inboxes,
    int own_rank,
    unsigned* calls,  // [BLOCKS]: how many calls each block has finished
    int patience_ms,
    int* gave_up
) {
    await_inputs();
    const unsigned call = calls[blockIdx.x] + 1;
    const int first = blockIdx.x * THREADS + threadIdx.x;
    Inbox* own = inboxes.of_rank[own_rank];

    for (int index = first; index < packets; index += BLOCKS * THREADS) {
        const Packet packet = tensor[index];
#pragma unroll
        for (int rank = 0; rank < RANKS; rank++) {
            inboxes.of_rank[rank]->packets[call % 2][own_rank][index] = packet;
        }
    }
    __syncthreads();

    if (threadIdx.x < RANKS) {
        const int peer = threadIdx.x;
        store_release(&inboxes.of_rank[peer]->last_call[blockIdx.x][own_rank], call);
        if (!await_flag(&own->last_call[blockIdx.x][peer], call, patience_ms)) *gave_up = 1;
    }
    __syncthreads();

    for (int index = first; index < packets; index += BLOCKS * THREADS) {
        tensor[index] = add_up(own->packets[call % 2], index);
    }
    if (threadIdx.x == 0) calls[blockIdx.x] = call;
}
