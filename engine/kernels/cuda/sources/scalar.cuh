// The elementwise ops, with NumPy's answers. T is float, double, i64 or u64.
#include "common.cuh"

// Named as the engine names them.
enum Op {
    CAST, WHERE, ADD, SUBTRACT, MULTIPLY, DIVIDE, FLOOR_DIVIDE, REMAINDER, POWER, MAXIMUM, MINIMUM,
    LOGADDEXP, ARCTAN2, EQUAL, NOT_EQUAL, LESS, LESS_EQUAL, GREATER, GREATER_EQUAL, LOGICAL_AND,
    LOGICAL_OR, LOGICAL_XOR, LOGICAL_NOT, ISNAN, ISINF, ISFINITE, BITWISE_AND, BITWISE_OR,
    BITWISE_XOR, INVERT, NEGATIVE, ABS, SQUARE, SIGN, FLOOR, CEIL, ROUND, RECIPROCAL, SQRT, RSQRT,
    EXP, EXPM1, LOG, LOG1P, LOG2, LOG10, SIN, COS, TAN, ARCSIN, ARCCOS, ARCTAN, SINH, COSH, TANH,
    ERF, SIGMOID, SOFTPLUS, RELU
};

template <typename T> constexpr bool is_real = T(0.5) != T(0);

template <typename T> DEVICE T maximum(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> DEVICE T minimum(T a, T b) { return a < b || a != a ? a : b; }

template <typename T> DEVICE T log_add_exp(T a, T b) {
    if (a == b) return a + T(0.6931471805599453);  // also for two infinities
    return maximum(a, b) + log1p(exp(-fabs(a - b)));
}

// The quotient rounded down, or the remainder that goes with it.
template <typename T> DEVICE T divide_whole(T a, T b, bool wants_remainder) {
    T rest, quotient;
    if constexpr (is_real<T>) {
        rest = fmod(a, b);
        if (b == 0) return wants_remainder ? rest : a / b;
        quotient = rint((a - rest) / b);
    } else {
        if (b == 0) return 0;
        if ((double)b == -1) return wants_remainder ? 0 : 0 - (u64)a;  // which may overflow
        rest = a % b, quotient = a / b;
    }
    if (rest != 0 && (rest > 0) != (b > 0)) rest += b, quotient -= 1;
    return wants_remainder ? rest : quotient;
}

template <typename T> DEVICE T compute_real(int op, T a, T b) {
    switch (op) {
        case ADD: return a + b;
        case SUBTRACT: return a - b;
        case MULTIPLY: return a * b;
        case DIVIDE: return a / b;
        case POWER: return pow(a, b);
        case LOGADDEXP: return log_add_exp(a, b);
        case ARCTAN2: return atan2(a, b);
        case ISINF: return fabs(a) == infinity();
        case ISFINITE: return fabs(a) < infinity();
        case NEGATIVE: return -a;
        case ABS: return fabs(a);
        case SQUARE: return a * a;
        case SIGN: return a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a;
        case FLOOR: return floor(a);
        case CEIL: return ceil(a);
        case ROUND: return rint(a);
        case RECIPROCAL: return 1 / a;
        case SQRT: return sqrt(a);
        case RSQRT: return 1 / sqrt(a);
        case EXP: return exp(a);
        case EXPM1: return expm1(a);
        case LOG: return log(a);
        case LOG1P: return log1p(a);
        case LOG2: return log2(a);
        case LOG10: return log10(a);
        case SIN: return sin(a);
        case COS: return cos(a);
        case TAN: return tan(a);
        case ARCSIN: return asin(a);
        case ARCCOS: return acos(a);
        case ARCTAN: return atan(a);
        case SINH: return sinh(a);
        case COSH: return cosh(a);
        case TANH: return tanh(a);
        case ERF: return erf(a);
        case SOFTPLUS: return log_add_exp(a, T(0));
        case SIGMOID: {
            T decay = exp(-fabs(a));
            return (a < 0 ? decay : 1) / (1 + decay);
        }
        default: return not_a_number();
    }
}

// Sums and products are taken unsigned, where wrapping around is defined.
template <typename T> DEVICE T compute_whole(int op, T a, T b) {
    switch (op) {
        case ADD: return (u64)a + (u64)b;
        case SUBTRACT: return (u64)a - (u64)b;
        case MULTIPLY: return (u64)a * (u64)b;
        case SQUARE: return (u64)a * (u64)a;
        case NEGATIVE: return 0 - (u64)a;
        case ABS: return a > 0 ? (u64)a : 0 - (u64)a;
        case SIGN: return a > 0 ? 1 : a == 0 ? 0 : ~T(0);
        case ISINF: return 0;
        case ISFINITE: return 1;
        case BITWISE_AND: return a & b;
        case BITWISE_OR: return a | b;
        case BITWISE_XOR: return a ^ b;
        case INVERT: return ~a;
        case POWER: {
            u64 result = 1, base = a;
            for (u64 bits = b; bits; bits >>= 1, base *= base)
                if (bits & 1) result *= base;
            return result;
        }
        default: return a;  // FLOOR, CEIL and ROUND
    }
}

template <typename T> DEVICE T compute(int op, T a, T b = 0, T c = 0) {
    switch (op) {
        case CAST: return a;
        case WHERE: return a != 0 ? b : c;
        case FLOOR_DIVIDE: case REMAINDER: return divide_whole(a, b, op == REMAINDER);
        case MAXIMUM: return maximum(a, b);
        case MINIMUM: return minimum(a, b);
        case RELU: return maximum(a, T(0));
        case EQUAL: return a == b;
        case NOT_EQUAL: return a != b;
        case LESS: return a < b;
        case LESS_EQUAL: return a <= b;
        case GREATER: return a > b;
        case GREATER_EQUAL: return a >= b;
        case LOGICAL_AND: return a != 0 && b != 0;
        case LOGICAL_OR: return a != 0 || b != 0;
        case LOGICAL_XOR: return (a != 0) != (b != 0);
        case LOGICAL_NOT: return a == 0;
        case ISNAN: return a != a;
    }
    if constexpr (is_real<T>) return compute_real(op, a, b);
    else return compute_whole(op, a, b);
}

// `value` as it would be read back from an array of `dtype`.
template <typename To, typename T> DEVICE To as_stored(T value, int dtype) {
    alignas(8) char slot[8];
    store(slot, dtype, value);
    return load<To>(slot, dtype);
}
