/* Puts the module together. */

#include "loops.h"

static int add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return result;
}

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shardwire_core.native._loops",
    .m_size = -1, /* a signal handler belongs to the whole process */
};

__attribute__((visibility("default"))) PyObject *PyInit__loops(void) {
    PyMethodDef *tables[] = {mappings_functions, permute_functions, processor_functions,
                             receive_functions,  records_functions, status_functions,
                             system_functions,   workers_functions};
    use_avx2 = has_avx2();
    PyObject *module = PyModule_Create(&definition);
    bool failed = !module || add_type(module, &mappings_spec) || add_type(module, &blank_spec);
    for (size_t at = 0; !failed && at < sizeof tables / sizeof *tables; at++)
        failed = PyModule_AddFunctions(module, tables[at]);
    if (failed) Py_CLEAR(module);
    return module;
}
