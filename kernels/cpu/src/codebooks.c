// The generic decoder, for the types with no tuned kernel. Each is small integers times a scale that holds
// for at least 16 values, so a block decodes to bytes and joins the int8 matmul. `gguf` supplies the grids.
#include "abi.h"

typedef void Decoder(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale);

INLINE float half_at(const uint8_t *p) { return from_half(read_u16(p)); }
INLINE int nibble(const uint8_t *p, int i) { return p[i / 2] >> i % 2 * 4 & 15; }

// Seven sign bits imply an eighth that makes their count even.
INLINE unsigned with_parity(unsigned signs) { return (signs & 127) | __builtin_parity(signs & 127) << 7; }

// Eight positive values, from two runs of four, with the signs that the bits give.
INLINE void put_signed(int8_t *q, const int8_t *low, const int8_t *high, unsigned signs) {
    const uint64_t ones = 0x0101010101010101;
    uint64_t negative = (((signs * ones & 0x8040201008040201) + 0x7f * ones) >> 7) & ones;
    uint64_t values = ((read_u32(low) | (uint64_t)read_u32(high) << 32) ^ negative * 0xff) + negative;
    memcpy(q, &values, 8);
}

INLINE void put_eight(int8_t *q, const int8_t *grid, int index, unsigned signs) {
    put_signed(q, grid + 8 * index, grid + 8 * index + 4, signs);
}

// An IQ1 value is -1, 0 or 1, plus or minus an eighth. These are eighths.
INLINE void put_eighths(int8_t *restrict q, const int8_t *restrict grid, int index, bool minus) {
    for (int i = 0; i < 8; i++) q[i] = (int8_t)(8 * grid[8 * index + i] + (minus ? -1 : 1));
}

static void iq2_xxs(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale) {
    for (int g = 0; g < 8; g++) {
        const uint32_t extra = read_u32(b + 6 + 8 * g);
        scale[2 * g] = scale[2 * g + 1] = half_at(b) * (2 * (extra >> 28) + 1) / 8;
        for (int i = 0; i < 4; i++)
            put_eight(q + 32 * g + 8 * i, grid, b[2 + 8 * g + i], with_parity(extra >> 7 * i));
    }
}

static void iq2_xs(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale) {
    for (int g = 0; g < 16; g++) scale[g] = half_at(b) * (2 * nibble(b + 66, g) + 1) / 8;
    for (int i = 0; i < 32; i++)
        put_eight(q + 8 * i, grid, read_u16(b + 2 + 2 * i) & 511, with_parity(b[3 + 2 * i] >> 1));
}

static void iq2_s(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale) {
    for (int g = 0; g < 16; g++) scale[g] = half_at(b) * (2 * nibble(b + 74, g) + 1) / 8;
    for (int i = 0; i < 32; i++)
        put_eight(q + 8 * i, grid, b[2 + i] | (b[66 + i / 4] >> i % 4 * 2 & 3) << 8, b[34 + i]);
}

static void iq3_xxs(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale) {
    for (int g = 0; g < 8; g++) {
        const uint32_t extra = read_u32(b + 66 + 4 * g);
        scale[2 * g] = scale[2 * g + 1] = half_at(b) * (2 * (extra >> 28) + 1) / 4;
        for (int i = 4 * g; i < 4 * g + 4; i++)
            put_signed(q + 8 * i, grid + 4 * b[2 + 2 * i], grid + 4 * b[3 + 2 * i],
                       with_parity(extra >> i % 4 * 7));
    }
}

static void iq3_s(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale) {
    for (int g = 0; g < 16; g++) scale[g] = half_at(b) * (2 * nibble(b + 106, g / 2) + 1);
    for (int i = 0; i < 32; i++) {
        const int high = b[66 + i / 4] >> i % 4 * 2;
        put_signed(q + 8 * i, grid + 4 * (b[2 + 2 * i] | (high & 1) << 8),
                   grid + 4 * (b[3 + 2 * i] | (high & 2) << 7), b[74 + i]);
    }
}

