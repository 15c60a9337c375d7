// Attention in float32 that never stores its scores. Heads have at most SIZE features.
// Queries, results and new keys and values are row-major [batch, tokens, heads x size].
#include "common.cuh"

struct Attention {
    i64 queries, keys, heads, group, size;  // `group` query heads share a key head
    i64 causal, window;
    double scale;
    i64 batch_stride, head_stride, token_stride;  // of the keys and values, in floats
    const i64* starts;  // with a cache, how many tokens each sequence has; `keys` is its capacity
    i64 ring;  // that capacity, if positions go round in it
    Floats sinks;

    // Sets `keys` for this block's sequence. False if its new tokens do not fit in the cache.
    DEVICE bool find_keys() {
        if (!starts) return true;
        i64 start = starts[blockIdx.z], capacity = keys;
        keys = start + queries;
        return 0 <= start && start <= (ring ? 0x7fffffff : capacity) - queries;
    }
    DEVICE i64 place_of(i64 key) const {
        return (ring ? (unsigned)key % (unsigned)ring : key) * token_stride;
    }
    DEVICE i64 new_offset(i64 key_head, i64 token) const {
        return ((blockIdx.z * queries + token) * (heads / group) + key_head) * size;
    }
    DEVICE i64 key_offset(i64 key_head) const {
        return blockIdx.z * batch_stride + key_head * head_stride;
    }
    DEVICE i64 query_offset(i64 head) const { return (blockIdx.z * queries * heads + head) * size; }
    DEVICE i64 statistic(i64 head, i64 query) const {
        return (blockIdx.z * heads + head) * queries + query;
    }
    DEVICE i64 first_key(i64 query) const {
        return window ? larger<i64>(0, keys - queries + query - window + 1) : 0;
    }
    DEVICE i64 key_stop(i64 query) const {
        return causal ? smaller(keys, keys - queries + query + 1) : keys;
    }
    DEVICE bool sees(i64 query, i64 key) const {
        return query < queries && first_key(query) <= key && key < key_stop(query);
    }
};

// A block of four warps owns 16 rows, of queries or of keys, and meets the other kind 32 at a
// time. In `scores` a lane stands for one of those 32; in `mix`, for every 32nd feature.
enum { OWN = 4, BLOCK_ROWS = 4 * OWN };

// Rows of one head, from `first` up to `stop`.
struct Rows {
    const float* data;
    i64 stride, first, stop, size;

    DEVICE const float* row(i64 index) const { return data + index * stride; }
};

// Keys or values of one head. Given `fresh` ones, those are the last, and the rest are cached.
struct Seen {
    const Attention& shape;
    const float *data, *fresh;
    i64 key_head, first, stop, size;

    DEVICE const float* row(i64 index) const {
        const i64 token = index - (shape.keys - shape.queries);
        if (fresh && token >= 0) return fresh + shape.new_offset(key_head, token);
        return data + shape.key_offset(key_head) + shape.place_of(index);
    }
};

template <int ROWS, int WIDTH> struct alignas(16) Tile {
    float at[ROWS][WIDTH + 4];  // padded, so that lanes on different rows use different banks

    template <typename Source> DEVICE void fill(const Source& rows, int from = 0) {
        __syncthreads();
#pragma unroll 8
        for (int index = threadIdx.x; index < ROWS * WIDTH; index += 128) {
            int row = index / WIDTH, feature = index % WIDTH;
            bool exists = rows.first + row < rows.stop && from + feature < rows.size;
            at[row][feature] = exists ? __ldg(rows.row(rows.first + row) + from + feature) : 0;
        }
        __syncthreads();
    }
};

// The other kind's rows come a slice at a time, if whole ones would not fit in shared memory.
template <int SIZE> constexpr int SLICE = SIZE <= 128 ? SIZE : 64;
template <int SIZE> using Other = Tile<32, SLICE<SIZE>>;

