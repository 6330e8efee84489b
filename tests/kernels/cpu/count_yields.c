// Runs the pool on a faked system, whose clock moves a microsecond each time that the caller reads it. A
// worker's task lasts until the time given. Prints how often the caller yielded meanwhile.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

static _Thread_local int is_caller, yields;
static atomic_long microseconds, worker_began;

static int fake_clock(clockid_t clock, struct timespec *t) {
    *t = (struct timespec){1, 1000 * (microseconds += is_caller)};
    return 0;
}
static int fake_yield(void) { return microseconds += is_caller, yields++, sched_yield(); }
#define clock_gettime fake_clock
#define sched_yield fake_yield
#include "runtime/pool.c"
#undef sched_yield

static void task(const void *until, int begin, int end, int thread) {
    if (!is_caller) worker_began = true;
    while (is_caller ? !worker_began : microseconds < *(const long *)until) sched_yield();
}

int main(int count, char **arguments) {
    is_caller = true;
    parallel(pool_open(2), 2, task, &(long){atol(arguments[1])});
    printf("%d\n", yields);
}
