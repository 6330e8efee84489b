// Any little-endian CPU: the compiler's own 16-byte vectors, and no intrinsics.
#define ISA isa_portable
#include "vector.h"

typedef int16_t vh __attribute__((vector_size(4 * LANES)));

INLINE vf fmadd(vf a, vf b, vf c) { return a * b + c; }
INLINE vf larger(vf a, vf b) { return choose(a > b, a, b); }
INLINE vu load_u16(const void *p) {
    uint16_t h[LANES];
    memcpy(h, p, sizeof h);
    return (vu){h[0], h[1], h[2], h[3]};
}

INLINE vf load_f16(const void *p) {
    vu h = load_u16(p), rest = h & 0x7fff;
    vu normal = (rest << 13) + (112 << 23) + ((vu)((vi)rest >= 0x7c00) & 112 << 23);
    return (vf)((h ^ rest) << 16 | (vu)choose((vi)rest < 0x400, to_float((vi)rest) * 0x1p-24f, (vf)normal));
}

// Partial sums are pairs of 16-bit halves, as in avx2.c.
INLINE vh even_bytes(vi x) { return (vh)((vp)x << 8) >> 8; }
INLINE vh odd_bytes(vi x) { return (vh)x >> 8; }
INLINE vi low_halves(vi x) { return (vi)((vu)x << 16) >> 16; }

INLINE vi dot(vi partial, vi w, vi a) {
    return (vi)((vp)partial + ((vp)w & 255) * (vp)even_bytes(a) + ((vp)w >> 8) * (vp)odd_bytes(a));
}

INLINE vi dot_signed(vi partial, vi w, vi a) {
    return (vi)((vp)partial + (vp)(even_bytes(w) * even_bytes(a) + odd_bytes(w) * odd_bytes(a)));
}

INLINE vi dot_halves(vi total, vi a, vi b) {
    return total + low_halves(a) * low_halves(b) + (a >> 16) * (b >> 16);
}
INLINE vi scale_halves(vi a, vi b) {
    const vi low = (low_halves(a) * low_halves(b) + 0x4000) >> 15,
             high = ((a >> 16) * (b >> 16) + 0x4000) >> 15;
    return (vi)(((vu)low & 0xffff) | (vu)high << 16);
}
INLINE vi fold_unscaled(vi total, vi partial) { return total + low_halves(partial) + (partial >> 16); }
INLINE vi fold(vi total, vi partial, vi scale) { return total + fold_unscaled((vi){0}, partial) * scale; }
INLINE vi fold_scale(vi scale) { return scale; }

INLINE vu lookup(const uint8_t table[16], vu bytes) {
    uint8_t each[sizeof bytes];
    memcpy(each, &bytes, sizeof each);
    ROLLED_FOR (size_t i = 0; i < sizeof each; i++) each[i] = table[each[i]];
    return load_u32(each);
}

#include "../ops/run.h"
