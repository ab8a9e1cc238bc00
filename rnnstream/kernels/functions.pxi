# The elementwise functions, and the derivatives of those with one operand.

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
        return with_sign_of(floored(magnitude(x)), x)
    elif function == Function.FLOOR:
        return floored(x)
    elif function == Function.ROUND:
        return rounded(x)
    elif function == Function.SHORTEN:
        return shortened(x, a, b)
    elif function == Function.SIGN:
        return pick(less(zero, magnitude(x)), with_sign_of(one, x), x)
    elif function == Function.FINITE:
        return pick(less(magnitude(x), splat(INFINITY)), x, zero)
    elif function == Function.EXPM1:
        return exponential(x, True)
    elif function == Function.LOG1P:
        return log_one_plus_any(x)
    elif function == Function.SIN:
        return sine(x, False)
    elif function == Function.COS:
        return sine(x, True)
    elif function == Function.ERF:
        return error_function(x)
    elif function == Function.GELU:
        return x * normal_share(x)
    elif function == Function.SILU:
        return x * exact_sigmoid(x)
    elif function == Function.SELU:
        return b * pick(less(x, zero), a * exponential(x, True), x)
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
    elif function == Function.LESS_EQUAL:
        return pick(less(x, a) | equal(x, a), one, zero)
    elif function == Function.EQUAL:
        return pick(equal(x, a), one, zero)
    elif function == Function.NOT_EQUAL:
        return pick(equal(x, a), zero, one)
    elif function == Function.KEEP:
        return pick(equal(a, zero), zero, x)
    elif function == Function.DROP:
        return pick(equal(a, zero), x, zero)
    elif function == Function.TIMES:
        return pick(equal(x, zero) | equal(a, zero), zero, x * a)
    elif function == Function.ATAN2:
        return angle(x, a)
    elif function == Function.FMOD:
        return by_lane_pairs(fmod, x, a)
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
    """The derivative at x, where its value is y."""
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
    elif function == Function.GELU:
        return muladd(x * splat(0.3989422804014327), exponential(x * x * splat(-0.5), False), normal_share(x))
    elif function == Function.SILU:
        return exact_sigmoid(x) * muladd(x, exact_sigmoid(-x), one)
    elif function == Function.SELU:
        return b * pick(less(zero, x), one, a * exponential(x, False))
    elif function in (Function.IDENTITY, Function.SHORTEN, Function.FINITE):
        return one
    elif function == Function.SQRT:
        return splat(0.5) / y
    elif function == Function.ABS:
        return evaluate(Function.SIGN, x, a, b)
    elif function == Function.EXP:
        return y
    elif function == Function.EXPM1:
        return exponential(x, False)
    elif function == Function.LOG:
        return one / x
    elif function == Function.LOG1P:
        return one / (one + x)
    elif function == Function.SIN:
        return sine(x, True)
    elif function == Function.COS:
        return -sine(x, False)
    elif function == Function.ERF:
        return splat(1.1283791670955126) * exponential(-x * x, False)
    elif function == Function.CLIP:
        return pick(equal(x, y), one, zero)
    elif function in (Function.TRUNCATE, Function.FLOOR, Function.ROUND, Function.SIGN):
        return zero
    return splat(NAN)
