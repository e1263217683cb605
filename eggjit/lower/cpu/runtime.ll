; Runs a kernel's tasks on XLA's thread pool. Compiled once a process; runtime.py appends
; @start_flushing, @set_float_mode and @pause for the host's architecture.

; The parts of xla/ffi/api/c_api.h that are read here. Most structs start with their size and an extension.
%Version = type { i64, ptr, i32, i32 }                      ; major, minor
%List = type { i64, ptr, i64, ptr, ptr }                    ; size, types, items
%Attributes = type { i64, ptr, i64, ptr, ptr, ptr }         ; size, types, names, items
%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List, %Attributes } ; api, context, stage, arguments, results
%Buffer = type { i64, ptr, i32, ptr }                       ; dtype, data
%Scalar = type { i32, ptr }                                 ; dtype, value
%Extension = type { i64, i32, ptr, ptr }                    ; size, type, next, metadata
%Metadata = type { i64, %Version, i32, i64 }                ; size, version, traits, state type
%Api = type { i64, ptr, %Version, ptr, [13 x ptr] }         ; version, internal, functions
%Request = type { i64, ptr, ptr, ptr, ptr }                 ; up to three arguments of one of those functions

; What the workers of one call share. Its pointers are good only while a task is unfinished, since the
; caller returns once none is. The job itself lives until the last helper has looked at it.
%Work = type { ptr, ptr, i64, ptr, i64 }                    ; kernel, buffers, tasks, scratch, bytes a worker
%Job = type {
  %Work,
  ptr,       ; 1: the call frame
  [8 x i64], ; keeps the counters off the cache line above
  i64,       ; 3: the next task to claim
  i64,       ; 4: tasks finished
  i64,       ; 5: helpers that may yet be scheduled
  i64,       ; 6: the next worker's share of the scratch
  i64        ; 7: references
}

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i32 @sched_yield()

; The body of every kernel's FFI handler. XLA also calls a handler once to ask for its metadata.
define ptr @handle(ptr %frame, ptr %kernel, ptr %prepare) nounwind {
  %extension.at = getelementptr %Frame, ptr %frame, i64 0, i32 1
  %extension = load ptr, ptr %extension.at
  %plain = icmp eq ptr %extension, null
  br i1 %plain, label %execute, label %extended
extended:
  %type.at = getelementptr %Extension, ptr %extension, i64 0, i32 1
  %type = load i32, ptr %type.at
  %asks = icmp eq i32 %type, 1 ; XLA_FFI_Extension_Metadata
  br i1 %asks, label %describe, label %execute
describe:
  %metadata.at = getelementptr %Extension, ptr %extension, i64 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  store %Metadata { i64 48, %Version { i64 24, ptr null, i32 API_MAJOR, i32 API_MINOR }, i32 0, i64 0 }, ptr %metadata
  ret ptr null
execute:
  call void @execute(ptr %frame, ptr %kernel, ptr %prepare)
  ret ptr null
}

define internal void @execute(ptr %frame, ptr %kernel, ptr %prepare) nounwind {
  %arguments.at = getelementptr %Frame, ptr %frame, i64 0, i32 5
  %arguments = load %List, ptr %arguments.at
  %results.at = getelementptr %Frame, ptr %frame, i64 0, i32 6
  %results = load %List, ptr %results.at
  %inputs = extractvalue %List %arguments, 2
  %outputs = extractvalue %List %results, 2
  %count = add i64 %inputs, %outputs
  %buffers = alloca ptr, i64 %count
  %buffers.results = call ptr @copy_pointers(%List %arguments, ptr %buffers)
  %buffers.end = call ptr @copy_pointers(%List %results, ptr %buffers.results)
  call void %prepare(ptr %buffers.results)

  ; The last result is the scratch, with room to align it.
  %space.at = getelementptr ptr, ptr %buffers.end, i64 -1
  %space = load ptr, ptr %space.at
  %space.padded = getelementptr i8, ptr %space, i64 63
  %scratch = call ptr @llvm.ptrmask.p0.i64(ptr %space.padded, i64 -64)

  ; XLA sorts attributes by name.
  %scratch_bytes = call i64 @attribute(ptr %frame, i64 0)
  %tasks = call i64 @attribute(ptr %frame, i64 1)
  %wanted = call i64 @attribute(ptr %frame, i64 2)
  %parallel = icmp sgt i64 %wanted, 1
  br i1 %parallel, label %ask, label %alone
ask:
  %threads = call i64 @pool_size(ptr %frame)
  %workers = call i64 @llvm.smin.i64(i64 %wanted, i64 %threads)
  %helpers = sub i64 %workers, 1
  %helped = icmp sgt i64 %helpers, 0
  br i1 %helped, label %allocate, label %alone
allocate:
  %job = call ptr @calloc(i64 1, i64 ptrtoint (ptr getelementptr (%Job, ptr null, i64 1) to i64))
  %no_memory = icmp eq ptr %job, null
  br i1 %no_memory, label %alone, label %together
together:
  %work.0 = insertvalue %Work poison, ptr %kernel, 0
  %work.1 = insertvalue %Work %work.0, ptr %buffers, 1
  %work.2 = insertvalue %Work %work.1, i64 %tasks, 2
  %work.3 = insertvalue %Work %work.2, ptr %scratch, 3
  %work = insertvalue %Work %work.3, i64 %scratch_bytes, 4
  store %Work %work, ptr %job
  %frame.at = getelementptr %Job, ptr %job, i64 0, i32 1
  store ptr %frame, ptr %frame.at
  %vacancies = getelementptr %Job, ptr %job, i64 0, i32 5
  store i64 %helpers, ptr %vacancies
  %references = getelementptr %Job, ptr %job, i64 0, i32 7
  store i64 1, ptr %references
  call void @work(ptr %job)
  call void @await(ptr %job, i64 %tasks)
  call void @release(ptr %job)
  ret void
alone:
  call void @run_in_order(ptr %kernel, ptr %buffers, i64 %tasks, ptr %scratch)
  ret void
}

