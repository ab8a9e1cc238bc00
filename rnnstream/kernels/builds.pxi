# The builds of the kernels, best first. "portable16" is the 16-lane code on any processor, which only test builds have.
from libc.string cimport strcmp


cdef extern from "cpu.h" nogil:
    bint has_avx2()
    bint has_avx512()
    bint has_vnni()
    bint has_dotprod()


cdef extern from "builds.h" nogil:
    enum: RS_PORTABLE16
    void rnnstream_avx512vnni_float32(void* table)
    void rnnstream_avx512_float32(void* table)
    void rnnstream_avx2_float32(void* table)
    void rnnstream_dotprod_float32(void* table)
    void rnnstream_baseline_float32(void* table)
    void rnnstream_portable16_float32(void* table)
    void rnnstream_avx512_float64(void* table)
    void rnnstream_avx2_float64(void* table)
    void rnnstream_baseline_float64(void* table)
    void rnnstream_portable16_float64(void* table)


cdef enum:
    N_BUILDS = 6


cdef const char* name_of_build(int build) noexcept nogil:
    """NULL if this processor or this installation lacks it."""
    cdef const char* names[N_BUILDS]
    cdef bint works[N_BUILDS]
    names[:] = [b"avx512vnni", b"avx512", b"avx2", b"dotprod", b"baseline", b"portable16"]
    works[:] = [has_vnni(), has_avx512(), has_avx2(), has_dotprod(), True, RS_PORTABLE16]
    return names[build] if works[build] else NULL


cdef int chosen_build(const char* request) noexcept nogil:
    """The one of that name, or else the best."""
    cdef int build, best = -1
    for build in range(N_BUILDS - 1, -1, -1):
        if name_of_build(build):
            if request and strcmp(request, name_of_build(build)) == 0:
                return build
            best = build
    return best


cdef inline void fill_float32(int build, void* table) noexcept nogil:
    (
        rnnstream_avx512vnni_float32 if build == 0 else rnnstream_avx512_float32 if build == 1
        else rnnstream_avx2_float32 if build == 2 else rnnstream_dotprod_float32 if build == 3
        else rnnstream_baseline_float32 if build == 4 else rnnstream_portable16_float32
    )(table)


cdef inline void fill_float64(int build, void* table) noexcept nogil:
    (
        rnnstream_avx512_float64 if build <= 1 else rnnstream_avx2_float64 if build == 2
        else rnnstream_baseline_float64 if build <= 4 else rnnstream_portable16_float64
    )(table)
