#include "platform/arena.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>
#include <system_error>

#include "base/check.h"

namespace pagedkv {
namespace {

constexpr int64_t kHugePage = int64_t{2} << 20;

}  // namespace

Arena::Arena(int64_t bytes, const MappedFile& file)
    : mapped_bytes_(static_cast<size_t>(std::max(bytes, file.address + file.bytes)) + kHugePage) {
  // Only what is private and writable counts against `ulimit -d` and strict overcommit, so the
  // file's part is never that.
  mapping_ =
      mmap(nullptr, mapped_bytes_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping_ == MAP_FAILED) {
    const std::error_code cause(errno, std::generic_category());
    const std::string spill = file.bytes > 0 ? concat(" and the size of spill ", file.bytes) : "";
    fail("Cache: memory is ", bytes, " bytes", spill, ", more than this system can address (",
         cause.message(), "); give less");
  }
  const auto start = reinterpret_cast<intptr_t>(mapping_);
  data_ = static_cast<std::byte*>(mapping_) + (round_up(start, kHugePage) - start);
  if (mprotect(data_, static_cast<size_t>(bytes), PROT_READ | PROT_WRITE) != 0) {
    const std::error_code cause(errno, std::generic_category());
    munmap(mapping_, mapped_bytes_);
    fail("Cache: memory is ", bytes, " bytes, more than this system grants the process (",
         cause.message(), "); give less, or raise `ulimit -d`");
  }
#ifdef MADV_HUGEPAGE
  // A sequence's pages are scattered, so without huge pages almost every one misses the TLB. It is
  // harmless if the system refuses.
  madvise(data_, static_cast<size_t>(bytes), MADV_HUGEPAGE);
#endif
  if (file.bytes == 0) return;
  if (mmap(data_ + file.address, static_cast<size_t>(file.bytes), PROT_READ | PROT_WRITE,
           MAP_SHARED | MAP_FIXED, file.descriptor, 0) == MAP_FAILED) {
    const int code = errno;
    munmap(mapping_, mapped_bytes_);
    throw IoError(
        concat("Cache: cannot map the spill file: ", std::generic_category().message(code),
               "; give a directory on a local disk"),
        code);
  }
}

Arena::~Arena() { munmap(mapping_, mapped_bytes_); }

void Arena::discard(Range offsets) {
  const int64_t unit = sysconf(_SC_PAGESIZE);
  const int64_t start = round_up(offsets.start, unit);
  const int64_t stop = offsets.stop / unit * unit;
  if (start < stop) madvise(data_ + start, static_cast<size_t>(stop - start), MADV_DONTNEED);
}

}  // namespace pagedkv