template <int SIZE, typename Source>
DEVICE void scores(
    const Tile<BLOCK_ROWS, SIZE>& own, Other<SIZE>& other, const Source& rows, float (&out)[OWN]
) {
#pragma unroll
    for (int row = 0; row < OWN; ++row) out[row] = 0;
#pragma unroll 1
    for (int from = 0; from < SIZE; from += SLICE<SIZE>) {
        other.fill(rows, from);
#pragma unroll 4
        for (int feature = 0; feature < SLICE<SIZE>; feature += 4) {
            float4 b = *(const float4*)&other.at[LANE][feature];
#pragma unroll
            for (int row = 0; row < OWN; ++row) {
                float4 a = *(const float4*)&own.at[WARP * OWN + row][from + feature];
                out[row] = out[row] + a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w;
            }
        }
    }
}

// `were_scored` says that `other` was last filled from the same rows.
template <int SIZE, typename Source>
DEVICE void mix(
    const float (&weights)[OWN], Other<SIZE>& other, const Source& rows, bool were_scored,
    float (&sums)[OWN][SIZE / 32]
) {
    __shared__ float4 shared[4][32];
    shared[WARP][LANE] = {weights[0], weights[1], weights[2], weights[3]};
    __syncwarp();
#pragma unroll
    for (int from = 0; from < SIZE; from += SLICE<SIZE>) {
        if (!were_scored || SLICE<SIZE> < SIZE) other.fill(rows, from);
#pragma unroll 4
        for (int source = 0; source < 32; ++source) {
            float4 weight = shared[WARP][source];
#pragma unroll
            for (int n = from / 32; n < (from + SLICE<SIZE>) / 32; ++n) {
                float value = other.at[source][LANE + 32 * n - from];
                sums[0][n] += weight.x * value, sums[1][n] += weight.y * value;
                sums[2][n] += weight.z * value, sums[3][n] += weight.w * value;
            }
        }
    }
    __syncwarp();
}

template <int SIZE>
DEVICE void write_rows(
    const float (&sums)[OWN][SIZE / 32], float* out, i64 stride, i64 first, i64 stop, int size
) {
#pragma unroll
    for (int row = 0; row < OWN; ++row) {
#pragma unroll
        for (int n = 0; n < SIZE / 32; ++n) {
            if (first + row < stop && LANE + 32 * n < size)
                out[(first + row) * stride + LANE + 32 * n] = sums[row][n];
        }
    }
}

// What to subtract from scores whose largest so far is `peak`.
DEVICE float shift_for(float peak) { return peak == -infinity() ? 0 : peak; }

// New keys and values, and the cache's. Without a cache, all are in `key` and `value`.
struct Cached { const float *new_key, *new_value; float *key, *value; };

