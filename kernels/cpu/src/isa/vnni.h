// The integer primitives of VNNI, at either width. They are written out, and volatile, because compilers
// regroup chains of integer additions and then run out of registers.
#pragma once
#include "vector.h"

#ifdef EMULATE_VNNI
INLINE vi dot(vi partial, vi w, vi a) { return (vi)emulated_dpbusd(partial, w, a); }
INLINE vi dot_halves(vi total, vi a, vi b) { return (vi)emulated_dpwssd(total, a, b); }
INLINE vi fold_unscaled(vi total, vi partial) { return total + partial; }
INLINE vi fold(vi total, vi partial, vi scale) { return total + partial * scale; }
#else
INLINE vi dot(vi partial, vi w, vi a) {
    __asm__ volatile(VNNI_ENCODING "vpdpbusd %2, %1, %0" : "+v"(partial) : "v"(w), "v"(a));
    return partial;
}

INLINE vi dot_halves(vi total, vi a, vi b) {
    __asm__ volatile(VNNI_ENCODING "vpdpwssd %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
    return total;
}

INLINE vi fold_unscaled(vi total, vi partial) {
    if (__builtin_constant_p(total[0]) && !total[0]) return partial;
    total += partial;
    __asm__ volatile("" : "+v"(total));
    return total;
}

INLINE vi fold(vi total, vi partial, vi scale) {
    __asm__ volatile("vpmulld %1, %0, %0" : "+v"(partial) : "v"(scale));
    return fold_unscaled(total, partial);
}
#endif

INLINE vi dot_signed(vi partial, vi w, vi a) { return dot(partial, w, a); }
INLINE vi fold_scale(vi scale) { return scale; }
