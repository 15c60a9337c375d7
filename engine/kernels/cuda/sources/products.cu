// Products of a few float32 rows with a matrix of weights, and what prepares those of many rows.
#include "activations.cuh"
#include "dots.cuh"

// out = scale * x @ weight + bias + addend. `addend` may be `out`.
struct Projection {
    Matrix weight;
    float* out;
    const float* addend;
    Floats bias;
    i64 columns;
    double scale;

    DEVICE float finish(float total, i64 row, i64 column) const {
        total *= (float)scale;
        if (bias.data) total += bias.get<float>(column);
        if (addend) total += addend[row * columns + column];
        return out[row * columns + column] = total;
    }
};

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
    const Row own = a.weight.row(column), other = b.weight.row(partner);
    dot_rows<DTYPE>(a.weight.encoding, x, rows - first_row, depth, own, other, totals);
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
            piece.fetch(a.weight.row(k), index);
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

// Rows of a quantized table as float32: those that `ids` name, or else those from `first` on.
// A bad id gives NaN.
__global__ void dequantize(Matrix table, i64 table_rows, Flat ids, i64 first, float* out, i64 rows) {
    const i64 eights = (table.width + 7) / 8;
    EACH(index, rows * eights) {
        const i64 row = index / eights, column = index % eights * 8;
        const i64 id = ids.data ? ids.get<i64>(row) : first + row;
        Eight eight = scaled(0, 0, 0, not_a_number());
        if (0 <= id && id < table_rows) eight = eight_at(table.row(id), column, table.encoding);
#pragma unroll
        for (int n = 0; n < 8; ++n)
            if (column + n < table.width) out[row * table.width + column + n] = eight.weights[n];
    }
}
