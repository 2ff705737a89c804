#include "engines/native_results.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "base/flags.h"
#include "engines/engine.h"

namespace unimem {

NativeResults::NativeResults(Engine* engine, c10::Device device, size_t most_to_evict_for)
    : engine(engine), device(device), most_to_evict_for(most_to_evict_for) {}

NativeResults::~NativeResults() {
  for (const c10::Stream& side : side_streams) try {
      c10::Event done(side.device_type());
      done.record(side);
      engine->on_its_stream([&] {
        done.block(c10::impl::VirtualGuardImpl(side.device_type()).getStream(engine->device()));
      });
    } catch (const c10::Error&) {
      // The GPU has failed, which the next wait reports.
    }
}

bool means_the_stock_gpu() {
  const Engine* engine = engine_at_work ? engine_at_work : NativeResults::current_engine();
  return engine && engine->device().type() == flags::stands_for;
}

c10::DataPtr allocate_natively(Engine& engine, size_t nbytes) {
  if (NativeResults::current_engine() == &engine &&
      NativeResults::current()->allocate_on_its_stream)
    return NativeResults::current()->allocate_on_its_stream(engine.allocator(), nbytes);
  const NativeResults not_a_kernels = NativeResults::for_ourselves();
  c10::DataPtr bytes;
  engine.on_its_stream([&] { bytes = engine.allocator()->allocate(nbytes); });
  return bytes;
}

}  // namespace unimem
