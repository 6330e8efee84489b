// NEON with the dot product of Armv8.2: Apple silicon, and Graviton from its second generation.
#if defined(__aarch64__)
#include "../runtime/base.h"

#include <arm_neon.h>
#ifdef __clang__
BEGIN_TARGET("dotprod")
#endif

#define ISA isa_neon
#define MORE_FEATURES ""
#define RUNNING_SUMS true
#include "neon.h"
#include "../ops/run.h"
END_TARGET
#endif
