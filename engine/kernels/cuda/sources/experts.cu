// Mixtures of experts: choosing them, their products, and adding up their answers.
// A pair is one token's one choice. T is float or double.
#include "dots.cuh"

// A thread counts the values that come before its own. Ties go to the lower index, and NaN is first.
template <typename T> __global__ void top_k(Floats x, i64* out, i64 count, i64 width, i64 k) {
    EACH(index, count) {
        const i64 row = index / width, own = index % width;
        T mine = x.get<T>(index);
        if (mine != mine) mine = infinity();
        i64 rank = 0;
        for (i64 other = 0; other < width && rank < k; ++other) {
            T theirs = x.get<T>(row * width + other);
            if (theirs != theirs) theirs = infinity();
            rank += theirs > mine || (theirs == mine && other < own);
        }
        if (rank < k) out[row * k + rank] = own;
    }
}

// A warp to each token. A bad choice gives NaN.
template <typename T>
__global__ void route_shares(Floats logits, Flat choices, T* out, i64 experts, i64 k, i64 normalize) {
    const i64 token = blockIdx.x, terms = normalize ? k : experts;
    auto chosen = [&](i64 place) {
        i64 expert = choices.get<i64>(token * k + place);
        if (expert < 0) expert += experts;
        return 0 <= expert && expert < experts ? logits.get<T>(token * experts + expert) : not_a_number();
    };
    auto term = [&](i64 n) { return normalize ? chosen(n) : logits.get<T>(token * experts + n); };
    T peak = -infinity(), total = 0;
    for (i64 n = LANE; n < terms; n += 32) peak = larger(peak, term(n));
    peak = warp_max(peak);
    for (i64 n = LANE; n < terms; n += 32) total += exp(term(n) - peak);
    total = warp_sum(total);
    for (i64 place = LANE; place < k; place += 32)
        out[token * k + place] = exp(chosen(place) - peak) / total;
}

template <typename T>
__global__ void mix_experts(
    Floats answers, Floats shares, Floats addend, T* out, i64 count, i64 k, i64 width, double scale
) {
    EACH(index, count) {
        const i64 first = index / width * k, column = index % width;
        T total = 0;
        for (i64 pair = first; pair < first + k; ++pair)
            total += answers.get<T>(pair * width + column) * shares.get<T>(pair);
        out[index] = total * (T)scale + (addend.data ? addend.get<T>(index) : 0);
    }
}

struct Place { Bytes matrix; char* scales; };

// One product's operands. `share` neighbouring pairs read the same row of x.
struct Experts {
    Matrix layout;  // of each matrix
    const Place* places;
    const i64* choices;
    Floats bias;
    i64 count, pairs, share, depth, columns;

    DEVICE Matrix matrix(i64 expert) const {
        Matrix found = layout;
        found.data = places[expert].matrix, found.scales.data = places[expert].scales;
        return found;
    }
    template <typename T> DEVICE T bias_at(i64 expert, i64 column) const {
        return bias.data ? bias.get<T>(expert * columns + column) : 0;
    }
};

// For a decode step, with matrices [columns, depth]. A warp takes two columns for one pair.
// Grid: runs of eight columns, pairs.
template <int DTYPE>
__global__ void __launch_bounds__(128) expert_matvec(const float* x, Experts experts, float* out) {
    const i64 pair = blockIdx.y, expert = experts.choices[pair];
    const int column = (blockIdx.x * 4 + WARP) * 2;
    if (column >= experts.columns) return;
    const int partner = smaller<i64>(column + 1, experts.columns - 1);
    float first = 0, second = 0;
    if (0 <= expert && expert < experts.count) {
        const Matrix matrix = experts.matrix(expert);
        float totals[1][2] = {};
        x += pair / experts.share * experts.depth;
        dot_rows<DTYPE>(matrix.encoding, x, 1, experts.depth, matrix.row(column), matrix.row(partner), totals);
        first = warp_sum(totals[0][0]) + experts.bias_at<float>(expert, column);
        second = warp_sum(totals[0][1]) + experts.bias_at<float>(expert, partner);
    }
    if (LANE == 0) out[pair * experts.columns + column] = first;
    if (LANE == 1) out[pair * experts.columns + partner] = second;
}

