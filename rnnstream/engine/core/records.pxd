# The numbers in a plan that name things. Saved files hold them, so a change needs a new PLAN_VERSION.

cpdef enum Format:
    PLAN_VERSION = 1
    COUNTER_BASE = 1048576  # a count is kept as count // BASE and count % BASE, which are exact in float32


cpdef enum Form:
    # Of a matrix.
    PACKED
    PLAIN  # read in place at every call, so it sees later changes
    INT16
    INT8


cpdef enum Role:
    # Of a value.
    LOCAL
    CONSTANT
    READ  # from a sequence
    WRITE  # to a sequence, with zeros for the frames that are not live
    KEEP_LAST  # each live frame overwrites the one before


cpdef enum Kind:
    # Of a step. The function that reads each says what its record holds.
    PRODUCT
    PAIR_PRODUCT
    ELEMENTWISE
    CHAIN
    REDUCE
    LOOKUP
    UNLOOKUP
    EXACT
    COPY
    CLEAR
    HISTORY
    COUNTER
    RUNNING
    SEED
    UNSEED
    HELD
    LOOP
    RECURRENCE


cpdef enum CellKind:
    LSTM
    GRU
    RNN
    SRU
