#include "base/imports.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <vector>

#ifdef __APPLE__
#include <mach-o/dyld.h>
#include <mach-o/getsect.h>
#include <mach/mach.h>
#else
#include <link.h>
#endif

namespace unimem {
namespace {

#ifdef __APPLE__
// The loader fills these sections with the addresses of a library's imports.
std::vector<void**> import_slots(std::string_view library, const char* symbol) {
  std::vector<void**> slots;
  const void* address = dlsym(RTLD_DEFAULT, symbol);
  for (uint32_t image = 0; address && image < _dyld_image_count(); ++image) {
    if (std::string_view(_dyld_get_image_name(image)).find(library) == library.npos) continue;
    const auto* header = reinterpret_cast<const mach_header_64*>(_dyld_get_image_header(image));
    for (const char* segment : {"__DATA_CONST", "__DATA"}) {
      for (const char* section : {"__got", "__la_symbol_ptr"}) {
        unsigned long size = 0;
        auto** table = reinterpret_cast<void**>(getsectiondata(header, segment, section, &size));
        for (size_t i = 0; table && i < size / sizeof(void*); ++i) {
          if (table[i] == address) slots.push_back(table + i);
        }
      }
    }
  }
  return slots;
}

bool make_writable(void* page, size_t size) {
  return vm_protect(mach_task_self(), reinterpret_cast<vm_address_t>(page), size, false,
                    VM_PROT_READ | VM_PROT_WRITE | VM_PROT_COPY) == KERN_SUCCESS;
}
#else
std::vector<void**> import_slots(std::string_view library, const char* symbol) {
  std::vector<void**> slots;
  for (const link_map* image = _r_debug.r_map; image; image = image->l_next) {
    if (std::string_view(image->l_name).find(library) == library.npos) continue;
    ElfW(Addr) tables[DT_NUM] = {};
    for (const ElfW(Dyn)* entry = image->l_ld; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag < DT_NUM) tables[entry->d_tag] = entry->d_un.d_ptr;
    }
    const auto* names = reinterpret_cast<const char*>(tables[DT_STRTAB]);
    const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(tables[DT_SYMTAB]);
    const auto* calls = reinterpret_cast<const ElfW(Rela)*>(tables[DT_JMPREL]);
    for (size_t i = 0; i < tables[DT_PLTRELSZ] / sizeof(*calls); ++i) {
      if (std::strcmp(names + symbols[ELF64_R_SYM(calls[i].r_info)].st_name, symbol) != 0) continue;
      slots.push_back(reinterpret_cast<void**>(image->l_addr + calls[i].r_offset));
    }
  }
  return slots;
}

bool make_writable(void* page, size_t size) {
  return mprotect(page, size, PROT_READ | PROT_WRITE) == 0;
}
#endif

}  // namespace

bool rebind_import(std::string_view library, const char* symbol, void* replacement) {
  const std::vector<void**> slots = import_slots(library, symbol);
  const auto page = static_cast<uintptr_t>(getpagesize());
  for (void** slot : slots) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(slot) / page * page;
    if (!make_writable(reinterpret_cast<void*>(start), page)) return false;
    __atomic_store_n(slot, replacement, __ATOMIC_RELEASE);
  }
  return !slots.empty();
}

uint64_t libraries_loaded() {
#ifdef __APPLE__
  return _dyld_image_count();
#else
  uint64_t count = 0;
  const auto read = [](dl_phdr_info* image, size_t, void* count) {
    *static_cast<uint64_t*>(count) = image->dlpi_adds;
    return 1;
  };
  dl_iterate_phdr(read, &count);
  return count;
#endif
}

}  // namespace unimem
