// Loads the program, and answers the few system calls that one without threads needs.
#include <elf.h>
#include <sys/syscall.h>

typedef unsigned long u64;
extern char head[], elf[];

// Nothing is paged, so a mapping of kLarge or more gets only kLent, and is reused when unmapped.
enum { kStack = 0xFF0000, kLarge = 128 << 20, kLent = 40 << 20, kMemory = 1 << 30 };
enum { kPageTable = 0x12000, kPage = 2 << 20 };
static u64 spare[100], spares, heap = 16 << 20, mapped = 128 << 20;

static void put(short port, char c) { asm volatile("outb %0,%1" ::"a"(c), "Nd"(port)); }
static void say(short port, const char* text) { while (*text) put(port, *text++); }
static void zero(u64 at, u64 bytes) {
  u64 words = (bytes + 7) / 8;
  asm volatile("rep stosq" : "+D"(at), "+c"(words) : "a"(0ul) : "memory");
}

u64 load(void) {
  Elf64_Ehdr* header = (void*)elf;
  Elf64_Phdr* parts = (void*)(elf + header->e_phoff);
  for (int i = 0; i < header->e_phnum; i++) {
    if (parts[i].p_type != PT_LOAD) continue;
    u64 to = parts[i].p_vaddr, from = (u64)elf + parts[i].p_offset, bytes = parts[i].p_filesz;
    zero(to, parts[i].p_memsz);
    asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes)::"memory");
  }
  u64 stack[] = {ARGUMENT_COUNT,
#include "arguments"
                 0, 0, AT_PHDR, (u64)parts, AT_PHNUM, header->e_phnum,
                 AT_PAGESZ, 4096, AT_RANDOM, (u64)elf, 0, 0};
  for (u64 i = 0; i < sizeof stack / 8; i++) ((volatile u64*)kStack)[i] = stack[i];
  return header->e_entry;
}

static long map(u64 bytes) {
  const int is_large = bytes >= kLarge;
  if (is_large && spares) return zero(spare[--spares], kLent), spare[spares];
  const u64 at = is_large ? (mapped + kPage - 1) & -(u64)kPage : mapped;
  mapped = at + (is_large ? kLent + kPage : (bytes + 4095) & -4096ul);
  if (mapped > kMemory) return -12;
  // The page after it goes, so that using more faults, and does not overwrite the next mapping.
  if (is_large) ((volatile u64*)kPageTable)[mapped / kPage - 1] = 0;
  return at;
}

long system_call(u64 a, u64 b, u64 c, u64 number) {
  switch (number) {
    case SYS_write:
      for (u64 i = 0; i < c; i++) put(0xE9, ((char*)b)[i]);
      return c;
    case SYS_mmap: return map(b);
    case SYS_munmap:
      if (b >= kLarge && spares < 100) spare[spares++] = a;
      return 0;
    case SYS_brk:
      if (a > (u64)head) return heap;
      if (a > heap) zero(heap, a - heap);
      return a ? heap = a : heap;
    case SYS_arch_prctl:  // sets FS; the request for AMX is simply granted
      if (a == 0x1002) asm volatile("wrmsr" ::"c"(0xC0000100), "a"(b), "d"(b >> 32));
      return 0;
    case SYS_clock_gettime: return zero(b, 16), 0;
    case SYS_mprotect: case SYS_madvise: case SYS_futex: return 0;
    case SYS_tkill: case SYS_tgkill: case SYS_exit_group:
      say(0xE9, number == SYS_exit_group && !a ? "EXIT 0\n" : "EXIT 1\n");
      say(0x8900, "Shutdown");
  }
  return -38;
}
