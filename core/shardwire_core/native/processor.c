/* Finds out which instructions the loops may use. One wheel serves every processor. */

#include "loops.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

bool use_avx2;

/* Asks the processor itself: __builtin_cpu_supports needs a library that not all compilers link. */
bool has_avx2(void) {
#ifdef __x86_64__
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return false;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    bool system_saves_registers = (a & 6) == 6;
    return system_saves_registers && __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & bit_AVX2);
#else
    return false;
#endif
}

static PyObject *run_portably(PyObject *Py_UNUSED(module), PyObject *portable) {
    use_avx2 = portable != Py_True && has_avx2();
    Py_RETURN_NONE;
}

PyMethodDef processor_functions[] = {{"run_portably", run_portably, METH_O, NULL}, {0}};
