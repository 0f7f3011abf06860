"""XLA's call frame, which hands a custom call its buffers and its threads.

It is a tree of C structs, read here as 8-byte words. A wrong offset would be a crash that nothing catches, so the
header that jaxlib ships is compared with these layouts before any kernel is loaded.
"""

import re
from typing import Any

from ..native.lanes import minimum, row, span_at, where
from ..native.values import FLOAT32, INT32, INT64, Span, traced

MAJOR, MINOR = 0, 4
"""The version of the interface that kernels are written for. Later minor versions only append fields."""

_START = "size_t struct_size; InternalExtension* extension_start; "
_FUNCTIONS = (
    "Error_Create Error_GetDetails Error_Destroy Handler_Register Stream_Get Type_Register InvokeContext_Get "
    "State_Set State_Get DeviceMemory_Allocate DeviceMemory_Free ThreadPool_Schedule"
)
_LAYOUTS = {
    "InternalExtension": "size_t struct_size; InternalExtension_Type type; struct InternalExtension* next; }",
    "Api_Version": _START + "int major_version; int minor_version; }",
    "Metadata": "size_t struct_size; Api_Version api_version;",
    "Metadata_Extension": "InternalExtension extension_base; Metadata* metadata;",
    "Buffer": _START + "DataType dtype; void* data; int64_t rank; int64_t* dims;",
    "Args": _START + "int64_t size; ArgType* types; void** args; }",
    "Rets": _START + "int64_t size; RetType* types; void** rets; }",
    "CallFrame": _START + "const Api* api; InvokeContext* ctx; ExecutionStage stage; Args args; Rets rets;",
    "Error_Create_Args": _START + "const char* message; Error_Code errc; }",
    "Error_Destroy_Args": _START + "Error* error; }",
    "ThreadPool_Schedule_Args": _START + "InvokeContext* ctx; Task* task; void* data; }",
    "Api": _START
    + "Api_Version api_version; const InternalApi* internal_api; "
    + " ".join(f"_API_STRUCT_FIELD({name});" for name in _FUNCTIONS.split()),
}

# Words of the call frame.
EXTENSION, API, CONTEXT = 1, 2, 3
ARGUMENTS, RESULTS = 5, 10  # Where each list starts: its struct's size, an extension, a count, types, and buffers.
FRAME_WORDS, LIST_WORDS = 15, 5
# Words of the table of functions.
CREATE_ERROR, DESTROY_ERROR, SCHEDULE = 6, 8, 17


def is_known(header: str) -> bool:
    """Whether the text of XLA's `c_api.h` declares what kernels expect."""
    text = " ".join(re.sub(r"//.*|XLA_FFI_", "", header).split())
    version = re.search(r"#define API_MAJOR (\d+) #define API_MINOR (\d+)", text)
    if not version or int(version[1]) != MAJOR or int(version[2]) < MINOR or "Extension_Metadata = 1," not in text:
        return False
    return all(f"struct {name} {{ {fields}" in text for name, fields in _LAYOUTS.items())


@traced
def words(address: Any, count: Any) -> Span:
    return span_at(address, count, INT64)


def _buffer(frame: Any, number: Any) -> Span:
    """Arguments and results are numbered together, from 0. The schedule, which XLA passes first, is number -1."""
    call = words(frame, FRAME_WORDS)
    is_result = number + 1 >= call[ARGUMENTS + 2]
    side = where(is_result, RESULTS, ARGUMENTS)
    buffers = words(call[side + 4], call[side + 2])
    return words(buffers[number + 1 - where(is_result, call[ARGUMENTS + 2], 0)], 6)


@traced
def size(frame: Any, number: Any, axis: Any) -> Any:
    """Of one axis of a buffer."""
    buffer = _buffer(frame, number)
    return words(buffer[5], buffer[4])[axis]


@traced
def address(frame: Any, number: Any) -> Any:
    return _buffer(frame, number)[3]


def _span(frame: Any, number: Any, element: Any) -> Span:
    buffer, count = _buffer(frame, number), 1
    for axis in range(4):  # Buffers have from one to four axes.
        count *= where(buffer[4] > axis, words(buffer[5], buffer[4])[minimum(axis, buffer[4] - 1)], 1)
    return span_at(buffer[3], count, element)


@traced
def floats(frame: Any, number: Any) -> Span:
    return _span(frame, number, FLOAT32)


@traced
def ints(frame: Any, number: Any) -> Span:
    return _span(frame, number, INT32)


@traced
def row_of(frame: Any, number: Any, index: Any) -> Span:
    """Of a matrix of int32."""
    return row(ints(frame, number), index, size(frame, number, 1))
