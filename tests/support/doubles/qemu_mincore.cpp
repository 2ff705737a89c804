// qemu passes mincore to the host, which answers for each of its own 4 KiB pages, and so overruns a
// buffer that has an entry for each emulated page. tools/emulate_arm.py links this in its place.
#include <unistd.h>

#include <vector>

extern "C" int __real_mincore(void* base, size_t size, unsigned char* resident);

extern "C" int __wrap_mincore(void* base, size_t size, unsigned char* resident) {
  constexpr size_t kHostPage = 4096;
  const size_t step = getpagesize() / kHostPage;
  std::vector<unsigned char> of_host(size / kHostPage);
  const int status = __real_mincore(base, size, of_host.data());
  for (size_t i = 0; i < of_host.size(); i += step) resident[i / step] = of_host[i];
  return status;
}
