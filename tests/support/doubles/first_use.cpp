// Preloaded, it has another thread fork while one of the extension's local statics is being made.
// If that fork gets through, its child would wait for the static forever. Probing starts once
// PROBE_FIRST_USES is set, and prints the address of each such static's guard, for nm to name.
#include <cxxabi.h>
#include <dlfcn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <future>
#include <thread>

namespace {

bool can_fork_now() {
  std::packaged_task<void()> task([] {
    const pid_t child = fork();
    if (child == 0) _exit(0);
    waitpid(child, nullptr, 0);
  });
  const std::future<void> forked = task.get_future();
  std::thread(std::move(task)).detach();
  // A fork that waits for a lock of this thread's goes on only after we return.
  return forked.wait_for(std::chrono::seconds(1)) == std::future_status::ready;
}

}  // namespace

int __cxxabiv1::__cxa_guard_acquire(__guard* guard) {
  const auto real = reinterpret_cast<int (*)(__guard*)>(dlsym(RTLD_NEXT, "__cxa_guard_acquire"));
  const int is_first = real(guard);
  Dl_info owner;
  if (is_first && std::getenv("PROBE_FIRST_USES") && dladdr(guard, &owner) &&
      std::strstr(owner.dli_fname, "torch_unimem/_C")) {
    const auto offset = reinterpret_cast<char*>(guard) - static_cast<char*>(owner.dli_fbase);
    std::fprintf(stderr, "first use %016tx %s\n", offset, can_fork_now() ? "exposed" : "locked");
  }
  return is_first;
}
