// Quantized weights, eight neighbours at a time. Rows are aligned to two bytes, except where a
// decoder reads single bytes.
#include "common.cuh"

enum Encoding {
    Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, MXFP4_SPLIT,
    FP8
};

typedef const unsigned char* Bytes;

struct Row {
    Bytes data;
    Floats scales;  // where they lie apart: one for each `run` of the row's `width` weights
    unsigned run, width;
};

// A matrix of any type. If its scales lie apart, one serves `block_rows` by `block_columns`.
struct Matrix {
    Bytes data;
    i64 row_bytes, encoding, width;
    Floats scales;
    i64 scale_row_bytes, block_rows, block_columns;

    DEVICE Row row(i64 index) const {
        Floats own = scales;
        if (own.data) own.data += (unsigned)index / (unsigned)block_rows * scale_row_bytes;
        return {data + index * row_bytes, own, (unsigned)block_columns, (unsigned)width};
    }
};

struct Eight { float weights[8]; };

// Weight n is byte n of `levels`, less `zero`, times `scale`, plus `shift`.
DEVICE Eight scaled(u64 levels, float zero, float scale, float shift = 0) {
    Eight eight;
#pragma unroll
    for (int n = 0; n < 8; ++n)
        eight.weights[n] = ((unsigned)(levels >> 8 * n & 255) - zero) * scale + shift;
    return eight;
}

DEVICE float half_at(Bytes at) { return from_half(__ldg((const unsigned short*)at)); }

// From each of eight bytes, the `bits` bits that start at `shift`.
DEVICE u64 fields(Bytes at, int shift, int bits) {
    u64 bytes = 0;
#pragma unroll
    for (int n = 0; n < 4; ++n) bytes |= (u64)__ldg((const unsigned short*)at + n) << 16 * n;
    return bytes >> shift & 0x0101010101010101ull * ((1 << bits) - 1);
}

// Bit n as the lowest bit of byte n.
DEVICE u64 spread_bits(unsigned bits) {
    u64 alone = bits * 0x0101010101010101ull & 0x8040201008040201ull;
    return (alone + 0x7f7f7f7f7f7f7f7full) >> 7 & 0x0101010101010101ull;
}

DEVICE Eight small_block(Bytes row, unsigned first, bool five, bool has_minimum) {
    const int head = (has_minimum ? 4 : 2) + (five ? 4 : 0), at = first % 32;
    Bytes block = row + first / 32 * (head + 16);
    u64 levels = fields(block + head + at % 16, at / 16 * 4, 4);
    if (five) levels |= spread_bits(block[head - 4 + at / 8]) << 4;
    if (has_minimum) return scaled(levels, 0, half_at(block), half_at(block + 2));
    return scaled(levels, five ? 16 : 8, half_at(block));
}

DEVICE Eight q8_0(Bytes row, unsigned first) {
    Bytes block = row + first / 32 * 34;
    return scaled(fields(block + 2 + first % 32, 0, 8) ^ 0x8080808080808080ull, 128, half_at(block));
}

// Of a block's 64 bytes with two bits for each weight.
DEVICE u64 two_bits(Bytes pairs, int at) {
    return fields(pairs + at / 128 * 32 + at % 32, at % 128 / 32 * 2, 2);
}

DEVICE Eight q2_k(Bytes row, unsigned first) {
    Bytes block = row + first / 256 * 84;
    const int at = first % 256, both = block[at / 16];
    const float scale = half_at(block + 80) * (both & 15), minimum = half_at(block + 82) * (both >> 4);
    return scaled(two_bits(block + 16, at), 0, scale, -minimum);
}

DEVICE Eight q3_k(Bytes row, unsigned first) {
    Bytes block = row + first / 256 * 110;
    const int at = first % 256, group = at / 16;
    const int low = block[96 + group % 8] >> group / 8 * 4 & 15;
    const int high = block[104 + group % 4] >> group / 4 * 2 & 3;
    const u64 levels = two_bits(block + 32, at) | fields(block + at % 32, at / 32, 1) << 2;
    return scaled(levels, 4, half_at(block + 108) * ((low | high << 4) - 32));
}

DEVICE Eight q4_k_or_q5_k(Bytes row, unsigned first, bool five) {
    const int head = five ? 48 : 16, at = first % 256, group = at / 32;
    Bytes block = row + first / 256 * (head + 128), packed = block + 4 + group % 4;
    u64 levels = fields(block + head + at / 64 * 32 + at % 32, group % 2 * 4, 4);
    if (five) levels |= fields(block + 16 + at % 32, group, 1) << 4;
    int scale = group < 4 ? packed[0] & 63 : packed[0] >> 6 << 4 | (packed[8] & 15);
    int minimum = group < 4 ? packed[4] & 63 : packed[4] >> 6 << 4 | packed[8] >> 4;
    return scaled(levels, 0, half_at(block) * scale, -(half_at(block + 2) * minimum));
}

