# The primitives of simd.h. Cython takes `vec` and `bits` for scalars, which gives them C's operators.
cdef extern from "simd.h" nogil:
    enum:
        DOUBLE
        LANES
        REGISTERS
        BYTE_OFFSET
    ctypedef double real
    ctypedef float vec
    ctypedef int bits
    ctypedef int ints
    vec load(const real* p)
    void store(real* p, vec v)
    vec load_part(const real* p, int n)
    void store_part(real* p, vec v, int n)
    bits first_lanes(int n)
    void prefetch(const void* p)
    vec splat(real s)
    real lane(vec v, int i)
    bits as_bits(vec v)
    vec as_vec(bits b)
    vec to_real(bits b)
    bits less(vec a, vec b)
    bits equal(vec a, vec b)
    vec pick(bits mask, vec a, vec b)
    vec magnitude(vec v)
    vec at_least(vec v, vec low)
    vec at_most(vec v, vec high)
    vec root(vec v)
    vec muladd(vec a, vec b, vec c)
    vec swap_lanes(vec v, int distance)
    bits lanes_with(int bit)
    ints splat_pair(const real* p)
    ints as_ints(vec v)
    ints dot_pairs(ints a, ints b, ints total)
    ints dot_quads(ints a, ints w, ints total)
    ints splat_int(int n)
    void store_low_bytes(int8_t* p, vec v)
    vec sums_to_real(ints sums)
    void store_low_halves(int16_t* p, vec v)


cdef inline real* row_of(Rows rows, Py_ssize_t row) noexcept nogil:
    return <real*>(rows.data + row * rows.stride)


cdef inline vec get(const real* p, Py_ssize_t n) noexcept nogil:
    """Load min(n, LANES) elements."""
    return load(p) if n >= LANES else load_part(p, n)


cdef inline void put(real* p, vec v, Py_ssize_t n) noexcept nogil:
    """Store min(n, LANES) elements."""
    if n >= LANES:
        store(p, v)
    else:
        store_part(p, v, n)


cdef inline vec clamp(vec v, real low, real high) noexcept nogil:
    return at_most(at_least(v, splat(low)), splat(high))


cdef inline vec larger(vec a, vec b) noexcept nogil:
    """The maximum, NaN if either is."""
    return pick(equal(b, b), at_least(a, b), b)


cdef inline real across(vec v, const bint largest) noexcept nogil:
    """The sum or the maximum of the lanes, in a fixed order."""
    cdef int level
    for level in range(4):
        if 1 << level < LANES:
            v = larger(v, swap_lanes(v, 1 << level)) if largest else v + swap_lanes(v, 1 << level)
    return lane(v, 0)
