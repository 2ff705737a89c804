#include "storage/keeper.h"

#ifdef __linux__
#include <dirent.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

namespace unimem::keeper {
namespace {

struct Threads {
  Watch watch = nullptr;
  std::span<const int> inherited;
  const c10::function_ref<void()>* errand = nullptr;
  sem_t asked{}, answered{};
  pid_t watcher = 0;     // Zero unless both threads run.
  char folder[64] = {};  // The watcher's, below /proc.
};
Threads threads;
thread_local bool has_our_table = false;

void wait_on(sem_t& semaphore) {
  while (sem_wait(&semaphore) != 0) continue;
}

// The thread takes none of the program's signals, and little of its address space.
bool spawn(void* (*body)(void*)) {
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &before);
  pthread_attr_t small;
  pthread_attr_init(&small);
  pthread_attr_setstacksize(&small, size_t{1} << 20);
  pthread_t thread;
  // A library with much thread-local data needs a larger stack.
  const bool runs = pthread_create(&thread, &small, body, nullptr) == 0 ||
                    pthread_create(&thread, nullptr, body, nullptr) == 0;
  if (runs) pthread_detach(thread);
  pthread_attr_destroy(&small);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return runs;
}

// Docker forbids unshare() and allows close_range(), which Linux has had since 5.9.
bool take_a_table_of_our_own() {
  constexpr long kCloseRange = 436;
  constexpr unsigned kUnshare = 2;
  if (syscall(kCloseRange, ~0U, ~0U, kUnshare) != 0 && unshare(CLONE_FILES) != 0) return false;
  const auto drop = [](int descriptor) {
    if (std::ranges::find(threads.inherited, descriptor) == threads.inherited.end()) {
      close(descriptor);
    }
  };
  for (int stream = 0; stream < 3; ++stream) drop(stream);
  DIR* const copies = opendir("/proc/thread-self/fd");
  if (!copies) return false;
  while (const dirent* entry = readdir(copies)) {
    const int descriptor = std::atoi(entry->d_name);
    if (descriptor >= 3 && descriptor != dirfd(copies)) drop(descriptor);
  }
  closedir(copies);
  // What a library prints must not land in a file of ours.
  for (int stream = 0; stream < 3; ++stream) open("/", O_PATH);
  return true;
}

void* watch_for_signals(void*) {
  has_our_table = true;
  const bool has_folder =
      readlink("/proc/thread-self", threads.folder, sizeof(threads.folder) - 1) > 0;
  if (has_folder) threads.watcher = static_cast<pid_t>(syscall(SYS_gettid));
  const Watch watch = threads.watch;
  sem_post(&threads.answered);
  sigset_t urgent;
  sigemptyset(&urgent);
  sigaddset(&urgent, SIGURG);
  while (has_folder) {
    const auto pause = watch();
    const long milliseconds = pause ? pause->count() : 0;
    const timespec timeout{milliseconds / 1000, milliseconds % 1000 * 1'000'000};
    sigtimedwait(&urgent, nullptr, pause ? &timeout : nullptr);
  }
  return nullptr;
}

void* run_errands(void*) {
  has_our_table = true;
  if (!take_a_table_of_our_own() || !spawn(watch_for_signals)) {
    return sem_post(&threads.answered), nullptr;
  }
  for (;; sem_post(&threads.answered)) {
    wait_on(threads.asked);
    (*threads.errand)();
  }
}

}  // namespace

bool start(Watch watch, std::span<const int> inherited) {
  if (threads.watcher != 0) return true;
  threads.watch = watch;
  threads.inherited = inherited;
  sem_init(&threads.asked, 0, 0);
  sem_init(&threads.answered, 0, 0);
  if (spawn(run_errands)) wait_on(threads.answered);
  return threads.watcher != 0;
}

void forget() {
  threads = {};
}

void run(c10::function_ref<void()> errand) {
  if (has_our_table || threads.watcher == 0) return errand();
  threads.errand = &errand;
  sem_post(&threads.asked);
  wait_on(threads.answered);
}

int reopen(int ours, int flags) {
  char path[128];
  std::snprintf(path, sizeof(path), "/proc/%s/fd/%d",
                threads.watcher != 0 ? threads.folder : "thread-self", ours);
  return open(path, flags | O_CLOEXEC | O_NONBLOCK);
}

bool send_signals_to_watcher(int descriptor) {
  const f_owner_ex owner{F_OWNER_TID, threads.watcher};
  return fcntl(descriptor, F_SETOWN_EX, &owner) == 0;
}

void wake_watcher() {
  if (threads.watcher != 0) syscall(SYS_tgkill, getpid(), threads.watcher, SIGURG);
}

}  // namespace unimem::keeper
#endif
