// What every kernel shares. NVRTC compiles these sources, so they include no system header.
//
// Each argument of a kernel is a pointer, an i64, a double, or a struct of those. Dtypes are
// arguments too, which costs a branch that a whole grid takes alike, and keeps the set of kernels
// small enough to compile and check in full.

typedef long long i64;
typedef unsigned long long u64;

#define DEVICE __device__ __forceinline__
#define ALL_LANES 0xffffffffu
#define LANE ((int)(threadIdx.x % 32))
#define WARP ((int)(threadIdx.x / 32))
#define THREAD ((i64)blockIdx.x * blockDim.x + threadIdx.x)
#define THREADS ((i64)gridDim.x * blockDim.x)
#define EACH(index, count) for (i64 index = THREAD; index < (count); index += THREADS)

#ifdef __CUDACC__
DEVICE float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE unsigned short to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }
DEVICE float from_bfloat(unsigned bits) { return __uint_as_float(bits << 16); }

DEVICE unsigned short to_bfloat(float value) {
    unsigned bits = __float_as_uint(value);
    return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <typename T> DEVICE T smaller(T a, T b) { return b < a ? b : a; }
template <typename T> DEVICE T larger(T a, T b) { return b > a ? b : a; }

// A RAMP takes no memory: each element's value is its address. So it is a constant or a range.
enum DType {
    FLOAT32, BFLOAT16, FLOAT16, FLOAT64, BOOL, INT8, INT16, INT32, INT64,
    UINT8, UINT16, UINT32, UINT64, RAMP
};

template <typename T> DEVICE T load(const char* at, int dtype) {
    if (dtype == FLOAT32) return (T)*(const float*)at;
    switch (dtype) {
        case BFLOAT16: return (T)from_bfloat(*(const unsigned short*)at);
        case FLOAT16: return (T)from_half(*(const unsigned short*)at);
        case FLOAT64: return (T)*(const double*)at;
        case BOOL: return (T)(*at != 0);
        case INT8: return (T)*(const signed char*)at;
        case INT16: return (T)*(const short*)at;
        case INT32: return (T)*(const int*)at;
        case INT64: return (T)*(const i64*)at;
        case UINT8: return (T)*(const unsigned char*)at;
        case UINT16: return (T)*(const unsigned short*)at;
        case UINT32: return (T)*(const unsigned*)at;
        case UINT64: return (T)*(const u64*)at;
        default: return (T)(i64)at;
    }
}

template <typename T> DEVICE void store(char* at, int dtype, T value) {
    switch (dtype) {
        case FLOAT32: *(float*)at = (float)value; break;
        case BFLOAT16: *(unsigned short*)at = to_bfloat((float)value); break;
        case FLOAT16: *(unsigned short*)at = to_half((float)value); break;
        case FLOAT64: *(double*)at = (double)value; break;
        case BOOL: *at = value != 0; break;
        case INT8: case UINT8: *(unsigned char*)at = (unsigned char)(i64)value; break;
        case INT16: case UINT16: *(unsigned short*)at = (unsigned short)(i64)value; break;
        case INT32: case UINT32: *(unsigned*)at = (unsigned)(i64)value; break;
        case INT64: *(i64*)at = (i64)value; break;
        default: *(u64*)at = (u64)value;
    }
}

// A row-major array of any dtype. One that is left out has no data.
struct Flat {
    char* data;
    i64 dtype, item_bytes;

    template <typename T> DEVICE T get(i64 index) const {
        return load<T>(data + index * item_bytes, dtype);
    }
    template <typename T> DEVICE void set(i64 index, T value) const {
        store(data + index * item_bytes, dtype, value);
    }
};

// The same, of floats: its shorter choice leaves the compiler room to unroll.
struct Floats : Flat {
    template <typename T> DEVICE T get(i64 index) const {
        if (dtype == FLOAT32) return ((const float*)data)[index];
        if (dtype == FLOAT64) return (T)((const double*)data)[index];
        unsigned short bits = ((const unsigned short*)data)[index];
        return dtype == BFLOAT16 ? from_bfloat(bits) : from_half(bits);
    }
    template <typename T> DEVICE void set(i64 index, T value) const {
        if (dtype == FLOAT32) ((float*)data)[index] = (float)value;
        else if (dtype == FLOAT64) ((double*)data)[index] = value;
        else ((unsigned short*)data)[index] = dtype == BFLOAT16 ? to_bfloat(value) : to_half(value);
    }
};

// Strided arrays of one shape share an Extent. Axes are listed innermost first, strides in bytes.
enum { MAX_RANK = 8 };
struct Extent { i64 count, rank, sizes[MAX_RANK]; };
struct View { char* data; i64 dtype, strides[MAX_RANK]; };

// For such a parameter: otherwise every thread copies it to local memory, to index it.
#define FIXED const __grid_constant__

DEVICE i64 offset_of(const Extent& extent, const View& view, i64 index) {
    i64 offset = 0;
    int axis = 0;
#pragma unroll 1
    for (; axis + 1 < extent.rank; ++axis) {
        i64 outer = (u64)index / (u64)extent.sizes[axis];
        offset += (index - outer * extent.sizes[axis]) * view.strides[axis];
        index = outer;
    }
    return offset + index * view.strides[axis];
}

DEVICE char* address(const Extent& extent, const View& view, i64 index) {
    return (char*)((i64)view.data + offset_of(extent, view, index));
}

template <typename T> DEVICE T warp_sum(T value) {
    for (int lanes = 16; lanes; lanes /= 2) value += __shfl_xor_sync(ALL_LANES, value, lanes);
    return value;
}

template <typename T> DEVICE T warp_max(T value) {
    for (int lanes = 16; lanes; lanes /= 2)
        value = larger(value, __shfl_xor_sync(ALL_LANES, value, lanes));
    return value;
}
