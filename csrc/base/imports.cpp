#include "base/imports.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <span>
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

struct ImportSlot {
  void** address;
  bool read_only;  // The loader protected its page after filling it.
};

#ifdef __APPLE__
// The loader fills these sections with the addresses of a library's imports.
std::vector<ImportSlot> import_slots(std::string_view library, const char* symbol) {
  std::vector<ImportSlot> slots;
  const void* address = dlsym(RTLD_DEFAULT, symbol);
  for (uint32_t image = 0; address && image < _dyld_image_count(); ++image) {
    if (std::string_view(_dyld_get_image_name(image)).find(library) == library.npos) continue;
    const auto* header = reinterpret_cast<const mach_header_64*>(_dyld_get_image_header(image));
    for (const std::string_view segment : {"__DATA_CONST", "__DATA"}) {
      for (const char* section : {"__got", "__la_symbol_ptr"}) {
        unsigned long size = 0;
        auto** table =
            reinterpret_cast<void**>(getsectiondata(header, segment.data(), section, &size));
        for (size_t i = 0; table && i < size / sizeof(void*); ++i) {
          if (table[i] == address) slots.push_back({table + i, segment == "__DATA_CONST"});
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
// A call's slot is in the first table of relocations or, if built with -fno-plt, in the second.
void add_slots(const dl_phdr_info& image, const char* symbol, std::vector<ImportSlot>& slots) {
  ElfW(Addr) tables[DT_NUM] = {}, protected_begin = 0, protected_end = 0;
  const auto page = static_cast<ElfW(Addr)>(getpagesize());
  for (const ElfW(Phdr) & part : std::span(image.dlpi_phdr, image.dlpi_phnum)) {
    const ElfW(Addr) start = image.dlpi_addr + part.p_vaddr;
    if (part.p_type == PT_GNU_RELRO) {
      protected_begin = start;
      protected_end = (start + part.p_memsz) / page * page;
    }
    if (part.p_type != PT_DYNAMIC) continue;
    for (auto* entry = reinterpret_cast<const ElfW(Dyn)*>(start); entry->d_tag; ++entry) {
      if (entry->d_tag < DT_NUM) tables[entry->d_tag] = entry->d_un.d_ptr;
    }
  }
  const auto* names = reinterpret_cast<const char*>(tables[DT_STRTAB]);
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(tables[DT_SYMTAB]);
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), {DT_RELA, DT_RELASZ}}) {
    const auto* first = reinterpret_cast<const ElfW(Rela)*>(tables[table]);
    for (const ElfW(Rela) & entry : std::span(first, tables[size] / sizeof(*first))) {
      const size_t number = ELF64_R_SYM(entry.r_info);
      if (number == 0 || std::strcmp(names + symbols[number].st_name, symbol) != 0) continue;
      const ElfW(Addr) slot = image.dlpi_addr + entry.r_offset;
      slots.push_back(
          {reinterpret_cast<void**>(slot), protected_begin <= slot && slot < protected_end});
    }
  }
}

std::vector<ImportSlot> import_slots(std::string_view library, const char* symbol) {
  std::vector<ImportSlot> slots;
  auto visit = [&](const dl_phdr_info& image) {
    if (std::string_view(image.dlpi_name).find(library) != library.npos) {
      add_slots(image, symbol, slots);
    }
  };
  const auto call = [](dl_phdr_info* image, size_t, void* visitor) {
    return (*static_cast<decltype(visit)*>(visitor))(*image), 0;
  };
  dl_iterate_phdr(call, &visit);
  return slots;
}

bool make_writable(void* page, size_t size) {
  return mprotect(page, size, PROT_READ | PROT_WRITE) == 0;
}
#endif

}  // namespace

bool rebind_import(std::string_view library, const char* symbol, void* replacement) {
  const std::vector<ImportSlot> slots = import_slots(library, symbol);
  const auto size = static_cast<uintptr_t>(getpagesize());
  for (const auto& [address, read_only] : slots) {
    void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) / size * size);
    if (read_only && !make_writable(page, size)) return false;
    __atomic_store_n(address, replacement, __ATOMIC_RELEASE);
    if (read_only) mprotect(page, size, PROT_READ);
  }
  return !slots.empty();
}

}  // namespace unimem
