// The mappers and their driver bindings, without torch, for ctypes.
#include "engines/cuda/mapper.h"
#include "engines/mps/mapper.h"
#include "engines/xpu/mapper.h"
#include "mapping/regions.h"

using namespace unimem;

namespace {

struct Opened {
  std::unique_ptr<Mapper> mapper;
  bool integrated;
  std::optional<Regions> regions = std::nullopt;
};

template <typename Derived, typename Driver>
Opened* open_with(Driver driver) {
  auto mapper = std::make_unique<Derived>(std::move(driver));
  const bool integrated = mapper->facts().integrated;
  return new Opened{std::move(mapper), integrated};
}

Opened* open_driver(const std::string& kind, const std::string& library) {
  if (kind == "cuda") return open_with<CudaMapper>(drivers::open_cuda(0, library));
  if (kind == "hip") return open_with<CudaMapper>(drivers::open_hip(0, library));
  if (kind == "xpu") {
    return open_with<XpuMapper>(drivers::LevelZero(drivers::torch_xpu_context(library), library));
  }
  const drivers::Metal metal(reinterpret_cast<void*>(1), library);
  return new Opened{std::make_unique<MpsMapper>(metal), metal.has_unified_memory()};
}

std::string error;

}  // namespace

extern "C" {

Opened* harness_open(const char* kind, const char* library) {
  try {
    Opened* opened = open_driver(kind, library);
    opened->regions.emplace(*opened->mapper);
    return opened;
  } catch (const std::exception& failure) {
    error = failure.what();
    return nullptr;
  }
}

const char* harness_error() {
  return error.c_str();
}

bool harness_integrated(Opened* opened) {
  return opened->integrated;
}

bool harness_sees_all_memory(Opened* opened) {
  return opened->mapper->rules().sees_all_memory;
}

// `found` gets the handle and the offset of `begin`, or stays zero if the range was refused.
void* harness_acquire(Opened* opened, const char* begin, size_t size, NativeBytes* found) {
  auto mapping = opened->regions->acquire({begin, begin + size});
  *found = mapping->locate(begin).value_or(NativeBytes{});
  return new std::shared_ptr<Mapping>(std::move(mapping));
}

void harness_release(std::shared_ptr<Mapping>* mapping) {
  delete mapping;
}

size_t harness_metal_working_set(Opened* opened) {
  return static_cast<MpsMapper&>(*opened->mapper).driver().working_set();
}

bool harness_xpu_float64(Opened* opened) {
  return static_cast<XpuMapper&>(*opened->mapper).facts().float64;
}

void* harness_metal_contents(Opened* opened, void* buffer) {
  return static_cast<MpsMapper&>(*opened->mapper).driver().shared_contents(buffer);
}
}
