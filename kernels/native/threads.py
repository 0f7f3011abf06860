"""Runs a kernel's tasks on XLA's own threads.

A schedule is (workers, then the number of the task after each phase). Threads claim tasks in order, and a task
starts once the phases before its own are done. The calling thread works too, and only ever waits for tasks that are
running, so a busy pool delays nothing and cannot deadlock. A helper may start after the call has returned, which is
why the job is on the heap, and freed by whoever leaves it last.
"""

import sys
from typing import Any

from llvmlite import ir

from ..native import frame as xla
from ..native.frame import ints, words
from ..native.lanes import length
from ..native.values import INT32, INT64, Span, Value, cast, compiled, emitter, intrinsic, traced

# Words of a job.
_FRAME, _TASK, _TOTAL, _CLAIMED, _DONE, _WORKERS, _USERS, _FAILED = range(8)
_JOB_WORDS = 8
_INTERNAL_ERROR = 13
_ON_LINUX = sys.platform == "linux"
_MADV_HUGEPAGE = 14
_HUGE_PAGE = 2**21  # Bytes.

RUNNER_GLUE = r"""
@message = private constant [32 x i8] c"an mlpcm-jax CPU kernel failed.\00"
declare i32 @serve(ptr, ptr, i64, i64, i64, i64)
declare i32 @assist(ptr, ptr, i64)
define void @mlpcm_assist(i64 %job) {
  %unused = alloca i64
  call i32 @assist(ptr %unused, ptr %unused, i64 %job)
  ret void
}
define i64 @mlpcm_serve(i64 %frame, i64 %task) {
  %error = alloca i64
  %unused = alloca i64
  %assist = ptrtoint ptr @mlpcm_assist to i64
  %message = ptrtoint ptr @message to i64
  call i32 @serve(ptr %error, ptr %unused, i64 %frame, i64 %task, i64 %assist, i64 %message)
  %result = load i64, ptr %error
  ret i64 %result
}
"""
"""C entry points for `serve` and `assist`."""

KERNEL_GLUE = """
declare i32 @task(ptr, ptr, i64, i64, i64)
declare i64 @mlpcm_serve(i64, i64)
define i64 @handler(i64 %frame) {
  %task = ptrtoint ptr @task to i64
  %error = call i64 @mlpcm_serve(i64 %frame, i64 %task)
  ret i64 %error
}
"""
"""What XLA calls, for a kernel's `task(frame, number, worker)`."""


def _call(address: Any, result: ir.Type, *arguments: Any) -> Any:
    function = emitter.builder.inttoptr(address.code, ir.FunctionType(result, [INT64] * len(arguments)).as_pointer())
    return Value(emitter.builder.call(function, [cast(argument, INT64) for argument in arguments]))


def _on_stack(*fields: Any) -> Any:
    builder = emitter.builder
    with builder.goto_entry_block():
        address = Value(builder.ptrtoint(builder.alloca(ir.ArrayType(INT64, len(fields))), INT64))
    for i, field in enumerate(fields):
        words(address, len(fields))[i] = field
    return address


@traced
def _ask_xla(call: Span, function: Any, fields: tuple) -> Any:
    """Calls one of XLA's functions, which take a struct that starts with its size and an extension."""
    table = words(call[xla.API], xla.SCHEDULE + 1)
    return _call(table[function], INT64, _on_stack(8 * (2 + len(fields)), 0, *fields))


@traced
def _task_fails(job: Span, number: Any, worker: Any) -> Any:
    return _call(job[_TASK], INT32, _on_stack(0), _on_stack(0), job[_FRAME], number, worker) != 0


@traced
def _add(job: Span, word: Any, amount: Any) -> Any:
    """Atomic. Returns the value before."""
    return Value(emitter.builder.atomic_rmw("add", job.address(word), cast(amount, INT64), "acq_rel"))


@traced
def _done(job: Span) -> Any:
    return Value(emitter.builder.load_atomic(job.address(_DONE), "acquire", 8))


@traced
def _yield() -> Any:
    return intrinsic("sched_yield", INT32)


@traced
def _new_job() -> Any:
    return intrinsic("calloc", INT64, INT64(_JOB_WORDS), INT64(8))


@traced
def _free(address: Any) -> None:
    intrinsic("free", ir.VoidType(), address.code)


@traced
def _advise(address: Any, count: Any) -> Any:
    return intrinsic("madvise", INT32, address.code, count.code, INT32(_MADV_HUGEPAGE))


@compiled
def _ask_for_huge_pages(frame: int) -> None:
    """As NumPy does. Fresh memory costs a page fault for every 4 KiB, which can take longer than the search."""
    call = words(frame, xla.FRAME_WORDS)
    for number in range(call[xla.ARGUMENTS + 2] - 1, call[xla.ARGUMENTS + 2] - 1 + call[xla.RESULTS + 2]):
        start, count = xla.address(frame, number), 4 * length(ints(frame, number))
        if _ON_LINUX and count >= 2 * _HUGE_PAGE:
            first = start + _HUGE_PAGE - 1 & -_HUGE_PAGE
            _advise(first, start + count - first & -_HUGE_PAGE)


@compiled
def _work(job: Span) -> None:
    worker = _add(job, _WORKERS, 1)
    while True:
        number = _add(job, _CLAIMED, 1)
        if number >= job[_TOTAL]:
            return
        schedule, phase = ints(job[_FRAME], -1), 1
        while schedule[phase] <= number:
            while _done(job) < schedule[phase]:
                _yield()
            phase = phase + 1
        if _task_fails(job, number, worker):
            _add(job, _FAILED, 1)
        _add(job, _DONE, 1)


def assist(address: int) -> int:
    job = words(address, _JOB_WORDS)
    _work(job)
    if _add(job, _USERS, -1) == 1:
        _free(address)
    return 0


def serve(frame: int, task: int, assistant: int, message: int) -> int:
    """Returns XLA's error, or 0."""
    call = words(frame, xla.FRAME_WORDS)
    if call[0] < 8 * xla.FRAME_WORDS:  # Giving no version makes XLA refuse the handler, when it is registered.
        return 0
    if call[xla.EXTENSION] and words(call[xla.EXTENSION], 2)[1] & 0xFFFFFFFF == 1:
        words(words(call[xla.EXTENSION], 4)[3], 4)[3] = xla.MAJOR | xla.MINOR << 32
        return 0
    known = call[xla.ARGUMENTS] == 8 * xla.LIST_WORDS and call[xla.RESULTS] == 8 * xla.LIST_WORDS
    address, failed = _new_job(), True
    if known and address:
        job, schedule = words(address, _JOB_WORDS), ints(frame, -1)
        job[_FRAME], job[_TASK], job[_TOTAL], job[_USERS] = frame, task, schedule[xla.size(frame, -1, 0) - 1], 1
        _ask_for_huge_pages(frame)
        for _ in range(schedule[0] - 1):
            _add(job, _USERS, 1)
            no_pool = _ask_xla(call, xla.SCHEDULE, (call[xla.CONTEXT], assistant, address))
            if no_pool:
                _ask_xla(call, xla.DESTROY_ERROR, (no_pool,))
                _add(job, _USERS, -1)
        _work(job)
        while _done(job) < job[_TOTAL]:
            _yield()
        failed = job[_FAILED] > 0
        if _add(job, _USERS, -1) == 1:
            _free(address)
    return _ask_xla(call, xla.CREATE_ERROR, (message, _INTERNAL_ERROR)) if failed else 0
