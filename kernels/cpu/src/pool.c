// A fork-join pool with no barrier: a job ends when its tasks are done, whoever did them. So a worker that is
// asleep, slow or without a core holds nobody up unless it has already claimed a task.
#include "engine.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

enum {
    SPINS = 256,        // before a waiting thread starts to offer its core
    AWAKE_NS = 2000000, // before it sleeps: longer than the gap between two decoding steps
};

struct Pool {
    _Alignas(LINE) atomic_int unclaimed;
    _Alignas(LINE) atomic_int unfinished;
    _Alignas(LINE) Task *task;
    const void *job;
    int count, threads, started;
    atomic_int sleepers, next_thread;
    atomic_bool closing;
    pthread_mutex_t mutex;
    pthread_cond_t wake;
    pthread_t *workers;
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

static int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000LL + t.tv_nsec;
}

// Ranges start long, for unbroken streams of weights, and shrink, so that threads finish together.
// The job is read only after a claim succeeds, and cannot change until that claim is finished.
static void work(Pool *p, int thread) {
    for (int left = atomic_load(&p->unclaimed); left > 0;) {
        int take = CEIL_DIV(left, 2 * p->threads);
        if (!atomic_compare_exchange_weak(&p->unclaimed, &left, left - take)) continue;
        p->task(p->job, p->count - left, p->count - left + take, thread);
        atomic_fetch_sub(&p->unfinished, take);
        left = atomic_load(&p->unclaimed);
    }
}

static bool wanted(Pool *p) { return atomic_load(&p->unclaimed) > 0 || atomic_load(&p->closing); }

static void await_job(Pool *p) {
    for (int spin = 0; spin < SPINS; spin++, relax())
        if (wanted(p)) return;
    for (int64_t until = now_ns() + AWAKE_NS; now_ns() < until; sched_yield())
        if (wanted(p)) return;
    pthread_mutex_lock(&p->mutex);
    atomic_fetch_add(&p->sleepers, 1);
    if (!wanted(p)) pthread_cond_wait(&p->wake, &p->mutex);
    atomic_fetch_sub(&p->sleepers, 1);
    pthread_mutex_unlock(&p->mutex);
}

static void *worker(void *pool) {
    Pool *p = pool;
    int thread = atomic_fetch_add(&p->next_thread, 1) + 1;
    flush_denormals();
    while (!atomic_load(&p->closing)) {
        await_job(p);
        work(p, thread);
    }
    return NULL;
}

static void wake_all(Pool *p) {
    pthread_mutex_lock(&p->mutex);
    pthread_cond_broadcast(&p->wake);
    pthread_mutex_unlock(&p->mutex);
}

void parallel(Pool *p, int count, Task *task, const void *job) {
    if (count == 1 || p->threads == 1) {
        task(job, 0, count, 0);
        return;
    }
    p->task = task, p->job = job, p->count = count;
    atomic_store(&p->unfinished, count);
    atomic_store(&p->unclaimed, count);
    if (atomic_load(&p->sleepers)) wake_all(p);
    work(p, 0);
    for (int spin = 0; atomic_load(&p->unfinished);) {
        if (spin < SPINS) spin++, relax();
        else sched_yield();
    }
}

Pool *pool_open(int threads) {
    Pool *p = aligned_alloc(LINE, sizeof *p);
    if (!p) return NULL;
    *p = (Pool){.threads = threads, .workers = calloc(threads, sizeof(pthread_t))};
    pthread_mutex_init(&p->mutex, NULL);
    pthread_cond_init(&p->wake, NULL);
    while (p->workers && p->started < threads - 1 && !pthread_create(&p->workers[p->started], NULL, worker, p))
        p->started++;
    if (p->started == threads - 1) return p;
    pool_close(p);
    return NULL;
}

void pool_close(Pool *p) {
    atomic_store(&p->closing, true);
    wake_all(p);
    for (int i = 0; i < p->started; i++) pthread_join(p->workers[i], NULL);
    pthread_cond_destroy(&p->wake);
    pthread_mutex_destroy(&p->mutex);
    free(p->workers);
    free(p);
}
