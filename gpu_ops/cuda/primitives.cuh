// What several kernels share. BFLOAT says whether the 16-bit type is bfloat16 or float16.

typedef unsigned short Half;

struct __align__(16) Words { unsigned word[4]; };

#ifdef __CUDA_ARCH__
__device__ float widen(Half x) {
    float wide = __uint_as_float((unsigned)x << 16);
    if (!BFLOAT) asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
}

__device__ Half narrow(float x) {
    Half half;
#if BFLOAT
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(x));
#else
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
#endif
    return half;
}

__device__ Words stream(const Words* source) {
    Words w;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w.word[0]), "=r"(w.word[1]), "=r"(w.word[2]), "=r"(w.word[3])
                 : "l"(source));
    return w;
}

// From Hopper on, a kernel starts while the one before it ends. Its inputs are safe from here on.
__device__ void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
#endif
