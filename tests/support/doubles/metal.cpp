// libobjc, with a Metal device behind it.
#include <set>

#include "double.h"

namespace {

std::map<uintptr_t, uintptr_t> buffers;  // Each one's contents.
uintptr_t last_buffer = 0x100;

uintptr_t new_buffer(void* pages, size_t size, uintptr_t options, void* deallocator) {
  require(options == 0, "buffers are shared and hazard-tracked");
  require(!deallocator, "the pages stay ours");
  require(size <= static_cast<size_t>(settings["max_buffer_length"]), "maxBufferLength holds");
  if (!require(is_whole_pages(pages, size), "buffers are whole pages")) return 0;
  if (settings["refuse"]) return 0;
  buffers[++last_buffer] = reinterpret_cast<uintptr_t>(pages);
  mapped[last_buffer] = {size, last_buffer};  // Buffers may overlap, so they are known by object.
  return last_buffer;
}

}  // namespace

extern "C" {

const std::string* sel_registerName(const char* name) {
  static std::set<std::string> selectors;
  return &*selectors.insert(name).first;
}

uintptr_t objc_msgSend(uintptr_t receiver, const std::string* selector, void* pages, size_t size,
                       uintptr_t options, void* deallocator) {
  if (buffers.contains(receiver)) {
    if (*selector == "storageMode") return settings["private_storage"] ? 2 : 0;
    if (*selector == "contents") {
      require(!settings["private_storage"], "private buffers have no contents");
      return buffers[receiver];
    }
    if (*selector == "release") {
      buffers.erase(receiver);
      return forget(reinterpret_cast<void*>(receiver));
    }
  } else if (require(receiver == 1, "messages go to the device or to a live buffer")) {
    // Only the low byte of a BOOL is defined.
    if (*selector == "hasUnifiedMemory") return 0xAB00 | settings["integrated"];
    if (*selector == "recommendedMaxWorkingSetSize") return settings["working_set"];
    if (*selector == "maxBufferLength") return settings["max_buffer_length"];
    if (*selector == "newBufferWithBytesNoCopy:length:options:deallocator:") {
      return new_buffer(pages, size, options, deallocator);
    }
  }
  return require(false, ("a known selector, not " + *selector).c_str());
}
}
