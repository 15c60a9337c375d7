// The general array ops. T is the type to compute in: float, double, i64 or u64.
#include "scalar.cuh"

template <typename T>
__global__ void map(
    i64 op, i64 operands, FIXED Extent extent, FIXED View out, FIXED View a, FIXED View b,
    FIXED View c
) {
    EACH(index, extent.count) {
        T x = load<T>(address(extent, a, index), a.dtype);
        T y = operands > 1 ? load<T>(address(extent, b, index), b.dtype) : 0;
        T z = operands > 2 ? load<T>(address(extent, c, index), c.dtype) : 0;
        store(address(extent, out, index), out.dtype, compute<T>(op, x, y, z));
    }
}

template <typename T> DEVICE T combine(int op, T a, T b) {
    if (op == ADD) return compute<T>(ADD, a, b);
    if (op == MULTIPLY) return compute<T>(MULTIPLY, a, b);
    return op == MAXIMUM ? maximum(a, b) : minimum(a, b);
}

// Fills `out` [parts, kept]. Each of its elements is the work of `lanes` threads: 1 or 32.
template <typename T>
__global__ void reduce(
    i64 op, FIXED Extent kept, FIXED View x, FIXED Extent reduced, FIXED View along, i64 lanes,
    i64 parts, Flat out
) {
    EACH(thread, parts * kept.count * lanes) {
        i64 result = thread / lanes, lane = thread % lanes, part = result / kept.count;
        const char* line = address(kept, x, result % kept.count);
        T total = op == ADD ? 0 : op == MULTIPLY ? 1 : load<T>(line, x.dtype);
        for (i64 index = part * lanes + lane; index < reduced.count; index += parts * lanes)
            total = combine(op, total, load<T>(line + offset_of(reduced, along, index), x.dtype));
        for (int distance = lanes / 2; distance; distance /= 2)
            total = combine(op, total, __shfl_xor_sync(ALL_LANES, total, distance));
        if (lane == 0) out.set(result, total);
    }
}

// Running totals of `x` [lines, length], a warp to each chunk of a line. With no `out` it writes
// each chunk's sum to `totals` [lines, chunks]; with one, it reads their running totals there.
template <typename T>
__global__ void scan(Flat x, Flat out, T* totals, i64 lines, i64 length, i64 chunk_length) {
    i64 chunks = (length + chunk_length - 1) / chunk_length;
    EACH(thread, lines * chunks * 32) {
        i64 chunk = thread / 32, line = chunk / chunks * length;
        i64 start = chunk % chunks * chunk_length, stop = smaller(start + chunk_length, length);
        T carry = out.data && start ? totals[chunk - 1] : 0;
        for (; start < stop; start += 32) {
            i64 index = start + LANE;
            T value = index < stop ? x.get<T>(line + index) : 0;
            for (int distance = 1; distance < 32; distance *= 2) {
                T before = __shfl_up_sync(ALL_LANES, value, distance);
                if (LANE >= distance) value = compute<T>(ADD, before, value);
            }
            value = compute<T>(ADD, carry, value);
            if (out.data && index < stop) out.set(line + index, value);
            carry = __shfl_sync(ALL_LANES, value, 31);
        }
        if (!out.data && LANE == 0) totals[chunk] = carry;
    }
}

template <typename T> DEVICE bool sorts_before(T a, T b) { return a < b || (a == a && b != b); }

// One pass of a stable merge sort of each line's positions: `from` is in sorted runs of `run`, and
// each position finds its place by a search in the neighbouring run.
template <typename T>
__global__ void merge_runs(Flat keys, const i64* from, i64* to, i64 lines, i64 length, i64 run) {
    EACH(index, lines * length) {
        i64 place = index % length, line = index - place, pair = place - place % (2 * run);
        bool is_second = place - pair >= run;
        i64 first = is_second ? pair : smaller(pair + run, length);
        i64 low = first, high = smaller(first + run, length);
        T key = keys.get<T>(line + from[index]);
        while (low < high) {
            i64 middle = (low + high) / 2;
            T other = keys.get<T>(line + from[line + middle]);
            bool is_ahead = is_second ? !sorts_before(key, other) : sorts_before(other, key);
            if (is_ahead) low = middle + 1;
            else high = middle;
        }
        to[index - (is_second ? run : 0) + low - first] = from[index];
    }
}

__global__ void gather(FIXED Extent extent, FIXED View out, FIXED View x, FIXED View byte_offsets) {
    EACH(index, extent.count) {
        i64 offset = *(const i64*)address(extent, byte_offsets, index);
        u64 bits = load<u64>(address(extent, x, index) + offset, x.dtype);
        store(address(extent, out, index), out.dtype, bits);
    }
}

// Sends row i of `values` [count, width] to row `rows[i]` of `out`. `order` sorts `rows`, and one
// thread takes all that go to one element, in their own order. So sums need no atomics, and are
// the same in every run.
template <typename T>
__global__ void scatter(
    Flat out, Flat values, const i64* rows, const i64* order, i64 count, i64 width, i64 adds
) {
    EACH(index, count * width) {
        i64 place = index / width, column = index % width, row = rows[order[place]];
        if (place && rows[order[place - 1]] == row) continue;
        T total = out.get<T>(row * width + column);
        for (; place < count && rows[order[place]] == row; ++place) {
            T value = values.get<T>(order[place] * width + column);
            total = adds ? compute<T>(ADD, total, value) : value;
        }
        out.set(row * width + column, total);
    }
}

// The positions at which a running count of true elements goes up.
__global__ void compact(const i64* counts, i64* positions, i64 length) {
    EACH(index, length) {
        if (counts[index] != (index ? counts[index - 1] : 0)) positions[counts[index] - 1] = index;
    }
}

// Products of integers, which cuBLAS lacks. `a` and `b` give the start of each element's terms.
__global__ void whole_product(
    FIXED Extent extent, FIXED View out, FIXED View a, FIXED View b, i64 depth, i64 a_stride,
    i64 b_stride
) {
    EACH(index, extent.count) {
        const char *row = address(extent, a, index), *column = address(extent, b, index);
        u64 total = 0;
        for (i64 k = 0; k < depth; ++k)
            total += load<u64>(row + k * a_stride, a.dtype) * load<u64>(column + k * b_stride, b.dtype);
        store(address(extent, out, index), out.dtype, total);
    }
}
