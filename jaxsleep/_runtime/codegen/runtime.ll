; Every program is linked with this runtime. It holds the FFI handler that XLA calls, and a fork-join task scheduler.
;
; The threads are those of XLA's pool. A helper thread may start late or never, so the caller runs every task left,
; and waits only for tasks that have begun. The offsets into XLA's structures are those of its C API for the FFI.
; `toolchain.py` adds the three functions that depend on the processor.

; The team is reference-counted on the heap, because a late helper thread outlives the call.
%Team = type {
  i64,      ;  0 reference count
  i64,      ;  1 closed, once the call is over
  i64,      ;  2 busy, while tasks are shared; nested parallel loops then run serially
  i64,      ;  3 threads
  ptr,      ;  4 XLA's call frame
  ptr,      ;  5 the stacks of all threads
  i64,      ;  6 the size of each
  ptr,      ;  7 the function of the tasks,
  ptr,      ;  8 its context,
  ptr,      ;  9 and its arguments
  i64,      ; 10 tasks
  i64,      ; 11 of which so many are unclaimed,
  [2 x i64],; 12 taken from the front and from the back,
  i64,      ; 13 and done
  [0 x %Seat]
}
%Seat = type { ptr, i64, i64 }  ; the team, the thread's number, and whether a helper thread has been scheduled

; `call.py` describes these numbers. The sizes follow, and then two numbers for each buffer.
%Plan = type { i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, [0 x i64] }

declare ptr @calloc(i64, i64)
declare void @free(ptr)
declare i64 @llvm.smin.i64(i64, i64)
declare void @jaxsleep_main(ptr, ptr, ptr, i64)

define void @jaxsleep_fill(ptr %start, i32 %value, i64 %bytes) nounwind {
entry:
  br label %top
top:
  %at = phi i64 [0, %entry], [%next, %body]
  %more = icmp slt i64 %at, %bytes
  br i1 %more, label %body, label %end
body:
  %place = getelementptr i8, ptr %start, i64 %at
  store i32 %value, ptr %place
  %next = add i64 %at, 4
  br label %top
end:
  ret void
}

define internal void @leave(ptr %team) nounwind {
  %before = atomicrmw sub ptr %team, i64 1 acq_rel
  %last = icmp eq i64 %before, 1
  br i1 %last, label %free, label %end
free:
  call void @free(ptr %team)
  br label %end
end:
  ret void
}

; Runs one task, if any is unclaimed. Odd threads take theirs from the back, so that they revisit the same rows.
define internal i1 @work(ptr %team, i64 %thread, ptr %stack) nounwind {
entry:
  %unclaimed.at = getelementptr %Team, ptr %team, i64 0, i32 11
  br label %look
look:
  %unclaimed = load atomic i64, ptr %unclaimed.at monotonic, align 8
  %any = icmp sgt i64 %unclaimed, 0
  br i1 %any, label %claim, label %none
claim:
  %fewer = sub i64 %unclaimed, 1
  %attempt = cmpxchg ptr %unclaimed.at, i64 %unclaimed, i64 %fewer acq_rel monotonic
  %won = extractvalue { i64, i1 } %attempt, 1
  br i1 %won, label %run, label %look
run:
  %side = and i64 %thread, 1
  %taken.at = getelementptr %Team, ptr %team, i64 0, i32 12, i64 %side
  %taken = atomicrmw add ptr %taken.at, i64 1 monotonic
  %tasks.at = getelementptr %Team, ptr %team, i64 0, i32 10
  %tasks = load i64, ptr %tasks.at
  %complement = xor i64 %taken, -1
  %from.back = add i64 %tasks, %complement
  %odd = trunc i64 %side to i1
  %task = select i1 %odd, i64 %from.back, i64 %taken
  %function.at = getelementptr %Team, ptr %team, i64 0, i32 7
  %function = load ptr, ptr %function.at
  %context.at = getelementptr %Team, ptr %team, i64 0, i32 8
  %context = load ptr, ptr %context.at
  %arguments.at = getelementptr %Team, ptr %team, i64 0, i32 9
  %arguments = load ptr, ptr %arguments.at
  call void %function(ptr %context, ptr %arguments, ptr %stack, i64 %task)
  %done.at = getelementptr %Team, ptr %team, i64 0, i32 13
  %done = atomicrmw add ptr %done.at, i64 1 release
  ret i1 true
none:
  ret i1 false
}