// In `order`, which sorts the pairs by expert, the first that chose this expert or a later one.
DEVICE i64 first_pair(const Experts& experts, const i64* order, i64 expert) {
    i64 low = 0, high = experts.pairs;
    while (low < high) {
        const i64 middle = (low + high) / 2;
        if (experts.choices[order[middle]] < expert) low = middle + 1;
        else high = middle;
    }
    return low;
}

enum { TILE_PAIRS = 32, TILE_COLUMNS = 64, TILE_DEPTH = 32 };

// Fills a tile with the weights from `k` and `column` on, and with 0 past the matrix's edges.
template <typename T>
DEVICE void fill_weights(
    T (&tile)[TILE_DEPTH][TILE_COLUMNS + 1], const Experts& experts, const Matrix& matrix, int dtype,
    bool transposed, i64 k, i64 column
) {
    const int eights = (transposed ? TILE_DEPTH : TILE_COLUMNS) / 8;  // in a stored row of the tile
    const int item_bytes = dtype == FLOAT64 ? 8 : dtype == FLOAT32 ? 4 : 2;
    const i64 rows = transposed ? experts.columns : experts.depth;
#pragma unroll 1
    for (int index = threadIdx.x; index < TILE_DEPTH * TILE_COLUMNS / 8; index += 128) {
        const int down = index / eights, across = index % eights * 8;
        const i64 row = (transposed ? column : k) + down, first = (transposed ? k : column) + across;
        const bool exists = row < rows && first < matrix.width;
        const Floats floats = {{(char*)matrix.data + row * matrix.row_bytes, dtype, item_bytes}};
        Eight eight = {};
        if (exists && dtype == UINT8) eight = eight_at(matrix.row(row), first, matrix.encoding);
#pragma unroll
        for (int n = 0; n < 8; ++n) {
            T value = eight.weights[n];
            if (exists && dtype != UINT8 && first + n < matrix.width) value = floats.get<T>(first + n);
            (transposed ? tile[across + n][down] : tile[down][across + n]) = value;
        }
    }
}

// For any number of pairs, and matrices either way round. A thread has four pairs by four columns.
// Grid: tiles of columns, experts. Pairs that chose no expert are left as they are.
template <typename T>
__global__ void __launch_bounds__(128) expert_product(
    const T* x, Experts experts, const i64* order, T* out, i64 dtype, i64 transposed
) {
    __shared__ T inputs[TILE_PAIRS][TILE_DEPTH + 1], weights[TILE_DEPTH][TILE_COLUMNS + 1];
    const i64 expert = blockIdx.y, column = (i64)blockIdx.x * TILE_COLUMNS;
    const i64 stop = first_pair(experts, order, expert + 1);
    const Matrix matrix = experts.matrix(expert);
    const int own_pairs = threadIdx.x / 16 * 4, own_column = threadIdx.x % 16;
    for (i64 start = first_pair(experts, order, expert); start < stop; start += TILE_PAIRS) {
        T sums[4][4] = {};
        for (i64 k = 0; k < experts.depth; k += TILE_DEPTH) {
            __syncthreads();
            for (int row = WARP; row < TILE_PAIRS; row += 4) {
                const bool exists = start + row < stop && k + LANE < experts.depth;
                inputs[row][LANE] = exists ? x[order[start + row] / experts.share * experts.depth + k + LANE] : 0;
            }
            fill_weights(weights, experts, matrix, dtype, transposed, k, column);
            __syncthreads();
            if (start + own_pairs >= stop) continue;
#pragma unroll 4
            for (int step = 0; step < TILE_DEPTH; ++step) {
#pragma unroll
                for (int n = 0; n < 16; ++n)
                    sums[n / 4][n % 4] += inputs[own_pairs + n / 4][step] * weights[step][own_column + n % 4 * 16];
            }
        }
#pragma unroll
        for (int n = 0; n < 16; ++n) {
            const i64 place = start + own_pairs + n / 4, at = column + own_column + n % 4 * 16;
            if (place < stop && at < experts.columns)
                out[order[place] * experts.columns + at] = sums[n / 4][n % 4] + experts.bias_at<T>(expert, at);
        }
    }
}
