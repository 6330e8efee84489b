// AVX-512 on AMD's Zen 5 and later, whose cores have two vector adders beside their two multipliers.
#define ISA isa_zen5
#define ZEN5 true
#include "avx512.h"
