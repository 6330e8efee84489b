// Runs the pool on a faked system, whose clock moves a microsecond each time that the caller reads it. A
// worker's task lasts until the caller yields. Prints when that was.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

static _Thread_local int is_caller;
static atomic_int microseconds, worker_began, caller_yielded;

static int fake_clock(clockid_t clock, struct timespec *t) {
    *t = (struct timespec){1, 1000 * (microseconds += is_caller)};
    return 0;
}
static int fake_yield(void) { return caller_yielded |= is_caller, sched_yield(); }
#define clock_gettime fake_clock
#define sched_yield fake_yield
#include "runtime/pool.c"
#undef sched_yield

static void task(const void *job, int begin, int end, int thread) {
    if (!is_caller) worker_began = true;
    while (!(is_caller ? worker_began : caller_yielded)) sched_yield();
}

int main(void) {
    is_caller = true;
    parallel(pool_open(2), 2, task, NULL);
    printf("%d\n", microseconds);
}
