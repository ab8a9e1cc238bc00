# Joins short elementwise steps that follow each other, so that one frame takes them in one call.

cdef enum:
    WIDEST_FUSED = 8  # vectors


cdef struct Fused:
    Step step
    Step* steps  # as they were, for several frames
    Instruction* instructions
    Py_ssize_t count


cdef void run_fused(const Step* step, Chunk* chunk) noexcept nogil:
    cdef const Fused* s = <const Fused*>step
    if chunk.steps * chunk.rows == 1:
        step.kernels.apply_each(s.instructions, s.count, chunk.values)
    else:
        run_steps(s.steps, chunk)


cdef inline bint is_short_elementwise(const Step* step) noexcept nogil:
    cdef const Rowwise* s = <const Rowwise*>step
    if not step or step.run != run_rowwise or s.compute != compute_elementwise:
        return False
    return step.slots == s.out.rows == 1 and s.out.width <= WIDEST_FUSED * step.kernels.lanes


cdef inline Place place_of(Operand operand) noexcept nogil:
    return Place(operand.value, operand.offset, operand.varies)


cdef Step* fused_from(Reader* r, Step* first) noexcept nogil:
    """The step that stands for `first` and for as many after it as can join."""
    cdef Step* last = first
    cdef Py_ssize_t index, count = 1
    while is_short_elementwise(last.next):
        last, count = last.next, count + 1
    cdef Fused* s = <Fused*>new_step(r, sizeof(Fused), run_fused)
    s.instructions = <Instruction*>allocate(r, count * sizeof(Instruction))
    if r.problem:
        return first
    s.steps, s.count, s.step.next, last.next = first, count, last.next, NULL
    cdef const Rowwise* one = <const Rowwise*>first
    for index in range(count):
        s.instructions[index] = Instruction(
            one.formula, place_of(one.a), place_of(one.b), place_of(one.out), one.out.width
        )
        one = <const Rowwise*>one.step.next
    return &s.step


cdef void fuse(Reader* r, Step** link) noexcept nogil:
    while link[0]:
        if is_short_elementwise(link[0]):
            link[0] = fused_from(r, link[0])
        link = &link[0].next