// Grid: tiles of queries, heads, batch. `log_totals` [batch, heads, queries] may be left out.
template <int SIZE>
__global__ void __launch_bounds__(128) attend(
    Attention shape, const float* query, Cached cache, float* out, float* log_totals
) {
    __shared__ Tile<BLOCK_ROWS, SIZE> queries;
    __shared__ Other<SIZE> other;
    const bool fits = shape.find_keys();
    const i64 first = (i64)(gridDim.x - 1 - blockIdx.x) * BLOCK_ROWS;  // the longest work first
    const i64 mine = first + WARP * OWN, stride = shape.heads * shape.size;
    const i64 here = shape.query_offset(blockIdx.y), key_head = blockIdx.y / shape.group;
    const bool has_sink = fits && shape.sinks.data;
    const i64 stop = fits ? shape.key_stop(first + BLOCK_ROWS - 1) : 0;
    float peaks[OWN], totals[OWN] = {}, sums[OWN][SIZE / 32] = {}, weights[OWN];
#pragma unroll
    for (int row = 0; row < OWN; ++row) {
        peaks[row] = has_sink ? shape.sinks.get<float>(blockIdx.y) : -infinity();
        totals[row] = has_sink && LANE == 0;
    }

    queries.fill(Rows{query + here, stride, first, shape.queries, shape.size});
    for (i64 start = fits ? shape.first_key(first) : 0; start < stop; start += 32) {
        const Seen keys = {shape, cache.key, cache.new_key, key_head, start, stop, shape.size};
        const Seen values = {shape, cache.value, cache.new_value, key_head, start, stop, shape.size};
        scores(queries, other, keys, weights);
#pragma unroll
        for (int row = 0; row < OWN; ++row) {
            bool seen = shape.sees(mine + row, start + LANE);
            float score = seen ? weights[row] * (float)shape.scale : -infinity();
            float peak = larger(peaks[row], warp_max(score));
            float kept = exp(peaks[row] - shift_for(peak));
            peaks[row] = peak;
            weights[row] = exp(score - shift_for(peak));
            totals[row] = totals[row] * kept + weights[row];
#pragma unroll
            for (int n = 0; n < SIZE / 32; ++n) sums[row][n] *= kept;
        }
        mix<SIZE>(weights, other, values, false, sums);
    }
#pragma unroll
    for (int row = 0; row < OWN; ++row) {
        float total = warp_sum(totals[row]);  // 0 where tokens did not fit, which gives NaN
#pragma unroll
        for (int n = 0; n < SIZE / 32; ++n) sums[row][n] /= total;
        if (log_totals && LANE == 0 && mine + row < shape.queries)
            log_totals[shape.statistic(blockIdx.y, mine + row)] = peaks[row] + log(total);
    }
    write_rows<SIZE>(sums, out + here, stride, mine, shape.queries, shape.size);
}

// What both halves of the gradient read. `drifts` is each query's result times its upstream.
struct Forward { const float *query, *key, *value, *upstream, *log_totals, *drifts; };

// Grid: tiles of queries, heads, batch.
template <int SIZE>
__global__ void __launch_bounds__(128) query_gradient(Attention shape, Forward given, float* out) {
    __shared__ Tile<BLOCK_ROWS, SIZE> queries, upstreams;
    __shared__ Other<SIZE> other;
    const i64 first = (i64)(gridDim.x - 1 - blockIdx.x) * BLOCK_ROWS;
    const i64 mine = first + WARP * OWN, stride = shape.heads * shape.size;
    const i64 here = shape.query_offset(blockIdx.y), there = shape.key_offset(blockIdx.y / shape.group);
    const i64 stop = shape.key_stop(first + BLOCK_ROWS - 1);
    const float scale = shape.scale;
    float sums[OWN][SIZE / 32] = {}, weights[OWN], pulls[OWN];

    queries.fill(Rows{given.query + here, stride, first, shape.queries, shape.size});
    upstreams.fill(Rows{given.upstream + here, stride, first, shape.queries, shape.size});
    for (i64 start = shape.first_key(first); start < stop; start += 32) {
        const Rows keys = {given.key + there, shape.token_stride, start, stop, shape.size};
        const Rows values = {given.value + there, shape.token_stride, start, stop, shape.size};
        scores(upstreams, other, values, pulls);
        scores(queries, other, keys, weights);
#pragma unroll
        for (int row = 0; row < OWN; ++row) {
            i64 at = shape.statistic(blockIdx.y, mine + row);
            weights[row] = !shape.sees(mine + row, start + LANE) ? 0
                : exp(weights[row] * scale - given.log_totals[at]) * (pulls[row] - given.drifts[at]) * scale;
        }
        mix<SIZE>(weights, other, keys, true, sums);
    }
    write_rows<SIZE>(sums, out + here, stride, mine, shape.queries, shape.size);
}

