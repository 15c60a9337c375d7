// Norms, rope, activations, losses and the optimizer step. T is float or double.
// A kernel that takes a `width` gives each row a block.
#include "activations.cuh"

template <typename T, bool MAX> DEVICE T across_block(T value) {
    __shared__ T of_warp[32];
    value = MAX ? warp_max(value) : warp_sum(value);
    if (blockDim.x == 32) return value;
    __syncthreads();  // the previous call's readers are done
    if (LANE == 0) of_warp[WARP] = value;
    __syncthreads();
    value = LANE < (int)blockDim.x / 32 ? of_warp[LANE] : MAX ? -infinity() : 0;
    return MAX ? warp_max(value) : warp_sum(value);
}

template <typename T> DEVICE T block_sum(T value) { return across_block<T, false>(value); }
template <typename T> DEVICE T block_max(T value) { return across_block<T, true>(value); }

#define EACH_COLUMN(column) for (i64 column = threadIdx.x; column < width; column += blockDim.x)

template <typename T> struct Spread { T mean, inverse; };  // 1 / the root mean square deviation

template <typename T>
DEVICE Spread<T> spread_of(const Floats& x, i64 row, i64 width, bool centered, T epsilon) {
    T mean = 0, squares = 0;
    if (centered) {
        EACH_COLUMN(column) mean += x.get<T>(row + column);
        mean = block_sum(mean) / width;
    }
    EACH_COLUMN(column) {
        T deviation = x.get<T>(row + column) - mean;
        squares += deviation * deviation;
    }
    return {mean, 1 / sqrt(block_sum(squares) / width + epsilon)};
}

template <typename T>
__global__ void __launch_bounds__(1024) normalize(
    Floats x, Floats weight, Floats bias, T* out, i64 width, i64 centered, double epsilon
) {
    i64 row = blockIdx.x * width;
    Spread<T> spread = spread_of<T>(x, row, width, centered, epsilon);
    EACH_COLUMN(column) {
        T scaled = (x.get<T>(row + column) - spread.mean) * spread.inverse * weight.get<T>(column);
        out[row + column] = bias.data ? scaled + bias.get<T>(column) : scaled;
    }
}

template <typename T>
__global__ void __launch_bounds__(1024) normalize_backward(
    Floats x, Floats weight, Floats upstream, Floats out, i64 width, i64 centered, double epsilon
) {
    i64 row = blockIdx.x * width;
    Spread<T> spread = spread_of<T>(x, row, width, centered, epsilon);
    T plain = 0, aligned = 0;
    EACH_COLUMN(column) {
        T gradient = upstream.get<T>(row + column) * weight.get<T>(column);
        plain += gradient;
        aligned += gradient * (x.get<T>(row + column) - spread.mean) * spread.inverse;
    }
    plain = centered ? block_sum(plain) / width : 0;
    aligned = block_sum(aligned) / width;
    EACH_COLUMN(column) {
        T gradient = upstream.get<T>(row + column) * weight.get<T>(column);
        T unit = (x.get<T>(row + column) - spread.mean) * spread.inverse;
        out.set(row + column, (gradient - plain - unit * aligned) * spread.inverse);
    }
}

template <typename T> struct Mass { T peak, total; };  // the total is of exp(x - peak)

template <typename T> DEVICE Mass<T> mass_of(const Floats& x, i64 row, i64 width) {
    T peak = -infinity(), total = 0;
    EACH_COLUMN(column) peak = larger(peak, x.get<T>(row + column));
    peak = block_max(peak);
    EACH_COLUMN(column) total += exp(x.get<T>(row + column) - peak);
    return {peak, block_sum(total)};
}

template <typename T>
__global__ void __launch_bounds__(1024) softmax(Floats x, Floats out, i64 width, i64 logarithm) {
    i64 row = blockIdx.x * width;
    Mass<T> mass = mass_of<T>(x, row, width);
    T log_total = log(mass.total);
    EACH_COLUMN(column) {
        T shifted = x.get<T>(row + column) - mass.peak;
        out.set(row + column, logarithm ? shifted - log_total : exp(shifted) / mass.total);
    }
}

