# Elementwise functions and their derivatives. Each passes NaN through.

cdef inline int mantissa_bits() noexcept nogil:
    return 52 if DOUBLE else 23


cdef inline vec rounder() noexcept nogil:
    """Adding this leaves the nearest integer in the low bits of the sum."""
    return splat(1.5 * 2.0 ** 52 if DOUBLE else 1.5 * 2.0 ** 23)


cdef inline vec nearest(vec x) noexcept nogil:
    return (x + rounder()) - rounder()


cdef inline vec power_of_two(vec n) noexcept nogil:
    return as_vec((as_bits(n + rounder()) << mantissa_bits()) + as_bits(splat(1)))


cdef inline vec exponential(vec x, const bint minus_one) noexcept nogil:
    """e^x or e^x - 1, as 2^n e^r with |r| <= ln(2) / 2 and Taylor's series for e^r."""
    cdef int term
    cdef double factorial = 6227020800.0 if DOUBLE else 5040.0
    x = clamp(x, -750 if DOUBLE else -105, 750 if DOUBLE else 105)
    cdef vec n = nearest(x * splat(1.4426950408889634))
    # ln(2) in two parts, the first short enough for an exact product.
    cdef vec r = muladd(n, splat(2.1219444005469057e-4), muladd(n, splat(-0.693359375), x))
    cdef vec series = splat(1 / factorial)
    for term in range(13 if DOUBLE else 7, 1, -1):
        factorial /= term
        series = muladd(series, r, splat(1 / factorial))
    series = series * r
    # Scaling in two halves overflows and underflows exactly where the true value does.
    cdef vec half = nearest(n * splat(0.5))
    cdef vec result = (series + splat(1)) * power_of_two(half) * power_of_two(n - half)
    return pick(equal(n, splat(0)), series, result - splat(1)) if minus_one else result


cdef inline vec log_one_plus(vec u) noexcept nogil:
    """ln(1 + u) for -0.5 <= u <= 1, as the series of 2 atanh(u / (2 + u))."""
    cdef int term
    cdef vec s = u / (u + splat(2)), series = splat(0)
    for term in range(15 if DOUBLE else 6, -1, -1):
        series = muladd(series, s * s, splat(2.0 / (2 * term + 1)))
    return s * series


cdef inline vec logarithm(vec x) noexcept nogil:
    cdef bits exponent = (as_bits(x) - as_bits(splat(0.75))) >> mantissa_bits()
    cdef vec fraction = as_vec(as_bits(x) - (exponent << mantissa_bits()))
    cdef vec result = muladd(to_real(exponent), splat(0.6931471805599453), log_one_plus(fraction - splat(1)))
    result = pick(less(splat(0), x), result, pick(equal(x, splat(0)), splat(-INFINITY), splat(NAN)))
    return pick(equal(x, splat(INFINITY)), x, result)


cdef inline vec exact_tanh(vec x) noexcept nogil:
    cdef vec e = exponential(clamp(x + x, -40, 40), True)
    return e / (e + splat(2))


cdef inline vec exact_sigmoid(vec x) noexcept nogil:
    return splat(1) / (splat(1) + exponential(-x, False))


cdef inline vec quartic(vec s, double c1, double c2, double c3, double c4) noexcept nogil:
    """1 + c1 s + ... + c4 s^4, grouped to keep the dependency chain short."""
    cdef vec square = s * s
    cdef vec high = muladd(square, splat(c4), muladd(s, splat(c3), splat(c2)))
    return muladd(square, high, muladd(s, splat(c1), splat(1)))


# A gate multiplies values of any size, so these forms too keep their relative accuracy. They trade the last
# bits of the exact ones for a dependency chain half as long.
cdef inline vec gate_tanh(vec x) noexcept nogil:
    """A minimax fit of degree 9 over 8 on [0, 7.8], clamped where it evaluates to exactly 1."""
    if DOUBLE:
        return exact_tanh(x)
    x = clamp(x, -8.112109375, 8.112109375)
    cdef vec p = quartic(x * x, 0.134559378, 0.00358543335, 2.21364135e-05, 1.56050444e-08)
    return x * p / quartic(x * x, 0.467892677, 0.0262163989, 0.000343446067, 8.66651703e-07)


cdef inline vec logistic(vec x, const double gain, const bint complement) noexcept nogil:
    """sigmoid(gain x) or its complement, for gain x from -88.7 to 88, where the sigmoid is 0 and 1.

    e^-x = 2^n 2^r, and for |r| <= 1/2, 2^r = ((r + h)^2 + k) / ((r - h)^2 + k) within 4.4e-7 of itself.
    So the exponential shares the sigmoid's one division.
    """
    cdef vec h = splat(4.338919639587402), k = splat(6.212884320121226)
    cdef vec to_base_two = splat(-1.4426950408889634 * gain), biased = rounder() + splat(127)
    cdef vec shifted = muladd(x, to_base_two, biased), scale = as_vec(as_bits(shifted) << 23)
    cdef vec above = muladd(x, to_base_two, h) + (biased - shifted)
    cdef vec below = muladd(x, to_base_two, -h) + (biased - shifted)
    above, below = muladd(above, above, k), muladd(below, below, k)
    cdef vec total = muladd(above, scale, below)
    # Where the total overflows, this quotient is NaN and the sigmoid 0.
    return pick(equal(total, splat(INFINITY)), splat(1), above * scale / total) if complement else below / total


