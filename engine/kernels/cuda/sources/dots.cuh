// A warp's products of a few float32 rows with rows of weights, which are read once, 16 bytes to a
// thread. They are bound by memory, so what matters is how many loads are in flight.
#include "quantized.cuh"

// A piece of a row as it is loaded, COUNT weights long. A thread loads AHEAD before it uses one.
template <int DTYPE> struct Piece {
    static constexpr int COUNT = DTYPE == FLOAT32 ? 4 : 8, AHEAD = 4;
    uint4 bits;

    // Streamed past the caches, in which x is then left alone.
    DEVICE void fetch(const Row& row, int index) { bits = __ldcs((const uint4*)row.data + index); }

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

    DEVICE void fetch(const Row& row, int index) { eight = eight_at(row, 8 * index, ENCODING); }

    DEVICE void widen(float (&values)[COUNT]) const {
#pragma unroll
        for (int n = 0; n < COUNT; ++n) values[n] = eight.weights[n];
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
    else if constexpr (ENCODING < FP8)
        dot_quantized_pair<ROWS, ENCODING + 1>(encoding, x, rows, depth, first, second, totals);
}

// DTYPE is that of the weights, and UINT8 if they are quantized.
template <int DTYPE, int ROWS>
DEVICE void dot_rows(
    int encoding, const float* x, int rows, int depth, Row first, Row second, float (&totals)[ROWS][2]
) {
    if constexpr (DTYPE == UINT8) dot_quantized_pair(encoding, x, rows, depth, first, second, totals);
    else dot_pair<Piece<DTYPE>>(x, rows, depth, first, second, totals);
}
