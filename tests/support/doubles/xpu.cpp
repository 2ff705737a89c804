// libze_loader, with the numbers of ze_api.h, and the SYCL calls that lead to torch's context.
#include <cstring>

#include "double.h"

namespace {

constexpr int kOutOfHostMemory = 0x70000002, kUnsupportedSize = 0x78000009;
int sycl_context, native_context, driver, device;

struct Descriptor {
  uint32_t type;
  const Descriptor* next;
  const void* memory;  // Or the flags of a descriptor that is not of system memory.
  uint64_t size;
};

int list_one(uint32_t* count, void** items, void* item) {
  *count = !settings["no_device"];
  if (items) *items = item;
  return 0;
}

}  // namespace

namespace c10::xpu {
void* get_device_context() {
  return &sycl_context;
}
}  // namespace c10::xpu

namespace sycl::inline _V1 {
struct context {
  char get_backend() const;
  void* getNative() const;
};
char context::get_backend() const {
  return settings["opencl"] ? 1 : 2;
}
void* context::getNative() const {
  require(static_cast<const void*>(this) == &sycl_context, "the SYCL context is torch's");
  return &native_context;
}
}  // namespace sycl::inline _V1

extern "C" {

int zeInit(uint32_t) {
  return 0;
}

int zeDriverGet(uint32_t* count, void** drivers) {
  return list_one(count, drivers, &driver);
}

int zeDeviceGet(void*, uint32_t* count, void** devices) {
  return list_one(count, devices, &device);
}

int zeDriverGetExtensionProperties(void*, uint32_t* count, char (*extensions)[260]) {
  *count = settings["cannot_map"] ? 1 : 2;
  if (extensions) std::strcpy(extensions[0], "ZE_extension_float_atomics");
  if (extensions && *count > 1) std::strcpy(extensions[1], "ZE_extension_external_memmap_sysmem");
  return 0;
}

int zeDriverGetProperties(void*, uint32_t* properties) {
  require(properties[0] == 0x1, "the structure type of driver properties");
  properties[8] = 1234;
  return 0;
}

int zeDeviceGetProperties(void*, uint32_t* properties) {
  require(properties[0] == 0x3, "the structure type of device properties");
  std::memset(properties + 4, 0, 368 - 16);  // The whole of ze_device_properties_t.
  properties[7] = settings["integrated"];
  return 0;
}

int zeDeviceGetModuleProperties(void*, uint32_t* properties) {
  require(properties[0] == 0x5, "the structure type of module properties");
  std::memset(properties + 4, 0, 64 - 16);  // The whole of ze_device_module_properties_t.
  properties[5] = settings["no_float64"] ? 1 : 3;
  return 0;
}

int zeMemAllocHost(void* context, const Descriptor* host, size_t size, size_t, const void** out) {
  require(context == &native_context, "the context is torch's");
  require(!settings["cannot_map"], "the extension is looked for first");
  // Intel's driver looks for relaxed limits only in the first extension.
  const bool relaxed = host->next->type == 0x00020001 && (uintptr_t)host->next->memory % 2 == 1;
  if (!relaxed && size > size_t{4} << 30) return kUnsupportedSize;
  const Descriptor* system = relaxed ? host->next->next : host->next;
  require(host->type == 0x16 && system->type == 0x00020037, "the descriptors are chained");
  const void* pages = system->memory;
  require(system->size == size && is_whole_pages(pages, size), "ranges are whole pages");
  require(first_overlap(pages, size) == mapped.end(), "ranges do not overlap");
  if (settings["refuse"]) return kOutOfHostMemory;
  const auto address = reinterpret_cast<uintptr_t>(pages);
  mapped[address] = {size, address};
  *out = pages;
  return 0;
}

int zeMemFree(void*, void* pages) {
  return !forget(pages);
}
}
