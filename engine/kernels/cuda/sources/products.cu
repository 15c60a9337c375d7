// Products of a few float32 rows with a matrix of weights, which is read once, 16 bytes to a
// thread. They are bound by memory, so what matters is how many loads are in flight.
#include "activations.cuh"
#include "quantized.cuh"

typedef const unsigned char* Row;  // of a matrix

// A piece of a row as it is loaded, COUNT weights long. A thread loads AHEAD before it uses one.
template <int DTYPE> struct Piece {
    static constexpr int COUNT = DTYPE == FLOAT32 ? 4 : 8, AHEAD = 4;
    uint4 bits;

    // Streamed past the caches, in which x is then left alone.
    DEVICE void fetch(Row row, int index) { bits = __ldcs((const uint4*)row + index); }

    DEVICE void widen(float (&values)[COUNT]) const {
        const unsigned words[4] = {bits.x, bits.y, bits.z, bits.w};
#pragma unroll
        for (int n = 0; n < 4; ++n) {
            if constexpr (DTYPE == FLOAT32) {
                values[n] = __uint_as_float(words[n]);
            } else if constexpr (DTYPE == BFLOAT16) {
                values[2 * n] = from_bfloat(words[n]);
                values[2 * n + 1] = __uint_as_float(words[n] & 0xffff0000u);
            } else {
                values[2 * n] = from_half(words[n]);
                values[2 * n + 1] = from_half(words[n] >> 16);
            }
        }
    }
};

template <int ENCODING> struct QuantizedPiece {
    static constexpr int COUNT = 8, AHEAD = 1;
    Eight eight;

    DEVICE void fetch(Row row, int index) { eight = eight_at(row, 8 * index, ENCODING); }

    DEVICE void widen(float (&values)[COUNT]) const {
#pragma unroll
        for (int n = 0; n < COUNT; ++n) values[n] = eight.weight(n);
    }
};

// out = scale * x @ weight + bias + addend. `addend` may be `out`.
struct Projection {
    const unsigned char* weight;
    i64 row_bytes, encoding;
    float* out;
    const float* addend;
    Floats bias;
    i64 columns;
    double scale;

    DEVICE Row row(i64 index) const { return weight + index * row_bytes; }

    DEVICE float finish(float total, i64 row, i64 column) const {
        total *= (float)scale;
        if (bias.data) total += bias.get<float>(column);
        if (addend) total += addend[row * columns + column];
        return out[row * columns + column] = total;
    }
};

DEVICE float dot(float4 x, const float* weights, float total) {
    return total + x.x * weights[0] + x.y * weights[1] + x.z * weights[2] + x.w * weights[3];
}

// One warp's products of two rows of weights with up to ROWS rows of x, which both share.
template <typename Part, int ROWS>
DEVICE void dot_pair(
    const float* x, int rows, int depth, Row first, Row second, float (&totals)[ROWS][2]
) {
    constexpr int COUNT = Part::COUNT, AHEAD = Part::AHEAD;
    const int length = depth / COUNT;
#pragma unroll 1
    for (int start = LANE; start < length; start += 32 * AHEAD) {
        Part pieces[AHEAD][2] = {};
#pragma unroll
        for (int n = 0; n < AHEAD; ++n) {
            if (start + 32 * n >= length) continue;
            pieces[n][0].fetch(first, start + 32 * n);
            pieces[n][1].fetch(second, start + 32 * n);
        }
#pragma unroll
        for (int n = 0; n < AHEAD; ++n) {
            if (start + 32 * n >= length) continue;
            float weights[2][COUNT];
            pieces[n][0].widen(weights[0]);
            pieces[n][1].widen(weights[1]);
#pragma unroll
            for (int row = 0; row < ROWS; ++row) {
                const float* from = x + (i64)smaller(row, rows - 1) * depth + (start + 32 * n) * COUNT;
#pragma unroll
                for (int k = 0; k < COUNT; k += 4) {
                    float4 four = __ldg((const float4*)(from + k));
                    totals[row][0] = dot(four, weights[0] + k, totals[row][0]);
                    totals[row][1] = dot(four, weights[1] + k, totals[row][1]);
                }
            }
        }
    }
}

// The encoding is chosen outside the loop, which then needs half the registers.
template <int ROWS, int ENCODING = 0>
DEVICE void dot_quantized_pair(
    int encoding, const float* x, int rows, int depth, Row first, Row second, float (&totals)[ROWS][2]
) {
    if (encoding == ENCODING) dot_pair<QuantizedPiece<ENCODING>>(x, rows, depth, first, second, totals);
    else if constexpr (ENCODING < Q6_K)
        dot_quantized_pair<ROWS, ENCODING + 1>(encoding, x, rows, depth, first, second, totals);
}

