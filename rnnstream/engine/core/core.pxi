from libc.math cimport INFINITY, fabs, floor, isfinite, rint, sqrt
from libc.stdint cimport int16_t, int32_t
from libc.stdlib cimport free, llabs, malloc
from libc.string cimport memcpy, memmove, memset

from rnnstream.engine.core.gemm cimport Factor, Gemm, GemmFunction
from rnnstream.engine.core.records cimport CellKind, Form, Format, Kind, Role
from rnnstream.engine.core.sequence cimport (
    FLOAT32, INT32, Call, Element, Sequence, convert_frame, is_dense, is_live, is_reset, new_call, state_of, strided
)
from rnnstream.engine.core.structs cimport (
    Chunk, Flow, Host, Part, Pass, Passes, Port, Relay, Scratch, Step, Table, Value, Watch, Workspace, interrupted
)
from rnnstream.kernels.structs cimport (
    BACKWARDS, DISTANT, FLUSH_SUBNORMALS, BackwardBatch, Batch, Formula, Function, Gates, Kernels, Moves, Packed,
    Instruction, Place, Reduction, Rows, SmallSweep, fetch_line, float_mode, from_byte, from_row, no_rows, publish,
    release, rows_at, set_float_mode, try_claim
)

include "rnnstream/engine/core/reader.pxi"
include "rnnstream/engine/core/matrix.pxi"
include "rnnstream/engine/core/steps.pxi"
include "rnnstream/engine/core/fusion.pxi"
include "rnnstream/engine/core/memories.pxi"
include "rnnstream/engine/core/cells.pxi"
include "rnnstream/engine/core/recurrence.pxi"
include "rnnstream/engine/core/driver.pxi"
include "rnnstream/engine/core/loader.pxi"
include "rnnstream/engine/core/flow.pxi"