DEVICE Eight q6_k(Bytes row, unsigned first) {
    Bytes block = row + first / 256 * 210;
    const int at = first % 256;
    const u64 levels = fields(block + at / 128 * 64 + at % 64, at % 128 / 64 * 4, 4)
        | two_bits(block + 128, at) << 4;
    return scaled(levels, 32, half_at(block + 208) * (signed char)block[192 + at / 16]);
}

// Each byte of `codes` names one of sixteen signed bytes, which are in two words.
DEVICE Eight looked_up(u64 codes, u64 low, u64 high, float scale) {
    Eight eight;
#pragma unroll
    for (int n = 0; n < 8; ++n) {
        const unsigned code = codes >> 8 * n & 15;
        eight.weights[n] = (signed char)((code < 8 ? low : high) >> code % 8 * 8) * scale;
    }
    return eight;
}

// `packed` are the 16 bytes of a run of 32 weights.
DEVICE Eight iq4(Bytes packed, unsigned first, float scale) {
    const u64 codes = fields(packed + first % 16, first % 32 / 16 * 4, 4);
    return looked_up(codes, 0xf6eaddcfbfad9881ull, 0x7159453526190d01ull, scale);
}

DEVICE Eight iq4_xs(Bytes row, unsigned first) {
    Bytes block = row + first / 256 * 136;
    const int group = first % 256 / 32;
    const int low = block[4 + group / 2] >> group % 2 * 4 & 15;
    const int high = block[2 + group / 4] >> group % 4 * 2 & 3;
    return iq4(block + 8 + 16 * group, first, half_at(block) * ((low | high << 4) - 32));
}

// The levels are doubled to be whole, so the exponent's bias is 128 and not 127.
DEVICE Eight fp4(u64 codes, unsigned exponent) {
    const float scale = exponent ? __uint_as_float((exponent - 1) << 23) : 0;
    return looked_up(codes, 0x0c08060403020100ull, 0xf4f8fafcfdfeff00ull, scale);
}

DEVICE Eight mxfp4(Bytes row, unsigned first) {
    Bytes block = row + first / 32 * 17;
    u64 bytes = 0;
#pragma unroll
    for (int n = 0; n < 8; ++n) bytes |= (u64)__ldg(block + 1 + first % 16 + n) << 8 * n;
    return fp4(bytes >> first % 32 / 16 * 4, block[0]);
}

DEVICE Eight mxfp4_split(const Row& row, unsigned first) {
    const unsigned short* pairs = (const unsigned short*)(row.data + first / 2);
    const u64 nibbles = __ldg(pairs) | (unsigned)__ldg(pairs + 1) << 16;
    u64 codes = 0;
#pragma unroll
    for (int n = 0; n < 8; ++n) codes |= (nibbles >> 4 * n & 15) << 8 * n;
    return fp4(codes, ((Bytes)row.scales.data)[first / 32]);
}

// E4M3 is the top of a float16 with an exponent that is 8 too small.
DEVICE float from_e4m3(unsigned bits) {
    if ((bits & 127) == 127) return not_a_number();
    return from_half((bits & 128) << 8 | (bits & 127) << 7) * 256;
}

// Its rows and blocks may have any length. What lies past the row's end is 0.
DEVICE Eight fp8(const Row& row, unsigned first) {
    Eight eight = {};
    if (row.width % 8 == 0 && row.run % 8 == 0) {
        const u64 bytes = fields(row.data + first, 0, 8);
        const float scale = row.scales.get<float>(first / row.run);
#pragma unroll
        for (int n = 0; n < 8; ++n) eight.weights[n] = from_e4m3(bytes >> 8 * n & 255) * scale;
        return eight;
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
        if (first + n >= row.width) continue;
        const float scale = row.scales.get<float>((first + n) / row.run);
        eight.weights[n] = from_e4m3(row.data[first + n]) * scale;
    }
    return eight;
}

// The weights of `row` from `first`, a multiple of eight.
DEVICE Eight eight_at(const Row& row, unsigned first, int encoding) {
    switch (encoding) {
        case Q8_0: return q8_0(row.data, first);
        case Q2_K: return q2_k(row.data, first);
        case Q3_K: return q3_k(row.data, first);
        case Q4_K: case Q5_K: return q4_k_or_q5_k(row.data, first, encoding == Q5_K);
        case Q6_K: return q6_k(row.data, first);
        case IQ4_NL: {
            Bytes block = row.data + first / 32 * 18;
            return iq4(block + 2, first, half_at(block));
        }
        case IQ4_XS: return iq4_xs(row.data, first);
        case MXFP4: return mxfp4(row.data, first);
        case MXFP4_SPLIT: return mxfp4_split(row, first);
        case FP8: return fp8(row, first);
    }
    return small_block(row.data, first, encoding >= Q5_0, encoding == Q4_1 || encoding == Q5_1);
}
