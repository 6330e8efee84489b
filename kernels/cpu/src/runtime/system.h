// Everything that differs between operating systems: exports, memory, the clock, threads and Arm's features.
#pragma once
#include "executor.h"

typedef void ThreadMain(void *argument);

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#define NOUSER // which has an INPUT of its own
#include <malloc.h>
#include <process.h>
#include <windows.h>
#undef far // keywords of 16-bit compilers, and ordinary names here
#undef near

#define EXPORT __declspec(dllexport)

// The library links no start-up code (see setup.py), and has nothing to set up.
__attribute__((weak)) BOOL DllMainCRTStartup(HANDLE library, DWORD reason, void *reserved) { return TRUE; }

static inline void *allocate(size_t size) { return _aligned_malloc(size, LINE); }
static inline void release(void *data) { _aligned_free(data); }

// Takes part of a mapped file out of resident memory. Unlocking pages that are not locked does that.
static inline void drop_pages(const void *first, size_t bytes) { VirtualUnlock((void *)first, bytes); }

static inline double now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks), QueryPerformanceFrequency(&rate);
    return (double)ticks.QuadPart / (double)rate.QuadPart;
}

typedef struct {
    SRWLOCK mutex;
    CONDITION_VARIABLE condition;
} Monitor;

static inline void monitor_open(Monitor *m) { *m = (Monitor){SRWLOCK_INIT, CONDITION_VARIABLE_INIT}; }
static inline void monitor_close(Monitor *m) {}
static inline void monitor_lock(Monitor *m) { AcquireSRWLockExclusive(&m->mutex); }
static inline void monitor_unlock(Monitor *m) { ReleaseSRWLockExclusive(&m->mutex); }
static inline void monitor_wake_all(Monitor *m) { WakeAllConditionVariable(&m->condition); }
static inline void monitor_wait(Monitor *m) {
    SleepConditionVariableSRW(&m->condition, &m->mutex, INFINITE, 0);
}

typedef struct {
    HANDLE handle;
    ThreadMain *main;
    void *argument;
} Thread;

static inline unsigned thread_entry(void *t) { return ((Thread *)t)->main(((Thread *)t)->argument), 0; }

static inline bool thread_start(Thread *t, unsigned stack_bytes) {
    t->handle =
        (HANDLE)_beginthreadex(NULL, stack_bytes, thread_entry, t, STACK_SIZE_PARAM_IS_A_RESERVATION, NULL);
    return t->handle;
}

static inline void thread_join(Thread *t) {
    WaitForSingleObject(t->handle, INFINITE), CloseHandle(t->handle);
}
static inline void thread_yield(void) { SwitchToThread(); }

#else
#include <pthread.h>
#include <sched.h>
#include <sys/mman.h>
#include <time.h>

#define EXPORT __attribute__((visibility("default")))

// On huge pages, if there are enough bytes to fill one.
static inline void *allocate(size_t size) {
    enum { HUGE_PAGE = 2 << 20 };
    void *data;
    if (posix_memalign(&data, size < HUGE_PAGE ? LINE : HUGE_PAGE, size)) return NULL;
#ifdef MADV_HUGEPAGE
    if (size >= HUGE_PAGE) madvise(data, size / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
#endif
    return data;
}
static inline void release(void *data) { free(data); }

// Takes part of a mapped file out of resident memory. `first` starts a page.
static inline void drop_pages(const void *first, size_t bytes) {
    madvise((void *)first, bytes, MADV_DONTNEED);
}

static inline double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
} Monitor;

static inline void monitor_open(Monitor *m) {
    pthread_mutex_init(&m->mutex, NULL), pthread_cond_init(&m->condition, NULL);
}
static inline void monitor_close(Monitor *m) {
    pthread_cond_destroy(&m->condition), pthread_mutex_destroy(&m->mutex);
}
static inline void monitor_lock(Monitor *m) { pthread_mutex_lock(&m->mutex); }
static inline void monitor_unlock(Monitor *m) { pthread_mutex_unlock(&m->mutex); }
static inline void monitor_wake_all(Monitor *m) { pthread_cond_broadcast(&m->condition); }
static inline void monitor_wait(Monitor *m) { pthread_cond_wait(&m->condition, &m->mutex); }

typedef struct {
    pthread_t handle;
    ThreadMain *main;
    void *argument;
} Thread;

static inline void *thread_entry(void *t) { return ((Thread *)t)->main(((Thread *)t)->argument), NULL; }

static inline bool thread_start(Thread *t, unsigned stack_bytes) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, stack_bytes);
    const bool started = !pthread_create(&t->handle, &attributes, thread_entry, t);
    pthread_attr_destroy(&attributes);
    return started;
}

static inline void thread_join(Thread *t) { pthread_join(t->handle, NULL); }
static inline void thread_yield(void) { sched_yield(); }
#endif

// An Arm CPU tells its features only to the system.
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static inline bool has_dot_product(void) { return getauxval(AT_HWCAP) >> 20 & 1; }
static inline bool has_i8mm(void) { return getauxval(AT_HWCAP2) >> 13 & 1; }
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
static inline bool has_dot_product(void) { return true; } // on all Apple silicon
static inline bool has_i8mm(void) {
    int present = 0;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &present, &(size_t){sizeof present}, NULL, 0);
    return present;
}
#elif defined(__aarch64__) && defined(_WIN32)
static inline bool has_dot_product(void) {
    return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
}
static inline bool has_i8mm(void) { return false; }
#else
static inline bool has_dot_product(void) { return false; }
static inline bool has_i8mm(void) { return false; }
#endif
