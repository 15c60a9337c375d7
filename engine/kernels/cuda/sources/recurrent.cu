// Linear attention's convolution and delta rule. Sequences are row-major [batch, tokens, features].
// A state that is left out counts as zeros. T is float or double.
#include "scalar.cuh"

// The tokens of `state` [batch, taps - 1, channels], and then those of x.
struct History {
    Floats x, state;
    i64 tokens, channels, taps;

    DEVICE i64 in_state(i64 batch, i64 token, i64 channel) const {
        return (batch * (taps - 1) + token) * channels + channel;
    }
    template <typename T> DEVICE T get(i64 batch, i64 token, i64 channel) const {
        if (token >= taps - 1) return x.get<T>((batch * tokens + token - taps + 1) * channels + channel);
        return state.data ? state.get<T>(in_state(batch, token, channel)) : 0;
    }
};

template <typename T> __global__ void causal_conv(History history, Floats weight, T* out, i64 count) {
    EACH(index, count) {
        const i64 channel = index % history.channels, row = index / history.channels;
        T total = 0;
        for (i64 tap = 0; tap < history.taps; ++tap) {
            total += history.get<T>(row / history.tokens, row % history.tokens + tap, channel)
                * weight.get<T>(channel * history.taps + tap);
        }
        out[index] = total * compute<T>(SIGMOID, total);
    }
}

// Leaves the last tokens in the state. A thread has one channel of one sequence.
__global__ void keep_last_tokens(History history, i64 count) {
    EACH(index, count) {
        const i64 batch = index / history.channels, channel = index % history.channels;
        for (i64 token = 0; token < history.taps - 1; ++token) {
            const double value = history.get<double>(batch, history.tokens + token, channel);
            history.state.set(history.in_state(batch, token, channel), value);
        }
    }
}

struct Delta {
    Floats query, key, value, step, strength, rate, step_bias;
    Floats state;  // [batch, heads, key size, value size]
    i64 batch, tokens, heads, key_heads, key_size, value_size, tiled;
    double epsilon;
};

// A warp keeps one column of one head's state in its registers, through all the tokens.
template <typename T> __global__ void __launch_bounds__(128) delta_rule(Delta d, T* out) {
    constexpr int PARTS = 8;  // of the column, in each lane
    const i64 warp = THREAD / 32, column = warp % d.value_size;
    const i64 head = warp / d.value_size % d.heads, batch = warp / d.value_size / d.heads;
    if (batch >= d.batch) return;
    const i64 owner = d.tiled ? head % d.key_heads : head / (d.heads / d.key_heads);
    const i64 stored = ((batch * d.heads + head) * d.key_size + LANE) * d.value_size + column;
    const T rate = d.rate.get<T>(head), step_bias = d.step_bias.get<T>(head);
    T state[PARTS] = {};
#pragma unroll
    for (int n = 0; n < PARTS; ++n)
        if (d.state.data && LANE + 32 * n < d.key_size) state[n] = d.state.get<T>(stored + 32 * n * d.value_size);
    for (i64 token = batch * d.tokens; token < (batch + 1) * d.tokens; ++token) {
        const i64 first = (token * d.key_heads + owner) * d.key_size + LANE, here = token * d.heads + head;
        const T decay = exp(rate * compute<T>(SOFTPLUS, d.step.get<T>(here) + step_bias));
        T query[PARTS] = {}, key[PARTS] = {}, query_squares = 0, key_squares = 0, recalled = 0, read = 0;
#pragma unroll
        for (int n = 0; n < PARTS; ++n) {
            if (LANE + 32 * n >= d.key_size) continue;
            query[n] = d.query.get<T>(first + 32 * n), key[n] = d.key.get<T>(first + 32 * n);
            query_squares += query[n] * query[n], key_squares += key[n] * key[n];
            state[n] *= decay;
            recalled += state[n] * key[n];
        }
        const T key_scale = 1 / sqrt(warp_sum(key_squares) + (T)d.epsilon);
        const T error = d.value.get<T>(here * d.value_size + column) - warp_sum(recalled) * key_scale;
        const T correction = error * compute<T>(SIGMOID, d.strength.get<T>(here)) * key_scale;
#pragma unroll
        for (int n = 0; n < PARTS; ++n) state[n] += correction * key[n], read += state[n] * query[n];
        read = warp_sum(read) / sqrt((warp_sum(query_squares) + (T)d.epsilon) * d.key_size);
        if (LANE == 0) out[here * d.value_size + column] = read;
    }
#pragma unroll
    for (int n = 0; n < PARTS; ++n)
        if (d.state.data && LANE + 32 * n < d.key_size) d.state.set(stored + 32 * n * d.value_size, state[n]);
}