; Spins once, and yields every 256 rounds in case there are more threads than cores.
define internal void @wait(i64 %round) nounwind {
  call void @pause()
  %phase = and i64 %round, 255
  %due = icmp eq i64 %phase, 255
  br i1 %due, label %yield, label %end
yield:
  %ignored = call i32 @sched_yield()
  br label %end
end:
  ret void
}

; Runs tasks on a helper thread until the call is over, or until it has been idle for some tenths of a millisecond.
define internal void @help(ptr %seat) nounwind {
entry:
  %team = load ptr, ptr %seat
  %thread.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  %thread = load i64, ptr %thread.at
  %stacks.at = getelementptr %Team, ptr %team, i64 0, i32 5
  %stacks = load ptr, ptr %stacks.at
  %size.at = getelementptr %Team, ptr %team, i64 0, i32 6
  %size = load i64, ptr %size.at
  %offset = mul i64 %thread, %size
  %stack = getelementptr i8, ptr %stacks, i64 %offset
  %closed.at = getelementptr %Team, ptr %team, i64 0, i32 1
  %mode = call i64 @flush_denormals()
  br label %top
top:
  %idle = phi i64 [0, %entry], [0, %top], [%longer, %rest]
  %worked = call i1 @work(ptr %team, i64 %thread, ptr %stack)
  br i1 %worked, label %top, label %rest
rest:
  call void @wait(i64 %idle)
  %longer = add i64 %idle, 1
  %closed = load atomic i64, ptr %closed.at monotonic, align 8
  %open = icmp eq i64 %closed, 0
  %patient = icmp slt i64 %longer, 20000
  %stays = and i1 %open, %patient
  br i1 %stays, label %top, label %end
end:
  call void @restore_mode(i64 %mode)
  %called.at = getelementptr %Seat, ptr %seat, i64 0, i32 2
  store atomic i64 0, ptr %called.at release, align 8
  call void @leave(ptr %team)
  ret void
}

; Schedules a helper thread on XLA's pool, unless this seat has one. Without a pool, the seat stays marked and empty.
define internal void @call_helper(ptr %team, i64 %thread) nounwind {
entry:
  %request = alloca [5 x i64]
  %seat = getelementptr %Team, ptr %team, i64 0, i32 14, i64 %thread
  %called.at = getelementptr %Seat, ptr %seat, i64 0, i32 2
  %called = atomicrmw xchg ptr %called.at, i64 1 acquire
  %empty = icmp eq i64 %called, 0
  br i1 %empty, label %schedule, label %end
schedule:
  store ptr %team, ptr %seat
  %thread.at = getelementptr %Seat, ptr %seat, i64 0, i32 1
  store i64 %thread, ptr %thread.at
  %holders = atomicrmw add ptr %team, i64 1 monotonic
  %frame.at = getelementptr %Team, ptr %team, i64 0, i32 4
  %frame = load ptr, ptr %frame.at
  %api.at = getelementptr i8, ptr %frame, i64 16
  %api = load ptr, ptr %api.at
  %invocation.at = getelementptr i8, ptr %frame, i64 24
  %invocation = load ptr, ptr %invocation.at
  store <2 x i64> <i64 40, i64 0>, ptr %request, align 8
  %second = getelementptr i8, ptr %request, i64 16
  store ptr %invocation, ptr %second
  %third = getelementptr i8, ptr %request, i64 24
  store ptr @help, ptr %third
  %fourth = getelementptr i8, ptr %request, i64 32
  store ptr %seat, ptr %fourth
  %schedule.at = getelementptr i8, ptr %api, i64 136
  %ThreadPool_Schedule = load ptr, ptr %schedule.at
  %error = call ptr %ThreadPool_Schedule(ptr %request)
  %failed = icmp ne ptr %error, null
  br i1 %failed, label %dismiss, label %end
dismiss:
  store i64 24, ptr %request
  store ptr %error, ptr %second
  %destroy.at = getelementptr i8, ptr %api, i64 64
  %Error_Destroy = load ptr, ptr %destroy.at
  call void %Error_Destroy(ptr %request)
  call void @leave(ptr %team)
  br label %end
end:
  ret void
}

