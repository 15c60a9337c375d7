// The numbers that NumPy's PCG64 draws from a state, so a seed means the same on every device.
#include "common.cuh"

struct Wide { u64 low, high; };  // 128 bits

DEVICE Wide multiply_add(Wide a, Wide b, Wide c) {
    u64 low = a.low * b.low + c.low;
    return {low, __umul64hi(a.low, b.low) + a.low * b.high + a.high * b.low + c.high + (low < c.low)};
}

struct Leap { Wide factor, addend; };  // state -> state * factor + addend

DEVICE Leap leap_of(i64 steps, Wide increment) {
    const Wide zero = {0, 0};
    Leap total = {{1, 0}, zero}, unit = {{0x4385df649fccf645ull, 0x2360ed051fc65da4ull}, increment};
    for (; steps; steps >>= 1) {
        if (steps & 1) {
            total = {multiply_add(total.factor, unit.factor, zero),
                     multiply_add(total.addend, unit.factor, unit.addend)};
        }
        unit = {multiply_add(unit.factor, unit.factor, zero),
                multiply_add(unit.addend, unit.factor, unit.addend)};
    }
    return total;
}

struct Seeded { Wide state, increment; };

// Each thread's share of the stream: `run` neighbouring draws for every index that EACH gives it.
struct Draws {
    Wide state;
    Leap step, past_the_others;

    DEVICE Draws(Seeded seeded, int run) : state(seeded.state) {
        advance(leap_of(THREAD * run, seeded.increment));
        step = leap_of(1, seeded.increment);
        past_the_others = leap_of((THREADS - 1) * run, seeded.increment);
    }
    DEVICE void advance(Leap leap) { state = multiply_add(state, leap.factor, leap.addend); }
    DEVICE void end_run() { advance(past_the_others); }
    DEVICE u64 bits() {
        advance(step);
        u64 folded = state.high ^ state.low, turn = state.high >> 58;
        return folded >> turn | folded << ((64 - turn) % 64);
    }
    DEVICE double fraction() { return (double)(bits() >> 11) / (double)(1ull << 53); }
};

// A draw gives one double, or two narrower floats.
__global__ void random_uniform(Floats out, i64 count, Seeded seeded) {
    Draws draws(seeded, 1);
    const int kept = out.dtype == FLOAT32 ? 24 : out.dtype == FLOAT16 ? 11 : 8;  // significant bits
    EACH(draw, out.dtype == FLOAT64 ? count : (count + 1) / 2) {
        if (out.dtype == FLOAT64) {
            out.set(draw, draws.fraction());
        } else {
            u64 bits = draws.bits();
            for (i64 index = 2 * draw; index < smaller(2 * draw + 2, count); ++index, bits >>= 32)
                out.set(index, (float)((unsigned)bits >> (32 - kept)) / (float)(1 << kept));
        }
        draws.end_run();
    }
}

__global__ void random_normal(Floats out, i64 count, Seeded seeded) {
    Draws draws(seeded, 2);
    EACH(index, count) {
        double radius = sqrt(-2 * log1p(-draws.fraction()));
        out.set(index, radius * cos(6.283185307179586 * draws.fraction()));
        draws.end_run();
    }
}

// A `span` of 0 stands for all 64 bits.
__global__ void random_integers(Flat out, i64 count, Seeded seeded, u64 low, u64 span) {
    Draws draws(seeded, 2);
    EACH(index, count) {
        u64 coarse = draws.bits(), fraction = coarse * span;
        bool carries = fraction + __umul64hi(draws.bits(), span) < fraction;
        out.set(index, low + (span ? __umul64hi(coarse, span) + carries : coarse));
        draws.end_run();
    }
}
