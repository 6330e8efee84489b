// AVX-512 with VNNI.
#define ISA isa_avx512
#include "avx512.h"