define void @run_in_order(ptr %kernel, ptr %buffers, i64 %tasks, ptr %scratch) nounwind {
entry:
  %mode = call i64 @start_flushing()
  br label %test
test:
  %task = phi i64 [0, %entry], [%next, %run]
  %more = icmp slt i64 %task, %tasks
  br i1 %more, label %run, label %done
run:
  call void %kernel(ptr %buffers, i64 %task, ptr %scratch)
  %next = add i64 %task, 1
  br label %test
done:
  call void @set_float_mode(i64 %mode)
  ret void
}

; Claim and run tasks until none is left. A helper that starts late touches nothing but the job.
define internal void @work(ptr %job) nounwind {
entry:
  %work = load %Work, ptr %job
  %kernel = extractvalue %Work %work, 0
  %buffers = extractvalue %Work %work, 1
  %tasks = extractvalue %Work %work, 2
  %all_scratch = extractvalue %Work %work, 3
  %scratch_bytes = extractvalue %Work %work, 4
  %unclaimed = getelementptr %Job, ptr %job, i64 0, i32 3
  %first = atomicrmw add ptr %unclaimed, i64 1 monotonic
  %late = icmp sge i64 %first, %tasks
  br i1 %late, label %leave, label %begin
begin:
  call void @recruit(ptr %job, i64 %tasks) ; safe now: the unfinished task keeps the frame alive
  %seats = getelementptr %Job, ptr %job, i64 0, i32 6
  %seat = atomicrmw add ptr %seats, i64 1 monotonic
  %offset = mul i64 %seat, %scratch_bytes
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  %mode = call i64 @start_flushing()
  br label %run
run:
  %task = phi i64 [%first, %begin], [%next, %run]
  %before = phi i64 [0, %begin], [%ran, %run]
  call void %kernel(ptr %buffers, i64 %task, ptr %scratch)
  %ran = add i64 %before, 1
  %next = atomicrmw add ptr %unclaimed, i64 1 monotonic
  %more = icmp slt i64 %next, %tasks
  br i1 %more, label %run, label %report
report:
  call void @set_float_mode(i64 %mode)
  %finished = getelementptr %Job, ptr %job, i64 0, i32 4
  atomicrmw add ptr %finished, i64 %ran release
  br label %leave
leave:
  ret void
}

; Waking a thread costs a system call. So each worker wakes at most four others, and only while tasks remain.
define internal void @recruit(ptr %job, i64 %tasks) nounwind {
entry:
  %frame.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %frame = load ptr, ptr %frame.at
  %unclaimed = getelementptr %Job, ptr %job, i64 0, i32 3
  %vacancies = getelementptr %Job, ptr %job, i64 0, i32 5
  %references = getelementptr %Job, ptr %job, i64 0, i32 7
  br label %test
test:
  %woken = phi i64 [0, %entry], [%woken.next, %schedule]
  %next = load atomic i64, ptr %unclaimed monotonic, align 8
  %remain = icmp slt i64 %next, %tasks
  %few = icmp slt i64 %woken, 4
  %wanted = and i1 %remain, %few
  br i1 %wanted, label %reserve, label %done
reserve:
  %open = atomicrmw sub ptr %vacancies, i64 1 monotonic
  %vacant = icmp sgt i64 %open, 0
  br i1 %vacant, label %schedule, label %done
schedule:
  atomicrmw add ptr %references, i64 1 monotonic
  %scheduled = call i1 @ask_pool(ptr %frame, i64 11, ptr @help, ptr %job) ; XLA_FFI_ThreadPool_Schedule
  %woken.next = add i64 %woken, 1
  br i1 %scheduled, label %test, label %refused
refused:
  call void @release(ptr %job)
  br label %done
done:
  ret void
}

