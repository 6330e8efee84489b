// AVX-VNNI: AVX2 with a four-way dot product, as on Intel's Core processors since the 12th generation.
#include "../runtime/base.h"
#if defined(__x86_64__) && HAS_RECENT_ASSEMBLER

#include <immintrin.h>
BEGIN_TARGET("avx2,fma,f16c,avxvnni")

#define ISA isa_avxvnni
#define LANES 8
#define REGISTERS 16
#define TOKENS 6 // 12 partial sums and 3 operands; the totals stay in memory
#define FEW 4
#define PARTIAL_BITS 32
#define SIGNED_BIAS 128
#define LOOKUP_BATCH 16
#define VNNI_ENCODING "%{vex%} "
#include "avx2.h"
#include "vnni.h"
#include "../ops/run.h"
END_TARGET
#endif
