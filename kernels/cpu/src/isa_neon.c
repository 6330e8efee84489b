// NEON with the dot product of Armv8.2: Apple silicon, and Graviton from its second generation.
#if defined(__aarch64__)
#include "abi.h"

#include <arm_neon.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("dotprod"))), apply_to = function)
#endif

#define ISA isa_neon
#define MORE_FEATURES ""
#include "neon.h"
#include "isa.h"

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
