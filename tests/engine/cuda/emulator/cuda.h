// Enough of CUDA C++ for the engine's kernels to compile for the host. runtime.cpp runs them.

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static  // blocks run one after another

struct uint3 { unsigned x, y, z; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };

extern "C" {
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
void wait_for_block(int line);
unsigned long long exchange(unsigned mask, unsigned long long bits, int source_lane, int line);
void misaligned(void*, void*);
float from_half(unsigned short bits);
unsigned short to_half(float value);
// Defined here, so that the sanitizer's own library is not the one to be called.
__attribute__((visibility("hidden"))) void __ubsan_handle_type_mismatch_v1(void* what, void* where) {
    misaligned(what, where);
}
}

#define __syncthreads() wait_for_block(__LINE__)
#define __syncwarp() exchange(~0u, 0, 0, __LINE__)
#define __shfl_sync(mask, value, lane) shuffle(mask, value, (lane) % 32, __LINE__)
#define __shfl_xor_sync(mask, value, bits) shuffle(mask, value, threadIdx.x % 32 ^ (bits), __LINE__)
#define __shfl_up_sync(mask, value, by) shuffle(mask, value, int(threadIdx.x % 32) - (by), __LINE__)

template <typename T> T shuffle(unsigned mask, T value, int lane, int line) {
    union { unsigned long long bits; T value; } both = {0};
    both.value = value;
    both.bits = exchange(mask, both.bits, lane, line);
    return both.value;
}

template <typename T> T __ldg(const T* address) { return *address; }
#define __ldcs __ldg

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
    return (unsigned __int128)a * b >> 64;
}

#define UNARY(name) \
    static inline float name(float x) { return __builtin_##name##f(x); } \
    static inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name) \
    static inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
    static inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(rint) UNARY(sqrt) UNARY(exp) UNARY(expm1) UNARY(log)
UNARY(log1p) UNARY(log2) UNARY(log10) UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos)
UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh) UNARY(erf) BINARY(pow) BINARY(atan2) BINARY(fmod)

// A kernel as the stand-in for CuPy finds it: a way to call it, and its parameters' sizes, which
// are negative for doubles.
struct Exported { void (*call)(void** arguments); long count, sizes[128]; };

template <auto kernel> struct Export;
template <typename... Parameters, void (*kernel)(Parameters...)> struct Export<kernel> {
    template <unsigned long... N> static void call(void** arguments) {
        kernel(*(Parameters*)arguments[N]...);
    }
    static constexpr Exported value = {
        call<__integer_pack(sizeof...(Parameters))...>,
        sizeof...(Parameters),
        {(__is_same(Parameters, double) ? -1 : 1) * long(sizeof(Parameters))...},
    };
};