// Grid: tiles of keys, key heads, batch. A block sums over its whole group, so needs no atomics.
template <int SIZE>
__global__ void __launch_bounds__(128) key_value_gradients(
    Attention shape, Forward given, float* by_key, float* by_value
) {
    __shared__ Tile<BLOCK_ROWS, SIZE> keys, values;
    __shared__ Other<SIZE> other;
    const i64 first = (i64)blockIdx.x * BLOCK_ROWS, mine = first + WARP * OWN;
    const i64 there = shape.key_offset(blockIdx.y), stride = shape.heads * shape.size;
    const i64 same_token = first - (shape.keys - shape.queries);  // as a query's number
    const i64 begin = shape.causal ? larger<i64>(0, same_token) : 0;
    const i64 stop = shape.window
        ? smaller(shape.queries, same_token + BLOCK_ROWS + shape.window - 1) : shape.queries;
    const float scale = shape.scale;
    float key_sums[OWN][SIZE / 32] = {}, value_sums[OWN][SIZE / 32] = {}, weights[OWN], pulls[OWN];

    keys.fill(Rows{given.key + there, shape.token_stride, first, shape.keys, shape.size});
    values.fill(Rows{given.value + there, shape.token_stride, first, shape.keys, shape.size});
    for (i64 head = blockIdx.y * shape.group; head < (blockIdx.y + 1) * shape.group; ++head) {
        const i64 here = shape.query_offset(head);
        for (i64 start = begin; start < stop; start += 32) {
            const i64 query = start + LANE, at = shape.statistic(head, smaller(query, stop - 1));
            const float log_total = given.log_totals[at], drift = given.drifts[at];
            const Rows queries = {given.query + here, stride, start, stop, shape.size};
            const Rows upstreams = {given.upstream + here, stride, start, stop, shape.size};
            scores(keys, other, queries, weights);
#pragma unroll
            for (int row = 0; row < OWN; ++row)
                weights[row] = shape.sees(query, mine + row) ? exp(weights[row] * scale - log_total) : 0;
            scores(values, other, upstreams, pulls);
            mix<SIZE>(weights, other, upstreams, true, value_sums);
#pragma unroll
            for (int row = 0; row < OWN; ++row) weights[row] *= (pulls[row] - drift) * scale;
            mix<SIZE>(weights, other, queries, false, key_sums);
        }
    }
    write_rows<SIZE>(key_sums, by_key + there, shape.token_stride, mine, shape.keys, shape.size);
    write_rows<SIZE>(value_sums, by_value + there, shape.token_stride, mine, shape.keys, shape.size);
}

DEVICE void append_token(const Attention& shape, const Cached& cache, i64 key_head, i64 token) {
    i64 from = shape.new_offset(key_head, token);
    i64 to = shape.key_offset(key_head) + shape.place_of(shape.keys - shape.queries + token);
    for (int feature = threadIdx.x; feature < shape.size; feature += blockDim.x) {
        cache.key[to + feature] = cache.new_key[from + feature];
        cache.value[to + feature] = cache.new_value[from + feature];
    }
}

// Grid: new tokens, key heads, batch. A ring keeps only the last of them.
__global__ void append(Attention shape, Cached cache) {
    if (shape.ring && blockIdx.x + shape.ring < shape.queries) return;
    if (shape.find_keys()) append_token(shape, cache, blockIdx.y, blockIdx.x);
}

// Attention to some of the keys: the values summed with weights exp(score - peak), and the sum
// of those weights.
template <int SIZE> struct Partial { float sums[SIZE], peak, total; };
struct Joined { float sum, peak, total; };

template <int SIZE> DEVICE Joined join(const Partial<SIZE>* parts, int count, int feature) {
    Joined joined = {0, -infinity(), 0};
#pragma unroll 8
    for (int n = 0; n < count; ++n) joined.peak = larger(joined.peak, parts[n].peak);
#pragma unroll 8
    for (int n = 0; n < count; ++n) {
        float weight = exp(parts[n].peak - shift_for(joined.peak));
        joined.sum += weight * parts[n].sums[feature], joined.total += weight * parts[n].total;
    }
    return joined;
}

