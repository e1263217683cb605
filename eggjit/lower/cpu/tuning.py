"""Every figure that the CPU schedules can be tuned by. Costs are in slots: the time of one simple vector op."""

from typing import NamedTuple


class Machine(NamedTuple):
    vector_bytes: int
    registers: int
    has_nan_max: bool = False  # whether one instruction gives a maximum that keeps NaN and orders zeros


NOMINAL = Machine(64, 32)  # settings and estimates are for this one, so that they do not depend on the host

# Instructions
MOVE = 1.0  # a vector load. Loads run beside arithmetic, so the slower of the two sets the pace...
OVERLAP = 0.2  # ...plus this share of the faster. The same holds for memory traffic and computing.
STORE = 2.0
GATHER = 3.0  # for each lane
SCATTER = 6.0  # for each lane
SHUFFLED = 0.6  # for each lane of a vector that is transposed in registers
LIBRARY_CALL = 150.0  # for each lane
REMAINDER = 20.0  # of floats, for which XLA calls the library
INTEGER_DIVISION = 16.0  # for each lane
ROUNDING = 4.0  # after an op on 16-bit floats
LATENCY = 10.0  # of one step of an accumulator, with some slack
STALL = 1.0  # what a long dependent chain loses when no other is interleaved with it
LONG_CHAIN = 8.0
LONG_BODY = 14.0
RAGGED = 0.03  # the share lost to a step that leaves a remainder: a stage can then not work in place
UNBLOCKED = 0.25  # the share lost by a sum that cannot go in cache-sized blocks
SPILL = 3.0  # for each register too many
EXTREME = 4.0  # a step of a running maximum or minimum
ITERATION = 0.7
LOOP = 12.0  # starting and leaving one
LANE_FOLD = 12.0  # folding a vector to one lane

# Code
BODY = 250  # instructions in a stage
STAGE = 600  # the same for one with a product or a nested reduction, whose inner loop is a small part of it
SPLIT_SIZE = 40  # instructions for the loops that a sum in memory adds
COMPILING = 150.0  # what an instruction must save in one call to be worth compiling...
COMPILING_SHARE = 2e-5  # ...plus this share of the kernel's work
VECTOR_COPIES = (1, 2, 3, 4)
PARTNER_COPIES = (1, 2, 3, 4, 5, 6, 8, 12)
COPY_REGISTERS = 4  # for each copy whose instructions are interleaved with others
CHAINS = 4  # accumulators for a nested reduction along its own vectors

# Blocks
SUM_BLOCK = 128  # terms that one accumulator adds in a row, or the square root of their number if that is more
CACHE_BLOCK = 64  # steps of a sum over scratch, or of a matrix product, whose operands stay in the first-level cache
STREAM_BLOCK = 8  # rows of an array in memory that are summed side by side
BAND_GRAIN = 32  # a band starts and ends on a multiple of this

# Tiles
FIRST_LEVEL = 32 << 10  # bytes
LINE = 64
ACROSS_TILE = 64  # rows
PRODUCT_TILE = 48  # rows, along, where they share the other operand of a matrix product
ALONG_TILE = 4
STREAM_TILE = 1024  # rows, where they are adjacent in memory
MAX_TILE = 4096
TILE_WORK = 8_000.0  # a tile grows until it has this much to do
TILE = 60.0  # starting one
SHORT_RUN = 128  # bytes' worth of time lost at each jump in memory
PREFETCH_FROM = 1 << 20  # bytes. A tile of a larger array is fetched during a pass that does not need it.
MAX_SCRATCH = 1 << 28  # bytes a worker

# Tasks
MIN_TILES = 8  # tiles shrink until there are this many
MAX_TASKS = 256
MAX_PARTIALS = 64
PARTIAL_BYTES = 1 << 26  # in all, unless there are only a few
PARTIAL_SHARE = 0.04  # of the time may go to partial results, beyond one for each core
PARTIAL_PASSES = 3  # how often one goes through memory
FEW_PARTIALS = 8  # up to this many are added as slices, which XLA runs faster than a reduction
TASK_WORK = 30_000.0
WORKER_WORK = 150_000.0  # a thread is woken for each such amount
BYTE = 0.4  # slots for each byte of main memory, in counting workers
LIBRARY_LEAD = 1.1  # XLA's matrix products are at least this much faster than ours
