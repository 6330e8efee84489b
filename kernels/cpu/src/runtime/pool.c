// A fork-join pool with no barrier: a job ends when its tasks are done, whoever did them. So a worker that is
// asleep, slow or without a core holds nobody up unless it has already claimed a task.
#include "system.h"

#include <stdatomic.h>

enum {
    STACK_BYTES = 1 << 20, // a matmul keeps over 100 KB there, which is all that musl would give
    CLAIMS = 3,            // a claim takes a third of what is left of a share
    SPINS = 32,            // between two looks at the clock
};
// A waiting thread spins for a time before it offers its core, since macOS lowers the priority of a thread
// that yields. The caller waits longer, as every step goes through it.
static const double WORKER_SPIN_SECONDS = 20e-6, CALLER_SPIN_SECONDS = 500e-6;
static const double AWAKE_SECONDS =
    0.002; // before a worker sleeps: longer than the gap between two decoding steps

// The unclaimed tasks at the end of one thread's share.
typedef struct {
    _Alignas(LINE) atomic_int left;
    Thread worker;
} Share;

struct Pool {
    _Alignas(LINE) atomic_int unfinished;
    _Alignas(LINE) Task *task;
    const void *job;
    int count, threads, started;
    atomic_int sleepers, next_thread;
    atomic_bool closing;
    Monitor monitor;
    Share shares[];
};

#if defined(__x86_64__)
#include <xmmintrin.h>
static void relax(void) { _mm_pause(); }
void restore_denormals(uint64_t saved) { _mm_setcsr((unsigned)saved); }
uint64_t flush_denormals(void) {
    uint64_t saved = _mm_getcsr();
    restore_denormals(saved | 0x8040); // FTZ and DAZ
    return saved;
}
#elif defined(__aarch64__)
static void relax(void) { __asm__ volatile("yield"); }
void restore_denormals(uint64_t saved) { __asm__ volatile("msr fpcr, %0" : : "r"(saved)); }
uint64_t flush_denormals(void) {
    uint64_t saved;
    __asm__ volatile("mrs %0, fpcr" : "=r"(saved));
    restore_denormals(saved | 1 << 24); // FZ
    return saved;
}
#else
static void relax(void) {}
void restore_denormals(uint64_t saved) { (void)saved; }
uint64_t flush_denormals(void) { return 0; }
#endif

static int share_end(const Pool *p, int owner) { return (int)((int64_t)p->count * (owner + 1) / p->threads); }

// A thread goes through its own share, for one unbroken stream of weights, and then helps with the others'.
// The job is read only after a claim succeeds, and cannot change until that claim is finished.
static void work(Pool *p, int thread) {
    for (int i = 0; i < p->threads; i++) {
        const int owner = (thread + i) % p->threads;
        atomic_int *unclaimed = &p->shares[owner].left;
        int done = 0;
        for (int left; (left = atomic_load(unclaimed)) > 0;) {
            const int take = CEIL_DIV(left, CLAIMS);
            if (!atomic_compare_exchange_weak(unclaimed, &left, left - take)) continue;
            const int begin = share_end(p, owner) - left;
            p->task(p->job, begin, begin + take, thread);
            done += take;
        }
        if (done) atomic_fetch_sub(&p->unfinished, done);
    }
}

static bool wanted(Pool *p, int thread) {
    return atomic_load(&p->shares[thread].left) > 0 || atomic_load(&p->closing);
}

static bool finished(Pool *p, int thread) { return !atomic_load(&p->unfinished); }

// Spins until `ready`, or for about so many seconds. Returns whether it is.
INLINE bool spin(Pool *p, int thread, bool ready(Pool *, int), double seconds) {
    for (double until = 0;;) {
        for (int i = 0; i < SPINS; i++, relax())
            if (ready(p, thread)) return true;
        if (!until) until = now() + seconds;
        else if (now() > until) return false;
    }
}

static void await_job(Pool *p, int thread) {
    if (spin(p, thread, wanted, WORKER_SPIN_SECONDS)) return;
    for (double until = now() + AWAKE_SECONDS; now() < until; thread_yield())
        if (wanted(p, thread)) return;
    monitor_lock(&p->monitor);
    atomic_fetch_add(&p->sleepers, 1);
    if (!wanted(p, thread)) monitor_wait(&p->monitor);
    atomic_fetch_sub(&p->sleepers, 1);
    monitor_unlock(&p->monitor);
}

static void worker(void *pool) {
    Pool *p = pool;
    int thread = atomic_fetch_add(&p->next_thread, 1) + 1;
    flush_denormals();
    while (!atomic_load(&p->closing)) {
        await_job(p, thread);
        work(p, thread);
    }
}

static void wake_all(Pool *p) {
    monitor_lock(&p->monitor);
    monitor_wake_all(&p->monitor);
    monitor_unlock(&p->monitor);
}

void parallel(Pool *p, int count, Task *task, const void *job) {
    if (count == 1 || p->threads == 1) {
        task(job, 0, count, 0);
        return;
    }
    p->task = task, p->job = job, p->count = count;
    atomic_store(&p->unfinished, count);
    for (int i = p->threads - 1; i >= 0; i--)
        atomic_store_explicit(&p->shares[i].left, share_end(p, i) - share_end(p, i - 1),
                              memory_order_release);
    atomic_thread_fence(memory_order_seq_cst); // a worker either sees its share, or is seen to be asleep
    if (atomic_load(&p->sleepers)) wake_all(p);
    work(p, 0);
    if (spin(p, 0, finished, CALLER_SPIN_SECONDS)) return;
    while (!finished(p, 0)) thread_yield();
}

Pool *pool_open(int threads) {
    Pool *p = allocate(sizeof *p + threads * sizeof(Share));
    if (!p) return NULL;
    memset(p, 0, sizeof *p + threads * sizeof(Share));
    p->threads = threads;
    monitor_open(&p->monitor);
    for (; p->started < threads - 1; p->started++) {
        Thread *thread = &p->shares[p->started].worker;
        *thread = (Thread){.main = worker, .argument = p};
        if (!thread_start(thread, STACK_BYTES)) break;
    }
    if (p->started == threads - 1) return p;
    pool_close(p);
    return NULL;
}

void pool_close(Pool *p) {
    atomic_store(&p->closing, true);
    wake_all(p);
    for (int i = 0; i < p->started; i++) thread_join(&p->shares[i].worker);
    monitor_close(&p->monitor);
    release(p);
}
