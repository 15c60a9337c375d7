// GGML's quantized blocks, eight neighbouring weights at a time. Blocks are aligned to two bytes.
#include "common.cuh"

enum Encoding { Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q4_K, Q5_K, Q6_K };

// Weight n is byte n of `levels`, less `zero`, times `scale`, plus `shift`.
struct Eight {
    u64 levels;
    float zero, scale, shift;

    DEVICE float weight(int n) const { return ((unsigned)(levels >> 8 * n & 255) - zero) * scale + shift; }
};

DEVICE float half_at(const unsigned char* at) { return from_half(__ldg((const unsigned short*)at)); }

// From each of eight bytes, the `bits` bits that start at `shift`.
DEVICE u64 fields(const unsigned char* at, int shift, int bits) {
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

DEVICE Eight small_block(const unsigned char* row, unsigned first, bool five, bool has_minimum) {
    const int head = (has_minimum ? 4 : 2) + (five ? 4 : 0), at = first % 32;
    const unsigned char* block = row + first / 32 * (head + 16);
    u64 levels = fields(block + head + at % 16, at / 16 * 4, 4);
    if (five) levels |= spread_bits(block[head - 4 + at / 8]) << 4;
    if (has_minimum) return {levels, 0, half_at(block), half_at(block + 2)};
    return {levels, five ? 16.0f : 8.0f, half_at(block), 0};
}

DEVICE Eight q4_k_or_q5_k(const unsigned char* row, unsigned first, bool five) {
    const int head = five ? 48 : 16, at = first % 256, group = at / 32;
    const unsigned char *block = row + first / 256 * (head + 128), *packed = block + 4 + group % 4;
    u64 levels = fields(block + head + at / 64 * 32 + at % 32, group % 2 * 4, 4);
    if (five) levels |= fields(block + 16 + at % 32, group, 1) << 4;
    int scale = group < 4 ? packed[0] & 63 : packed[0] >> 6 << 4 | (packed[8] & 15);
    int minimum = group < 4 ? packed[4] & 63 : packed[4] >> 6 << 4 | packed[8] >> 4;
    return {levels, 0, half_at(block) * scale, -(half_at(block + 2) * minimum)};
}

// The weights of `row` from `first`, a multiple of eight.
DEVICE Eight eight_at(const unsigned char* row, unsigned first, int encoding) {
    if (encoding == Q8_0) {
        const unsigned char* block = row + first / 32 * 34;
        return {fields(block + 2 + first % 32, 0, 8) ^ 0x8080808080808080ull, 128, half_at(block), 0};
    }
    if (encoding == Q6_K) {
        const unsigned char* block = row + first / 256 * 210;
        const int half = first % 256 / 128, at = first % 128;
        u64 levels = fields(block + half * 64 + at % 64, at / 64 * 4, 4)
            | fields(block + 128 + half * 32 + at % 32, at / 32 * 2, 2) << 4;
        return {levels, 32, half_at(block + 208) * (signed char)block[192 + first % 256 / 16], 0};
    }
    if (encoding >= Q4_K) return q4_k_or_q5_k(row, first, encoding == Q5_K);
    return small_block(row, first, encoding >= Q5_0, encoding == Q4_1 || encoding == Q5_1);
}
