# The primitives of simd.h. Cython takes `vec` and `bits` for scalars, which gives them C's operators.
cdef extern from "simd.h" nogil:
    enum:
        DOUBLE
        LANES
        REGISTERS
    ctypedef double real
    ctypedef float vec
    ctypedef int bits
    vec load(const real* p)
    void store(real* p, vec v)
    vec load_part(const real* p, int n)
    void store_part(real* p, vec v, int n)
    bits first_lanes(int n)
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
    vec splat_pair(const real* p)
    vec dot_pairs(vec a, vec b, vec total)
    void store_shorts(int16_t* p, vec v)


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
    cdef real lanes[2 * LANES]
    cdef int half = LANES // 2
    store(lanes + LANES, splat(0))
    while half:
        store(lanes, v)
        v = larger(v, load(lanes + half)) if largest else v + load(lanes + half)
        half //= 2
    return lane(v, 0)
