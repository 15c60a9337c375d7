// An activation is x times a gate.
#include "common.cuh"

enum Activation { SILU, GELU, GELU_TANH, GELU_SIGMOID, RELU };

template <typename T> struct Gate { T value, slope; };

template <typename T> DEVICE Gate<T> gate_at(T x, int kind) {
    if (kind == RELU) return {T(x > 0), 0};
    if (kind == GELU)
        return {(1 + erf(x * T(0.7071067811865476))) / 2, exp(-x * x / 2) * T(0.3989422804014327)};
    const T scale = T(1.5957691216057308), cubic = T(0.044715);
    const T sharpness = kind == SILU ? 1 : T(1.702);
    T inner = kind == GELU_TANH ? scale * (x + cubic * x * x * x) : sharpness * x;
    T sigmoid = 1 / (1 + exp(-inner)), slope = sigmoid * (1 - sigmoid);
    return {sigmoid, slope * (kind == GELU_TANH ? scale * (1 + 3 * cubic * x * x) : sharpness)};
}
