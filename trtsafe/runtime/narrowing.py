"""Narrows int64 inputs to the int32 that TensorRT 8 takes, on the GPU and within CUDA graphs.

A two-dimensional copy can do that too, but takes longer with each row.
"""

from __future__ import annotations

import struct
from itertools import starmap
from typing import Sequence

from . import driver

_MOST_TENSORS = 8  # in one launch, whose grid has a row for each
_TENSOR = struct.Struct("3Q")  # the target, the source, and the target's count of bytes
PTX = b"""
.version 6.0
.target sm_50
.address_size 64

.visible .entry narrow(.param .align 8 .b8 parameters[192])
{
    .reg .pred %done;
    .reg .u32 %row, %block, %width, %thread, %value;
    .reg .u64 %entry, %target, %source, %count, %index;

    mov.u32 %row, %ctaid.y;
    mov.u64 %entry, parameters;
    mad.wide.u32 %entry, %row, 24, %entry;
    ld.param.u64 %target, [%entry];
    ld.param.u64 %source, [%entry+8];
    ld.param.u64 %count, [%entry+16];
    shr.u64 %count, %count, 2;
    mov.u32 %block, %ctaid.x;
    mov.u32 %width, %ntid.x;
    mov.u32 %thread, %tid.x;
    cvt.u64.u32 %index, %thread;
    mad.wide.u32 %index, %block, %width, %index;
    setp.ge.u64 %done, %index, %count;
    @%done ret;
    mad.lo.u64 %source, %index, 8, %source;
    mad.lo.u64 %target, %index, 4, %target;
    ld.global.u32 %value, [%source];
    st.global.u32 [%target], %value;
    ret;
}
"""


def narrow(device: driver.Device, copies: Sequence[tuple[int, int, int]], stream: int) -> None:
    """Queues copies of each value's lower half. The device's context must be current.

    Each copy has a target, a source, and the target's count of bytes, which is not 0.
    """
    for start in range(0, len(copies), _MOST_TENSORS):
        own = copies[start : start + _MOST_TENSORS]
        parameters = b"".join(starmap(_TENSOR.pack, own)).ljust(_MOST_TENSORS * _TENSOR.size, b"\0")
        kernel, count = driver.kernel(device.context, PTX, b"narrow"), max(size for _, _, size in own) // 4
        driver.launch_elementwise(kernel, count, parameters, stream, rows=len(own))