cdef inline vec gate_sigmoid(vec x) noexcept nogil:
    return exact_sigmoid(x) if DOUBLE else logistic(clamp(x, -88.7, 88), 1, False)


cdef inline vec sigmoid_complement(vec x, vec y) noexcept nogil:
    """1 - y for y = sigmoid(x). In float32 the difference would be mostly the rounding of y once y is near 1."""
    return splat(1) - y if DOUBLE else logistic(clamp(x, -88.7, 88), 1, True)


cdef inline vec truncated(vec x) noexcept nogil:
    cdef vec size = magnitude(x), all_whole = splat(2.0 ** 52 if DOUBLE else 2.0 ** 23)
    cdef vec whole = (size + all_whole) - all_whole
    whole = pick(less(size, whole), whole - splat(1), whole)
    return pick(less(size, all_whole), pick(less(x, splat(0)), -whole, whole), x)


cdef vec power(vec a, vec b) noexcept nogil:
    cdef real lanes[LANES]
    cdef int i
    for i in range(LANES):
        lanes[i] = pow(lane(a, i), lane(b, i))
    return load(lanes)


cdef inline vec evaluate(Function function, vec x, vec a, vec b) noexcept nogil:
    """`a` and `b` are alpha and beta, or `a` is the second operand."""
    cdef vec zero = splat(0), one = splat(1)
    if function == Function.TANH:
        return exact_tanh(x)
    elif function == Function.RELU:
        return at_least(x, zero)
    elif function == Function.SIGMOID:
        return exact_sigmoid(x)
    elif function == Function.AFFINE:
        return muladd(a, x, b)
    elif function == Function.LEAKY_RELU or function == Function.PRELU:
        return pick(less(x, zero), a * x, x)
    elif function == Function.THRESHOLD_RELU:
        return pick(less(x, a) | equal(x, a), zero, x)
    elif function == Function.SCALED_TANH:
        return a * exact_tanh(b * x)
    elif function == Function.HARD_SIGMOID:
        return clamp(muladd(a, x, b), 0, 1)
    elif function == Function.ELU:
        return pick(less(x, zero), a * exponential(x, True), x)
    elif function == Function.SOFTSIGN:
        x = clamp(x, -1e30, 1e30)
        return x / (one + magnitude(x))
    elif function == Function.SOFTPLUS:
        return at_least(x, zero) + log_one_plus(exponential(-magnitude(x), False))
    elif function == Function.SQRT:
        return root(x)
    elif function == Function.ABS:
        return magnitude(x)
    elif function == Function.EXP:
        return exponential(x, False)
    elif function == Function.LOG:
        return logarithm(x)
    elif function == Function.CLIP:
        return at_most(at_least(x, a), b)
    elif function == Function.TRUNCATE:
        return truncated(x)
    elif function == Function.ADD:
        return x + a
    elif function == Function.SUB:
        return x - a
    elif function == Function.MUL:
        return x * a
    elif function == Function.DIV:
        return x / a
    elif function == Function.POW:
        return power(x, a)
    elif function == Function.MIN:
        return -larger(-x, -a)
    elif function == Function.MAX:
        return larger(x, a)
    elif function == Function.LESS:
        return pick(less(x, a), one, zero)
    elif function == Function.NOT_EQUAL:
        return pick(equal(x, a), zero, one)
    elif function == Function.KEEP:
        return pick(equal(a, zero), zero, x)
    return x


cdef vec activate(const Formula* formula, vec x) noexcept nogil:
    """Any activation inside a cell."""
    if formula.function == Function.SIGMOID:
        return gate_sigmoid(x)
    if formula.function == Function.TANH:
        return gate_tanh(x)
    return evaluate(formula.function, x, splat(formula.alpha), splat(formula.beta))


cdef inline vec sigmoid_slope(vec x, vec y) noexcept nogil:
    return y * sigmoid_complement(x, y)


cdef inline vec tanh_slope(vec x, vec y) noexcept nogil:
    if DOUBLE:
        return muladd(-y, y, splat(1))
    cdef vec small = logistic(at_most(magnitude(x), splat(44.35)), -2, False)
    return small * muladd(small, splat(-4), splat(4))


cdef vec slope(const Formula* formula, vec x, vec y) noexcept nogil:
    """The derivative of an activation at x, where its value is y."""
    cdef Function function = formula.function
    cdef vec a = splat(formula.alpha), b = splat(formula.beta), zero = splat(0), one = splat(1)
    if function == Function.TANH:
        return tanh_slope(x, y)
    elif function == Function.RELU:
        return pick(less(zero, x), one, zero)
    elif function == Function.SIGMOID:
        return sigmoid_slope(x, y)
    elif function == Function.AFFINE:
        return a
    elif function == Function.LEAKY_RELU:
        return pick(less(x, zero), a, one)
    elif function == Function.THRESHOLD_RELU:
        return pick(less(a, x), one, zero)
    elif function == Function.SCALED_TANH:
        return a * b * tanh_slope(b * x, exact_tanh(b * x))
    elif function == Function.HARD_SIGMOID:
        # Not fused, so that the two corners count as inside.
        return pick(less(a * x, -b) | less(one - b, a * x), zero, a)
    elif function == Function.ELU:
        return pick(less(x, zero), a * exponential(x, False), one)
    elif function == Function.SOFTSIGN:
        return one / ((one + magnitude(x)) * (one + magnitude(x)))
    elif function == Function.SOFTPLUS:
        return exact_sigmoid(x)
    return one