define internal void @help(ptr %job) nounwind {
  call void @work(ptr %job)
  call void @release(ptr %job)
  ret void
}

; Every task is claimed by now, so this waits only for threads that are running. Spin briefly, then yield.
define internal void @await(ptr %job, i64 %tasks) nounwind {
entry:
  %finished.at = getelementptr %Job, ptr %job, i64 0, i32 4
  br label %test
test:
  %spins = phi i64 [0, %entry], [%spins.next, %wait], [%spins, %yield]
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %all = icmp eq i64 %finished, %tasks
  br i1 %all, label %done, label %wait
wait:
  call void @pause()
  %spins.next = add i64 %spins, 1
  %patient = icmp slt i64 %spins, 500
  br i1 %patient, label %test, label %yield
yield:
  call i32 @sched_yield()
  br label %test
done:
  ret void
}

define internal void @release(ptr %job) nounwind {
  %references = getelementptr %Job, ptr %job, i64 0, i32 7
  %held = atomicrmw sub ptr %references, i64 1 acq_rel
  %last = icmp eq i64 %held, 1
  br i1 %last, label %free, label %done
free:
  call void @free(ptr %job)
  br label %done
done:
  ret void
}

; Write the data pointer of each buffer in a list, and return the place after the last.
define internal ptr @copy_pointers(%List %list, ptr %to) nounwind {
entry:
  %size = extractvalue %List %list, 2
  %items = extractvalue %List %list, 4
  br label %test
test:
  %index = phi i64 [0, %entry], [%next, %copy]
  %slot = getelementptr ptr, ptr %to, i64 %index
  %more = icmp slt i64 %index, %size
  br i1 %more, label %copy, label %done
copy:
  %buffer.at = getelementptr ptr, ptr %items, i64 %index
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %data = load ptr, ptr %data.at
  store ptr %data, ptr %slot
  %next = add i64 %index, 1
  br label %test
done:
  ret ptr %slot
}

define internal i64 @attribute(ptr %frame, i64 %index) nounwind {
  %items.at = getelementptr %Frame, ptr %frame, i64 0, i32 7, i32 5
  %items = load ptr, ptr %items.at
  %scalar.at = getelementptr ptr, ptr %items, i64 %index
  %scalar = load ptr, ptr %scalar.at
  %pointer.at = getelementptr %Scalar, ptr %scalar, i64 0, i32 1
  %pointer = load ptr, ptr %pointer.at
  %value = load i64, ptr %pointer
  ret i64 %value
}

; Zero if there is no pool.
define internal i64 @pool_size(ptr %frame) nounwind {
  %threads.at = alloca i64
  store i64 0, ptr %threads.at
  call i1 @ask_pool(ptr %frame, i64 12, ptr %threads.at, ptr null) ; XLA_FFI_ThreadPool_NumThreads
  %threads = load i64, ptr %threads.at
  ret i64 %threads
}

; Call an API function on the frame's context and two more arguments, and say whether it succeeded.
define internal i1 @ask_pool(ptr %frame, i64 %function, ptr %first, ptr %second) nounwind {
  %context.at = getelementptr %Frame, ptr %frame, i64 0, i32 3
  %context = load ptr, ptr %context.at
  %error = call ptr @call_api(ptr %frame, i64 %function, ptr %context, ptr %first, ptr %second)
  %succeeded = icmp eq ptr %error, null
  br i1 %succeeded, label %done, label %failed
failed:
  call ptr @call_api(ptr %frame, i64 2, ptr %error, ptr null, ptr null) ; XLA_FFI_Error_Destroy
  br label %done
done:
  ret i1 %succeeded
}

; XLA accepts a request that is longer than it expects, so one shape serves all three functions.
define internal ptr @call_api(ptr %frame, i64 %index, ptr %first, ptr %second, ptr %third) nounwind {
  %request.at = alloca %Request
  %request.0 = insertvalue %Request { i64 40, ptr null, ptr null, ptr null, ptr null }, ptr %first, 2
  %request.1 = insertvalue %Request %request.0, ptr %second, 3
  %request = insertvalue %Request %request.1, ptr %third, 4
  store %Request %request, ptr %request.at
  %api.at = getelementptr %Frame, ptr %frame, i64 0, i32 2
  %api = load ptr, ptr %api.at
  %function.at = getelementptr %Api, ptr %api, i64 0, i32 4, i64 %index
  %function = load ptr, ptr %function.at
  %error = call ptr %function(ptr %request.at)
  ret ptr %error
}
