# Exponentials, logarithms, trigonometry and rounding on vectors. Each passes NaN through.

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


cdef inline vec with_sign_of(vec size, vec x) noexcept nogil:
    return as_vec(as_bits(size) | (as_bits(x) & as_bits(splat(-0.0))))


cdef inline vec rounded(vec x) noexcept nogil:
    """To the nearest whole number, and to the even one of two."""
    cdef vec size = magnitude(x), all_whole = splat(2.0 ** 52 if DOUBLE else 2.0 ** 23)
    return pick(less(size, all_whole), with_sign_of((size + all_whole) - all_whole, x), x)


cdef inline vec floored(vec x) noexcept nogil:
    return pick(less(x, rounded(x)), rounded(x) - splat(1), rounded(x))


cdef inline vec shortened(vec x, vec digits, vec smallest) noexcept nogil:
    """Rounded to a float with `digits` bits after its point, whose smallest normal number is `smallest`."""
    cdef vec unit = at_least(as_vec(as_bits(x) & as_bits(splat(INFINITY))), smallest) * power_of_two(-digits)
    return pick(less(magnitude(x), splat(INFINITY)), rounded(x / unit) * unit, x)


ctypedef double (*Scalar)(double x) noexcept nogil
ctypedef double (*ScalarPair)(double a, double b) noexcept nogil


cdef vec by_lanes(Scalar function, vec x) noexcept nogil:
    cdef real lanes[LANES]
    cdef int i
    for i in range(LANES):
        lanes[i] = function(lane(x, i))
    return load(lanes)


cdef vec by_lane_pairs(ScalarPair function, vec a, vec b) noexcept nogil:
    cdef real lanes[LANES]
    cdef int i
    for i in range(LANES):
        lanes[i] = function(lane(a, i), lane(b, i))
    return load(lanes)


cdef inline vec power(vec a, vec b) noexcept nogil:
    if DOUBLE:
        return by_lane_pairs(pow, a, b)
    cdef vec one = splat(1), size = exponential(b * logarithm(magnitude(a)), False), half = b * splat(0.5)
    size = pick(equal(b, splat(0)) | equal(magnitude(a), one), one, size)
    cdef vec of_whole = pick(equal(rounded(half), half), size, with_sign_of(size, a))
    cdef bits has_no_root = less(a, splat(0)) & less(splat(-INFINITY), a)
    return pick(equal(rounded(b), b), of_whole, pick(has_no_root, splat(NAN), size))


cdef inline vec sine(vec x, const bint cosine) noexcept nogil:
    """(-1)^n sin(x - n pi), with pi in three parts whose products are exact below 8192."""
    if DOUBLE:
        return by_lanes(cos if cosine else sin, x)
    cdef vec n = nearest(muladd(x, splat(0.3183098861837907), splat(0.5 * cosine))), m = n - splat(0.5 * cosine)
    cdef vec r = muladd(m, splat(-9.67502593994140625e-4), muladd(m, splat(-3.140625), x))
    r = muladd(m, splat(-1.5099579909783765e-7), r)
    r = r * quartic(r * r, -0.166666561, 0.00833301296, -0.000198065403, 2.59994403e-06)
    r = as_vec(as_bits(r) ^ (as_bits(n + rounder()) << 31))
    if across(magnitude(x), True) < 8192:
        return r
    return pick(less(magnitude(x), splat(8192)), r, by_lanes(cos if cosine else sin, x))


cdef inline vec angle(vec y, vec x) noexcept nogil:
    """atan2, from a minimax fit of the arctangent on [0, 1]."""
    if DOUBLE:
        return by_lane_pairs(atan2, y, x)
    cdef bits steep = less(magnitude(x), magnitude(y))
    cdef vec low = magnitude(pick(steep, x, y)), high = magnitude(pick(steep, y, x))
    cdef vec t = pick(equal(low, high), pick(equal(low, splat(0)), low, splat(1)), low / high), s = t * t
    cdef vec tail = splat(0.106409332) * quartic(s, -0.705228817, 0.401200696, -0.151007581, 0.0267822968)
    t = t * muladd(s * s * s * s, tail, quartic(s, -0.333330733, 0.199926194, -0.142036443, 0))
    t = pick(steep, splat(1.5707963267948966) - t, t)
    return with_sign_of(pick(less(with_sign_of(splat(1), x), splat(0)), splat(3.141592653589793) - t, t), y)


cdef inline vec gaussian_tail(vec x) noexcept nogil:
    """erfc(x) for x >= 0, as e^(-x^2) times a minimax fit in 1 / (1 + x / 2)."""
    cdef vec t = splat(2) / (splat(2) + x)
    cdef vec high = splat(-0.0268569916) * quartic(t, -10.3660836, 18.1513824, -10.6011655, 2.20045770)
    cdef vec low = splat(0.282086221) * quartic(t, 1.00103703, 0.861718194, 0.718876357, 0)
    return t * muladd(t * t * t * t, high, low) * exponential(-x * x, False)


cdef inline vec error_function(vec x) noexcept nogil:
    if DOUBLE:
        return by_lanes(erf, x)
    cdef vec near = x * splat(1.12837917) * quartic(x * x, -0.333333064, 0.0999914133, -0.0237129371, 0.00418120982)
    return pick(less(magnitude(x), splat(0.5)), near, with_sign_of(splat(1) - gaussian_tail(magnitude(x)), x))


cdef inline vec normal_share(vec x) noexcept nogil:
    """The share of the standard normal distribution that lies below x."""
    if DOUBLE:
        return splat(0.5) * by_lanes(erfc, x * splat(-0.7071067811865476))
    cdef vec tail = splat(0.5) * gaussian_tail(magnitude(x) * splat(0.7071067811865476))
    return pick(less(x, splat(0)), tail, splat(1) - tail)


cdef inline vec log_one_plus_any(vec u) noexcept nogil:
    return pick(less(magnitude(u), splat(0.5)), log_one_plus(u), logarithm(splat(1) + u))
