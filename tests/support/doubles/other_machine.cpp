// Preloaded, it shows a process the files under OTHER_MACHINE in place of those in /proc and /sys.
#include <dlfcn.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string>

// What libstdc++'s streams call.
extern "C" FILE* fopen64(const char* path, const char* mode) {
  static const auto real = reinterpret_cast<decltype(&fopen64)>(dlsym(RTLD_NEXT, "fopen64"));
  const std::string other = std::getenv("OTHER_MACHINE") + std::string(path);
  return real(*path == '/' && access(other.c_str(), F_OK) == 0 ? other.c_str() : path, mode);
}

// A file that ends in ".missing" there hides its namesake.
extern "C" int open(const char* path, int flags, unsigned mode) {
  static const auto real = reinterpret_cast<decltype(&open)>(dlsym(RTLD_NEXT, "open"));
  const std::string hider = std::getenv("OTHER_MACHINE") + std::string(path) + ".missing";
  return *path == '/' && access(hider.c_str(), F_OK) == 0 ? (errno = ENOENT, -1)
                                                          : real(path, flags, mode);
}

extern "C" int open64(const char* path, int flags, unsigned mode) {
  return open(path, flags, mode);
}