; Calls `function(context, arguments, stack, task)` for each task. A context starts with its team.
define void @jaxsleep_share(ptr %context, ptr %arguments, ptr %stack, i64 %tasks, ptr %function) nounwind {
entry:
  %team = load ptr, ptr %context
  %busy.at = getelementptr %Team, ptr %team, i64 0, i32 2
  %busy = load i64, ptr %busy.at
  %free = icmp eq i64 %busy, 0
  %threads.at = getelementptr %Team, ptr %team, i64 0, i32 3
  %threads = load i64, ptr %threads.at
  %wanted = call i64 @llvm.smin.i64(i64 %threads, i64 %tasks)
  %several = icmp sgt i64 %wanted, 1
  %shared = and i1 %free, %several
  br i1 %shared, label %publish, label %alone
alone:
  %task = phi i64 [0, %entry], [%next, %one]
  %more = icmp slt i64 %task, %tasks
  br i1 %more, label %one, label %end
one:
  call void %function(ptr %context, ptr %arguments, ptr %stack, i64 %task)
  %next = add i64 %task, 1
  br label %alone
publish:
  store i64 1, ptr %busy.at
  %function.at = getelementptr %Team, ptr %team, i64 0, i32 7
  store ptr %function, ptr %function.at
  %context.at = getelementptr %Team, ptr %team, i64 0, i32 8
  store ptr %context, ptr %context.at
  %arguments.at = getelementptr %Team, ptr %team, i64 0, i32 9
  store ptr %arguments, ptr %arguments.at
  %tasks.at = getelementptr %Team, ptr %team, i64 0, i32 10
  store i64 %tasks, ptr %tasks.at
  %taken.at = getelementptr %Team, ptr %team, i64 0, i32 12
  store <3 x i64> zeroinitializer, ptr %taken.at, align 8
  %unclaimed.at = getelementptr %Team, ptr %team, i64 0, i32 11
  store atomic i64 %tasks, ptr %unclaimed.at release, align 8
  br label %gather
gather:
  %thread = phi i64 [1, %publish], [%following, %gather]
  call void @call_helper(ptr %team, i64 %thread)
  %following = add i64 %thread, 1
  %further = icmp slt i64 %following, %wanted
  br i1 %further, label %gather, label %join
join:
  %worked = call i1 @work(ptr %team, i64 0, ptr %stack)
  br i1 %worked, label %join, label %watch
watch:
  %round = phi i64 [0, %join], [%later, %rest]
  %done.at = getelementptr %Team, ptr %team, i64 0, i32 13
  %done = load atomic i64, ptr %done.at acquire, align 8
  %all = icmp eq i64 %done, %tasks
  br i1 %all, label %finish, label %rest
rest:
  call void @wait(i64 %round)
  %later = add i64 %round, 1
  br label %watch
finish:
  store i64 0, ptr %busy.at
  br label %end
end:
  ret void
}

define internal i64 @planned(ptr %plan, i64 %number) nounwind {
  %at = getelementptr i64, ptr %plan, i64 %number
  %value = load i64, ptr %at
  ret i64 %value
}

; Returns the data pointer of an operand. A negative number is the bitwise complement of a result's index.
define internal ptr @data(ptr %frame, i64 %number) nounwind {
  %is.result = icmp slt i64 %number, 0
  %complement = xor i64 %number, -1
  %index = select i1 %is.result, i64 %complement, i64 %number
  %list.offset = select i1 %is.result, i64 112, i64 72
  %list.at = getelementptr i8, ptr %frame, i64 %list.offset
  %list = load ptr, ptr %list.at
  %buffer.at = getelementptr ptr, ptr %list, i64 %index
  %buffer = load ptr, ptr %buffer.at
  %data.at = getelementptr i8, ptr %buffer, i64 24
  %data = load ptr, ptr %data.at
  ret ptr %data
}