static void iq1_s(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale) {
    for (int g = 0; g < 8; g++) {
        const int extra = read_u16(b + 34 + 2 * g);
        scale[2 * g] = scale[2 * g + 1] = half_at(b) * (2 * (extra >> 12 & 7) + 1) / 8;
        for (int i = 4 * g; i < 4 * g + 4; i++)
            put_eighths(q + 8 * i, grid, b[2 + i] | (extra >> i % 4 * 3 & 7) << 8, extra >> 15);
    }
}

static void iq1_m(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale) {
    uint16_t d = 0; // its nibbles top the four words of scales
    for (int i = 0; i < 4; i++) d |= read_u16(b + 48 + 2 * i) >> 12 << 4 * i;
    for (int g = 0; g < 16; g++)
        scale[g] = from_half(d) * (2 * (read_u16(b + 48 + g / 4 * 2) >> g % 4 * 3 & 7) + 1) / 8;
    for (int i = 0; i < 32; i++)
        put_eighths(q + 8 * i, grid, b[i] | (nibble(b + 32, i) & 7) << 8, nibble(b + 32, i) >> 3);
}

// A byte is a base-3 fraction; digit n of `width` bytes makes `width` neighbouring values.
INLINE int8_t *put_trits(int8_t *restrict q, const uint8_t *restrict bytes, int width, int digits) {
    for (int n = 0, power = 1; n < digits; n++, power *= 3)
        for (int i = 0; i < width; i++) *q++ = (int8_t)(((uint8_t)(bytes[i] * power) * 3 >> 8) - 1);
    return q;
}

static void tq1_0(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale) {
    for (int g = 0; g < 16; g++) scale[g] = half_at(b + 52);
    put_trits(put_trits(put_trits(q, b, 32, 5), b + 32, 16, 5), b + 48, 4, 4);
}

static void tq2_0(const uint8_t *restrict b, const int8_t *grid, int8_t *restrict q, float *scale) {
    for (int g = 0; g < 16; g++) scale[g] = half_at(b + 64);
    for (int g = 0; g < 8; g++)
        for (int i = 0; i < 32; i++) q[32 * g + i] = (int8_t)((b[g / 4 * 32 + i] >> g % 4 * 2 & 3) - 1);
}

// Four-bit floats, doubled to make them integers: `width` low nibbles, then the high ones.
INLINE void put_fp4(int8_t *q, const uint8_t *bytes, int width) {
    static const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    for (int i = 0; i < width; i++) q[i] = doubled[bytes[i] & 15], q[width + i] = doubled[bytes[i] >> 4];
}

static void mxfp4(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale) {
    scale[0] = scale[1] = b[0] ? float_of((uint32_t)(b[0] - 1) << 23) : 0;
    put_fp4(q, b + 1, 16);
}

static void nvfp4(const uint8_t *b, const int8_t *grid, int8_t *q, float *scale) {
    for (int g = 0; g < 4; g++) {
        const int exponent = b[g] >> 3 & 15, mantissa = b[g] & 7;
        scale[g] = b[g] == 0x7f ? 0 : (exponent ? (8 + mantissa) << (exponent - 1) : mantissa) * 0x1p-10f;
        put_fp4(q + 16 * g, b + 4 + 8 * g, 8);
    }
}

static const struct {
    Decoder *decode;
    int block, bytes;
} DECODERS[TYPES] = {
    [IQ2_XXS] = {iq2_xxs, 256, 66}, [IQ2_XS] = {iq2_xs, 256, 74}, [IQ2_S] = {iq2_s, 256, 82},
    [IQ3_XXS] = {iq3_xxs, 256, 98}, [IQ3_S] = {iq3_s, 256, 110},  [IQ1_S] = {iq1_s, 256, 50},
    [IQ1_M] = {iq1_m, 256, 56},     [TQ1_0] = {tq1_0, 256, 54},   [TQ2_0] = {tq2_0, 256, 66},
    [MXFP4] = {mxfp4, 32, 17},      [NVFP4] = {nvfp4, 64, 36},
};

bool decodes(int type) { return DECODERS[type].decode; }

void decode_blocks(const Part *part, const uint8_t *row, int first, int columns, int8_t *q, float *scale) {
    const int block = DECODERS[part->type].block, bytes = DECODERS[part->type].bytes;
    row += first / block * bytes;
    for (int i = 0; i < columns; i += block, row += bytes)
        DECODERS[part->type].decode(row, part->grid, q + i, scale + i / 16);
}
