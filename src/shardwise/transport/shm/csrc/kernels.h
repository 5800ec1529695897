/* The loops that reduce. encoding.py numbers the dtypes and ops in the same order. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef enum { SUM, PROD, MIN, MAX, AND, OR, XOR, OP_COUNT } ReduceOp;
typedef enum { F16, BF16, F32, F64, C64, C128, BOOL, I8, I16, I32, I64, U8, U16, U32, U64, DTYPE_COUNT } Dtype;

/* out = factor * (sources[0] op sources[1] op ...). `out` may be one of them. */
typedef void (*Kernel)(void *out, const void *const *sources, int count, size_t nbytes, double factor);

extern const Kernel KERNELS[DTYPE_COUNT][OP_COUNT]; /* NULL where the op does not apply */