; Runs the program on one group of worlds. The job is the team, the call frame, the plan and the groups' bounds.
define internal void @run_group(ptr %job, ptr %unused, ptr %stack, i64 %group) nounwind {
entry:
  %all = load [4 x ptr], ptr %job
  %team = extractvalue [4 x ptr] %all, 0
  %frame = extractvalue [4 x ptr] %all, 1
  %plan = extractvalue [4 x ptr] %all, 2
  %bounds = extractvalue [4 x ptr] %all, 3
  %first = call i64 @planned(ptr %bounds, i64 %group)
  %following = add i64 %group, 1
  %stop = call i64 @planned(ptr %bounds, i64 %following)
  %worlds = sub i64 %stop, %first
  %header = call i64 @planned(ptr %plan, i64 7)
  %sizes = call i64 @planned(ptr %plan, i64 8)
  %buffers = call i64 @planned(ptr %plan, i64 9)
  %given = getelementptr %Plan, ptr %plan, i64 0, i32 10
  %table = getelementptr i64, ptr %given, i64 %sizes
  store ptr %team, ptr %stack
  %own = getelementptr i8, ptr %stack, i64 8
  %arguments = getelementptr i64, ptr %own, i64 %sizes
  br label %size
size:
  %s = phi i64 [0, %entry], [%s.next, %size]
  %value = call i64 @planned(ptr %given, i64 %s)
  %size.at = getelementptr i64, ptr %own, i64 %s
  store i64 %value, ptr %size.at
  %s.next = add i64 %s, 1
  %s.more = icmp slt i64 %s.next, %sizes
  br i1 %s.more, label %size, label %buffer
buffer:
  %b = phi i64 [0, %size], [%b.next, %buffer]
  %row = getelementptr [2 x i64], ptr %table, i64 %b
  %number = call i64 @planned(ptr %row, i64 0)
  %stride = call i64 @planned(ptr %row, i64 1)
  %data = call ptr @data(ptr %frame, i64 %number)
  %offset = mul i64 %first, %stride
  %start = getelementptr i8, ptr %data, i64 %offset
  %argument.at = getelementptr ptr, ptr %arguments, i64 %b
  store ptr %start, ptr %argument.at
  %b.next = add i64 %b, 1
  %b.more = icmp slt i64 %b.next, %buffers
  br i1 %b.more, label %buffer, label %run
run:
  store i64 %worlds, ptr %own
  %rest = getelementptr i8, ptr %stack, i64 %header
  call void @jaxsleep_main(ptr %stack, ptr %arguments, ptr %rest, i64 0)
  ret void
}

; Counts the nonzero bytes, each of which must be 0 or 1. It sums eight at a time with one multiplication.
define internal i64 @count_flags(ptr %flags, i64 %size) nounwind {
entry:
  %whole = and i64 %size, -8
  br label %words
words:
  %i = phi i64 [0, %entry], [%i.next, %word]
  %sum = phi i64 [0, %entry], [%sum.next, %word]
  %more = icmp slt i64 %i, %whole
  br i1 %more, label %word, label %bytes
word:
  %word.at = getelementptr i8, ptr %flags, i64 %i
  %eight = load i64, ptr %word.at, align 1
  %summed = mul i64 %eight, 72340172838076673
  %count = lshr i64 %summed, 56
  %sum.next = add i64 %sum, %count
  %i.next = add i64 %i, 8
  br label %words
bytes:
  %j = phi i64 [%whole, %words], [%j.next, %byte]
  %total = phi i64 [%sum, %words], [%total.next, %byte]
  %left = icmp slt i64 %j, %size
  br i1 %left, label %byte, label %end
byte:
  %byte.at = getelementptr i8, ptr %flags, i64 %j
  %one = load i8, ptr %byte.at
  %wide = zext i8 %one to i64
  %total.next = add i64 %total, %wide
  %j.next = add i64 %j, 1
  br label %bytes
end:
  ret i64 %total
}

; Cuts the worlds into groups, and returns their number. A group ends when it has enough work or the most worlds.
define internal i64 @find_groups(ptr %frame, ptr %plan, ptr %bounds) nounwind {
entry:
  %worlds = call i64 @planned(ptr %plan, i64 1)
  %most = call i64 @planned(ptr %plan, i64 2)
  %enough = call i64 @planned(ptr %plan, i64 3)
  %number = call i64 @planned(ptr %plan, i64 4)
  %size = call i64 @planned(ptr %plan, i64 5)
  %flags = call ptr @data(ptr %frame, i64 %number)
  store i64 0, ptr %bounds
  br label %top
top:
  %world = phi i64 [0, %entry], [%world.next, %top]
  %groups = phi i64 [0, %entry], [%groups.next, %top]
  %work = phi i64 [0, %entry], [%work.next, %top]
  %offset = mul i64 %world, %size
  %own = getelementptr i8, ptr %flags, i64 %offset
  %count = call i64 @count_flags(ptr %own, i64 %size)
  %sum = add i64 %work, %count
  %world.next = add i64 %world, 1
  %first = call i64 @planned(ptr %bounds, i64 %groups)
  %length = sub i64 %world.next, %first
  %following = add i64 %groups, 1
  %end.at = getelementptr i64, ptr %bounds, i64 %following
  store i64 %world.next, ptr %end.at
  %heavy = icmp sge i64 %sum, %enough
  %long = icmp sge i64 %length, %most
  %ends = or i1 %heavy, %long
  %groups.next = select i1 %ends, i64 %following, i64 %groups
  %work.next = select i1 %ends, i64 0, i64 %sum
  %more = icmp slt i64 %world.next, %worlds
  br i1 %more, label %top, label %end
end:
  ret i64 %following
}