// One new token. There are too few heads to fill a GPU, so each head's keys are dealt out to the
// eight warps of several blocks. Grid: those blocks, heads, batch. The new token is read from
// where it came, so that writing it to the cache needs no launch of its own.
template <int SIZE>
__global__ void __launch_bounds__(256) decode(
    Attention shape, const float* query, Cached cache, Partial<SIZE>* parts
) {
    constexpr int KEYS = 4, FEATURES = SIZE / 32;  // what a warp and a lane take at once
    __shared__ Partial<SIZE> of_warp[8];
    const bool fits = shape.find_keys();
    const unsigned group = shape.group, key_head = blockIdx.y / group;
    const i64 there = shape.key_offset(key_head), stop = fits ? shape.keys : 0;
    const i64 fresh = ((i64)blockIdx.z * (gridDim.y / group) + key_head) * shape.size;
    float wanted[FEATURES], sums[FEATURES] = {}, peak = -infinity(), total = 0;
#pragma unroll
    for (int n = 0; n < FEATURES; ++n) {
        int feature = LANE + 32 * n;
        wanted[n] = feature < shape.size ? query[shape.query_offset(blockIdx.y) + feature] : 0;
    }
    const i64 begin = (fits ? shape.first_key(0) : 0) + (WARP * gridDim.x + blockIdx.x) * KEYS;
    for (i64 start = begin; start < stop; start += gridDim.x * 8 * KEYS) {
        float keys[KEYS][FEATURES], values[KEYS][FEATURES], weights[KEYS], next_peak = peak;
#pragma unroll
        for (int k = 0; k < KEYS; ++k) {
            bool is_old = start + k < stop - 1;
            i64 at = there + shape.place_of(start + k);
            const float* key = is_old ? cache.key + at : cache.new_key + fresh;
            const float* value = is_old ? cache.value + at : cache.new_value + fresh;
#pragma unroll
            for (int n = 0; n < FEATURES; ++n) {
                int feature = LANE + 32 * n;
                keys[k][n] = feature < shape.size ? key[feature] : 0;
                values[k][n] = feature < shape.size ? value[feature] : 0;
            }
        }
#pragma unroll
        for (int k = 0; k < KEYS; ++k) {
            float score = 0;
#pragma unroll
            for (int n = 0; n < FEATURES; ++n) score += wanted[n] * keys[k][n];
            score = warp_sum(score) * (float)shape.scale;
            weights[k] = start + k < stop ? score : -infinity();
            next_peak = larger(next_peak, weights[k]);
        }
        const float kept = exp(peak - shift_for(next_peak));
        peak = next_peak, total *= kept;
#pragma unroll
        for (int n = 0; n < FEATURES; ++n) sums[n] *= kept;
#pragma unroll
        for (int k = 0; k < KEYS; ++k) {
            float weight = exp(weights[k] - shift_for(peak));
            total += weight;
#pragma unroll
            for (int n = 0; n < FEATURES; ++n) sums[n] += weight * values[k][n];
        }
    }
#pragma unroll
    for (int n = 0; n < FEATURES; ++n) of_warp[WARP].sums[LANE + 32 * n] = sums[n];
    if (LANE == 0) of_warp[WARP].peak = peak, of_warp[WARP].total = total;
    __syncthreads();
    if (threadIdx.x >= SIZE) return;
    Joined joined = join(of_warp, 8, threadIdx.x);
    Partial<SIZE>& part = parts[shape.statistic(blockIdx.y, 0) * gridDim.x + blockIdx.x];
    part.sums[threadIdx.x] = joined.sum;
    if (threadIdx.x == 0) part.peak = joined.peak, part.total = joined.total;
    if (fits && blockIdx.x == 0 && blockIdx.y % group == 0) append_token(shape, cache, key_head, 0);
}

// A block to each head of each sequence, and a thread to each feature.
template <int SIZE>
__global__ void finish_decode(Attention shape, const Partial<SIZE>* parts, i64 count, float* out) {
    if (threadIdx.x >= shape.size) return;
    Joined joined = join(parts + blockIdx.x * count, count, threadIdx.x);
    if (shape.sinks.data && joined.total > 0)
        joined.total += exp(shape.sinks.get<float>(blockIdx.x % shape.heads) - joined.peak);
    out[blockIdx.x * shape.size + threadIdx.x] = joined.sum / joined.total;
}
