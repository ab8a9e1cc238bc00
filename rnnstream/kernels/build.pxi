# One build of the kernels. setup.py compiles this file once per instruction set and precision,
# and renames `fill_table` each time.
from libc.float cimport FLT_MIN
from libc.math cimport INFINITY, NAN, atan2, cos, erf, erfc, fmod, pow, sin, sqrt
from libc.stdint cimport int8_t, int16_t, int32_t

from rnnstream.kernels.structs cimport (
    BACKWARDS, DISTANT, BackwardBatch, Batch, Formula, Function, Gates, Kernels, Moves, Packed, Reduction, Rows,
    Instruction, Place, SmallSweep, from_row, rows_at
)

include "vectors.pxi"
include "elementary.pxi"
include "functions.pxi"
include "product.pxi"
include "arrays.pxi"
include "cells/shared.pxi"
include "cells/lstm.pxi"
include "cells/gru.pxi"
include "cells/sru.pxi"
include "cells/rnn.pxi"
include "cells/small.pxi"


cdef public void fill_table(void* table) noexcept nogil:
    (<Kernels*>table)[0] = Kernels(
        itemsize=sizeof(real), lanes=LANES, panel=PANEL * LANES, byte_offset=BYTE_OFFSET,
        pack=pack, product=product, multiply_adds=multiply_adds, blend_rows=blend_rows,
        apply=apply, apply_each=apply_each, chain=chain, reduce=reduce,
        copy=copy, transpose=transpose_rows, rearrange=rearrange,
        small_size=small_size, pack_small=pack_small, sweep_small=sweep_small,
        lstm=lstm, gru_reset=gru_reset, gru=gru, sru=sru, rnn=rnn,
        lstm_backward=lstm_backward, gru_backward=gru_backward, gru_reset_backward=gru_reset_backward,
        sru_backward=sru_backward, rnn_backward=rnn_backward,
    )