// Each row's loss or, given `upstream`, the gradient of the logits. A bad label gives NaN.
template <typename T>
__global__ void __launch_bounds__(1024) cross_entropy(
    Floats logits, Flat labels, Floats upstream, Floats out, i64 width
) {
    i64 row = blockIdx.x * width, label = labels.get<i64>(blockIdx.x);
    bool is_valid = 0 <= label && label < width;
    Mass<T> mass = mass_of<T>(logits, row, width);
    if (upstream.data) {
        T factor = is_valid ? upstream.get<T>(blockIdx.x) : not_a_number();
        EACH_COLUMN(column) {
            T chance = exp(logits.get<T>(row + column) - mass.peak) / mass.total;
            out.set(row + column, (chance - (column == label)) * factor);
        }
    } else if (threadIdx.x == 0) {
        T chosen = is_valid ? logits.get<T>(row + label) : not_a_number();
        out.set(blockIdx.x, log(mass.total) - (chosen - mass.peak));
    }
}

// A bad id gives NaN.
template <typename T>
__global__ void __launch_bounds__(1024) embedding(
    Floats table, Flat ids, Floats addend, T* out, i64 width, i64 table_rows
) {
    i64 row = blockIdx.x * width, id = ids.get<i64>(blockIdx.x);
    EACH_COLUMN(column) {
        T value = 0 <= id && id < table_rows ? table.get<T>(id * width + column) : not_a_number();
        out[row + column] = addend.data ? value + addend.get<T>(row + column) : value;
    }
}

// The gradient is the same turn in the other `direction`. It turns `size` features of each head.
template <typename T>
__global__ void __launch_bounds__(1024) rope(
    Floats x, Floats rotation, Floats out, i64 width, i64 size, i64 head_size, i64 interleaved,
    double direction
) {
    int half = size / 2;
    i64 row = blockIdx.x * width, turn = blockIdx.x * size;
    for (int column = threadIdx.x; size < head_size && column < width; column += blockDim.x)
        if (column % (int)head_size >= size) out.set(row + column, x.get<T>(row + column));
    for (int pair = threadIdx.x; pair < (int)width / (int)head_size * half; pair += blockDim.x) {
        int feature = pair % half;
        i64 first = row + pair / half * head_size + (interleaved ? 2 * feature : feature);
        i64 second = first + (interleaved ? 1 : half);
        T a = x.get<T>(first), b = x.get<T>(second);
        T cosine = rotation.get<T>(turn + feature);
        T sine = rotation.get<T>(turn + half + feature) * (T)direction;
        out.set(first, a * cosine - b * sine);
        out.set(second, b * cosine + a * sine);
    }
}

template <typename T>
__global__ void activate(Floats x, Floats factor, T* out, i64 count, i64 kind) {
    EACH(index, count) {
        T value = x.get<T>(index), times = factor.data ? factor.get<T>(index) : 1;
        out[index] = value * gate_at(value, kind).value * times;
    }
}

// They may be parts of one array: `step` is between a row's values, and `row_stride` between rows.
struct Halves { Floats gate, up; i64 row_stride, step; };

template <typename T>
__global__ void gated(Halves halves, T* out, i64 count, i64 width, i64 kind, double limit) {
    EACH(index, count) {
        const i64 at = index / width * halves.row_stride + index % width * halves.step;
        T gate = halves.gate.get<T>(at), up = halves.up.get<T>(at);
        if (limit != 0) gate = smaller<T>(gate, limit), up = smaller<T>(larger<T>(up, -limit), limit) + 1;
        out[index] = gate * gate_at(gate, kind).value * up;
    }
}

template <typename T>
__global__ void activate_backward(
    Floats x, Floats factor, Floats upstream, Floats by_x, Floats by_factor, i64 count, i64 kind
) {
    EACH(index, count) {
        T value = x.get<T>(index), times = factor.data ? factor.get<T>(index) : 1;
        T outer = upstream.get<T>(index);
        Gate<T> gate = gate_at(value, kind);
        if (by_x.data) by_x.set(index, outer * times * (gate.value + value * gate.slope));
        if (by_factor.data) by_factor.set(index, outer * value * gate.value);
    }
}

template <typename T> struct Trained { T *parameter, *mean, *variance; };

// `factors` are the decay, the step size and the variance's correction.
template <typename T>
__global__ void adamw_step(
    Trained<T> old, const T* gradients, const T* factors, Trained<T> updated, i64 count,
    double beta1, double beta2, double epsilon
) {
    T decay = factors[0], step_size = factors[1], correction = factors[2];
    T first = beta1, second = beta2, first_rest = 1 - beta1, second_rest = 1 - beta2;
    EACH(index, count) {
        T gradient = gradients[index], parameter = old.parameter[index];
        T mean = old.mean[index] * first + gradient * first_rest;
        T variance = old.variance[index] * second + gradient * gradient * second_rest;
        T change = mean * step_size / (sqrt(variance) * correction + (T)epsilon);
        updated.parameter[index] = parameter * decay - change;
        updated.mean[index] = mean;
        updated.variance[index] = variance;
    }
}
