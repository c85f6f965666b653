// Threads that share out a job's tasks. The caller works too and waits only for tasks that were taken, so a thread
// that has lost its core to another process delays no other.
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>

#include "kernels.h"

// Long enough to span the gaps within a step, and short enough to leave the cores to others between steps.
#define PATIENCE_NS 200000

static struct {
    void (*run)(const void *job, int task);
    const void *job;
    int tasks;
    _Alignas(64) atomic_int untaken;
    _Alignas(64) atomic_int unfinished;
} current;

static int threads = 1;
static pthread_mutex_t one_job_at_a_time = PTHREAD_MUTEX_INITIALIZER;

// Wakes the threads that have stopped spinning and gone to sleep.
struct bell {
    pthread_mutex_t lock;
    pthread_cond_t rung;
    atomic_int sleepers;
};
static struct bell job_posted = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};
static struct bell job_finished = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0};

static bool has_tasks(void) { return current.untaken > 0; }
static bool is_finished(void) { return current.unfinished == 0; }

static int64_t nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000LL + now.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void wait_for(bool (*condition)(void), struct bell *bell) {
    for (int64_t deadline = nanoseconds() + PATIENCE_NS; nanoseconds() < deadline; relax())
        if (condition()) return;
    pthread_mutex_lock(&bell->lock);
    bell->sleepers++;
    while (!condition()) pthread_cond_wait(&bell->rung, &bell->lock);
    bell->sleepers--;
    pthread_mutex_unlock(&bell->lock);
}

static void ring(struct bell *bell) {
    if (!bell->sleepers) return;
    pthread_mutex_lock(&bell->lock);
    pthread_cond_broadcast(&bell->rung);
    pthread_mutex_unlock(&bell->lock);
}

static void work(void) {
    for (int left; (left = current.untaken) > 0;) {
        if (!atomic_compare_exchange_weak(&current.untaken, &left, left - 1)) continue;
        // The job cannot end while this task is unfinished, so its fields do not change.
        current.run(current.job, current.tasks - left);
        if (--current.unfinished == 0) ring(&job_finished);
    }
}

static void *serve(void *nothing) {
    for (;;) {
        wait_for(has_tasks, &job_posted);
        work();
    }
    return nothing;
}

void lf_start_threads(int count) {
    for (pthread_t thread; threads < count && pthread_create(&thread, NULL, serve, NULL) == 0; threads++)
        pthread_detach(thread);
}

int thread_count(void) { return threads; }

void parallel(int tasks, void (*run)(const void *job, int task), const void *job) {
    if (tasks <= 1 || threads == 1) {
        for (int task = 0; task < tasks; task++) run(job, task);
        return;
    }
    pthread_mutex_lock(&one_job_at_a_time);
    current.run = run;
    current.job = job;
    current.tasks = tasks;
    current.unfinished = tasks;
    current.untaken = tasks;
    ring(&job_posted);
    work();
    wait_for(is_finished, &job_finished);
    pthread_mutex_unlock(&one_job_at_a_time);
}