; Handles the FFI call. The plan is the only attribute. The last result is scratch: the groups' bounds, then the stacks.
define ptr @jaxsleep_handler(ptr %frame) nounwind {
entry:
  %job = alloca [4 x ptr]
  %extension.at = getelementptr i8, ptr %frame, i64 8
  %extension = load ptr, ptr %extension.at
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %inspect, label %run
inspect:
  %type.at = getelementptr i8, ptr %extension, i64 8
  %type = load i32, ptr %type.at
  %asks = icmp eq i32 %type, 1
  br i1 %asks, label %version, label %run
version:
  %metadata.at = getelementptr i8, ptr %extension, i64 24
  %metadata = load ptr, ptr %metadata.at
  %version.at = getelementptr i8, ptr %metadata, i64 24
  store <3 x i32> <i32 0, i32 3, i32 0>, ptr %version.at, align 4
  ret ptr null
run:
  %attributes.at = getelementptr i8, ptr %frame, i64 160
  %attributes = load ptr, ptr %attributes.at
  %array = load ptr, ptr %attributes
  %plan.at = getelementptr i8, ptr %array, i64 16
  %plan = load ptr, ptr %plan.at
  %threads = call i64 @planned(ptr %plan, i64 0)
  %worlds = call i64 @planned(ptr %plan, i64 1)
  %stack.size = call i64 @planned(ptr %plan, i64 6)
  %results.at = getelementptr i8, ptr %frame, i64 96
  %results = load i64, ptr %results.at
  %last = sub i64 0, %results
  %bounds = call ptr @data(ptr %frame, i64 %last)
  %bounds.end = getelementptr i64, ptr %bounds, i64 %worlds
  %address = ptrtoint ptr %bounds.end to i64
  %beyond = add i64 %address, 71
  %aligned = and i64 %beyond, -64
  %stacks = inttoptr i64 %aligned to ptr
  %team.end = getelementptr %Team, ptr null, i64 0, i32 14, i64 %threads
  %team.size = ptrtoint ptr %team.end to i64
  %team = call ptr @calloc(i64 1, i64 %team.size)
  store i64 1, ptr %team
  %threads.at = getelementptr %Team, ptr %team, i64 0, i32 3
  store i64 %threads, ptr %threads.at
  %frame.at = getelementptr %Team, ptr %team, i64 0, i32 4
  store ptr %frame, ptr %frame.at
  %stacks.at = getelementptr %Team, ptr %team, i64 0, i32 5
  store ptr %stacks, ptr %stacks.at
  %size.at = getelementptr %Team, ptr %team, i64 0, i32 6
  store i64 %stack.size, ptr %size.at
  %a = insertvalue [4 x ptr] poison, ptr %team, 0
  %b = insertvalue [4 x ptr] %a, ptr %frame, 1
  %c = insertvalue [4 x ptr] %b, ptr %plan, 2
  %d = insertvalue [4 x ptr] %c, ptr %bounds, 3
  store [4 x ptr] %d, ptr %job
  %mode = call i64 @flush_denormals()
  %groups = call i64 @find_groups(ptr %frame, ptr %plan, ptr %bounds)
  call void @jaxsleep_share(ptr %job, ptr null, ptr %stacks, i64 %groups, ptr @run_group)
  call void @restore_mode(i64 %mode)
  %closed.at = getelementptr %Team, ptr %team, i64 0, i32 1
  store atomic i64 1, ptr %closed.at monotonic, align 8
  call void @leave(ptr %team)
  ret ptr null
}

declare i32 @sched_yield()
