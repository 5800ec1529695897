/* The fast form of rng.py's hash: 32 random bits for each element, from a key and the element's global index. */

#include <Python.h>
#include <stdint.h>

#if defined(__x86_64__) && defined(__GLIBC__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif

static inline uint32_t mix(uint32_t x) {
    x = (x ^ (x >> 16)) * 0x21f0aaadu;
    x = (x ^ (x >> 15)) * 0x735a2d97u;
    return x ^ (x >> 15);
}

VECTORISED static void fill_bits(uint32_t *out, int64_t count, uint32_t first, uint32_t salt) {
    for (int64_t i = 0; i < count; i++) out[i] = mix(mix(first + (uint32_t)i) ^ salt);
}

VECTORISED static void fill_mask(uint32_t *out, int64_t count, uint32_t first, uint32_t salt, uint32_t below, uint32_t kept) {
    for (int64_t i = 0; i < count; i++) out[i] = mix(mix(first + (uint32_t)i) ^ salt) < below ? 0 : kept;
}

/* fill(out, starts, run, begin, count, key, below, kept): elements begin to begin + count of a piece whose r-th run of
 * `run` elements has the global indices from starts[r] on. With `kept` 0 it writes the bits. Otherwise it writes 0 where
 * they are less than `below`, and `kept` elsewhere. */
static PyObject *fill(PyObject *self, PyObject *args) {
    unsigned long long out_address, starts_address, key;
    long long run, begin, count;
    unsigned int below, kept;
    if (!PyArg_ParseTuple(args, "KKLLLKII", &out_address, &starts_address, &run, &begin, &count, &key, &below, &kept))
        return NULL;
    uint32_t *out = (uint32_t *)(uintptr_t)out_address;
    const int64_t *starts = (const int64_t *)(uintptr_t)starts_address;
    Py_BEGIN_ALLOW_THREADS
    while (count > 0) {
        uint64_t index = (uint64_t)(starts[begin / run] + begin % run);
        int64_t length = run - begin % run, to_carry = (1ll << 32) - (uint32_t)index;
        if (length > count) length = count;
        if (length > to_carry) length = to_carry;
        uint32_t first = (uint32_t)index + (uint32_t)key;
        uint32_t salt = (uint32_t)(key >> 32) + (uint32_t)(index >> 32) * 0x61c88647u;
        if (kept) fill_mask(out, length, first, salt, below, kept);
        else fill_bits(out, length, first, salt);
        out += length, begin += length, count -= length;
    }
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"fill", fill, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_random", NULL, 0, methods, NULL, NULL, NULL, NULL};

PyMODINIT_FUNC PyInit__random(void) { return PyModule_Create(&module); }
