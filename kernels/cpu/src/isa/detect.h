// Finds out which instruction sets this CPU can run.
#pragma once
#include "../runtime/system.h"

#if defined(__x86_64__)
#include <cpuid.h>

enum { AVX_REGISTERS = 0x06, AVX512_REGISTERS = 0xe6 };

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The sets of registers that the system saves when it switches threads.
static unsigned saved_registers(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool is_zen5_or_later(void) {
    unsigned a = 0, b = 0, c, d;
    __get_cpuid(0, &a, &b, &c, &d);
    const bool amd = b == signature_AMD_ebx;
    __get_cpuid(1, &a, &b, &c, &d);
    return amd && (a >> 8 & 0xf) + (a >> 20 & 0xff) >= 0x1a; // the family
}

// Asks the CPU itself: `__builtin_cpu_supports` needs a library that not every toolchain has.
static const Isa *find_vector_isa(const char *name) {
    unsigned a = 0, b = 0, c = 0, d;
    __get_cpuid(1, &a, &b, &c, &d);
    if (!has_all(c, bit_OSXSAVE | bit_FMA | bit_F16C) || !has_all(saved_registers(), AVX_REGISTERS))
        return NULL;
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !(b & bit_AVX2)) return NULL;
    bool avx512 = has_all(b, bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ) &&
                  c & bit_AVX512VNNI && has_all(saved_registers(), AVX512_REGISTERS);
    bool avxvnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
    bool zen5 = avx512 && is_zen5_or_later();
#ifdef EMULATE_VNNI
    zen5 = avx512 = avxvnni = true;
#endif
    if (zen5 && !strcmp(name, "zen5")) return &isa_zen5;
    if (avx512 && !strcmp(name, "avx512")) return &isa_avx512;
#if HAS_RECENT_ASSEMBLER
    if (avxvnni && !strcmp(name, "avxvnni")) return &isa_avxvnni;
#endif
    return strcmp(name, "avx2") ? NULL : &isa_avx2;
}
#elif defined(__aarch64__)
static const Isa *find_vector_isa(const char *name) {
#if HAS_RECENT_ASSEMBLER
    if (has_dot_product() && has_i8mm() && !strcmp(name, "i8mm")) return &isa_i8mm;
#endif
    return has_dot_product() && !strcmp(name, "neon") ? &isa_neon : NULL;
}
#else
static const Isa *find_vector_isa(const char *name) { return NULL; }
#endif

// Finds the named instruction set, if this CPU can run it.
static const Isa *find_isa(const char *name) {
    return strcmp(name, "portable") ? find_vector_isa(name) : &isa_portable;
}