// Up to three projections of one input, with weights [columns, depth]; a warp takes two columns.
// With `gated`, it takes one column each of `a` and `b`, and writes activation(a) * b there too.
// Blocks that share weights are neighbours in the grid, so that all but one find them cached.
template <int DTYPE, int ROWS>
__global__ void __launch_bounds__(128) matvec(
    const float* x, i64 rows, i64 depth, Projection a, Projection b, Projection c, float* gated,
    i64 kind
) {
    const unsigned tiles = (rows + ROWS - 1) / ROWS;
    const int first_row = blockIdx.x % tiles * ROWS;
    int column = blockIdx.x / tiles * 4 + WARP;
    if (!gated) {
        column *= 2;
        if (column >= a.columns) column -= a.columns + a.columns % 2, a = b, b = c;
        if (column >= a.columns) column -= a.columns + a.columns % 2, a = b;
        b = a;
    }
    if (column >= a.columns) return;
    const int partner = gated || column + 1 == a.columns ? column : column + 1;
    float totals[ROWS][2] = {};
    x += first_row * depth;
    if constexpr (DTYPE == UINT8)
        dot_quantized_pair(a.encoding, x, rows - first_row, depth, a.row(column), b.row(partner), totals);
    else dot_pair<Piece<DTYPE>>(x, rows - first_row, depth, a.row(column), b.row(partner), totals);
    float first = 0, second = 0;
#pragma unroll
    for (int n = 0; n < ROWS; ++n) {
        float sums[2] = {warp_sum(totals[n][0]), warp_sum(totals[n][1])};
        if (LANE == n) first = sums[0], second = sums[1];
    }
    const int row = first_row + LANE;
    if (LANE >= ROWS || row >= rows) return;
    first = a.finish(first, row, column);
    if (gated || partner != column) second = b.finish(second, row, partner);
    if (gated) gated[row * a.columns + column] = first * gate_at(first, kind).value * second;
}

// The same for weights [depth, columns], as GPT-2 stores them. A block takes one row of x and 32
// bytes of each row of weights, which is the least that memory delivers.
template <int DTYPE>
__global__ void __launch_bounds__(256) vecmat(const float* x, i64 rows, i64 depth, Projection a) {
    constexpr int COUNT = Piece<DTYPE>::COUNT;
    __shared__ float of_warp[8][2 * COUNT];
    const i64 row = blockIdx.x % (unsigned)rows, strip = blockIdx.x / (unsigned)rows;
    const int index = 2 * strip + LANE % 2;
    float totals[COUNT] = {};
    if (index < a.columns / COUNT) {
#pragma unroll 6
        for (int k = threadIdx.x / 2; k < depth; k += 128) {
            float weights[COUNT], value = __ldg(x + row * depth + k);
            Piece<DTYPE> piece;
            piece.fetch(a.row(k), index);
            piece.widen(weights);
#pragma unroll
            for (int n = 0; n < COUNT; ++n) totals[n] += value * weights[n];
        }
    }
#pragma unroll
    for (int n = 0; n < COUNT; ++n) {
        for (int lanes = 16; lanes > 1; lanes /= 2)
            totals[n] += __shfl_xor_sync(ALL_LANES, totals[n], lanes);
        if (LANE < 2) of_warp[WARP][LANE * COUNT + n] = totals[n];
    }
    __syncthreads();
    const i64 column = strip * 2 * COUNT + threadIdx.x;
    if (threadIdx.x >= 2 * COUNT || column >= a.columns) return;
    float total = 0;
    for (int warp = 0; warp < 8; ++warp) total += of_warp[warp][threadIdx.x];
    a.finish(total, row, column);
}

// Fills `parts` [3, count] with bfloat16 numbers that add up to x exactly. Tensor cores can then
// multiply x by bfloat16 weights without rounding either.
__global__ void split_bfloat(const float* x, unsigned short* parts, i64 count) {
    EACH(index, count) {
        float rest = x[index];
        for (int part = 0; part < 3; ++part) {
            unsigned short bits = rest != rest ? 0x7fc0 : __float_as_uint(rest) >> 16;
            parts[part * count + index] = bits;
            rest = fabs(rest) < infinity() ? rest - from_bfloat(bits) : 0;
        }
    }
}

// Rows of a quantized table as float32: those that `ids` name, or all. A bad id gives NaN.
__global__ void dequantize(
    const unsigned char* table, i64 table_rows, i64 row_bytes, i64 encoding, Flat ids, float4* out,
    i64 rows, i64 width
) {
    EACH(index, rows * width / 8) {
        i64 row = index * 8 / width, id = ids.data ? ids.get<i64>(row) : row;
        Eight eight = {0, 0, 0, not_a_number()};
        if (0 <= id && id < table_rows)
            eight = eight_at(table + id * row_bytes, index * 8 - row * width, encoding);
        out[2 * index] = {eight.weight(0), eight.weight(1), eight.weight(2), eight.weight(3)};
        out[2 * index + 1] = {eight.weight(4), eight.weight(5), eight.weight(6), eight.weight(7)};
    }
}
