#pragma once

#include <stdexcept>
#include <string>

#include "pagedkv/export.h"

namespace pagedkv {

/// The base of every error. A call that throws one has changed nothing, unless it says otherwise.
/// Beside these, a call may throw `std::bad_alloc`, or whatever the host's `Executor` throws.
class PAGEDKV_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad argument, or a call that is not allowed in the present state.
class PAGEDKV_API InvalidArgument : public Error {
 public:
  using Error::Error;
};

/// The memory budget cannot hold the request, even with every cached page evicted.
class PAGEDKV_API OutOfPages : public Error {
 public:
  using Error::Error;
};

/// The keys or the recurrent state needed to go on from a position are no longer held.
class PAGEDKV_API CannotRewind : public Error {
 public:
  using Error::Error;
};

/// A record is damaged, cut short, made for another model or written by a newer release.
class PAGEDKV_API BadRecord : public Error {
 public:
  using Error::Error;
};

/// A file or a server could not be read or written.
class PAGEDKV_API IoError : public Error {
 public:
  /// Makes the error from a message and an errno value. A `Store` of your own may throw it.
  explicit IoError(const std::string& message, int code = 0) : Error(message), code_(code) {}
  /// Returns the errno value behind the error, such as ENOENT or ENOSPC, or 0 if there is none.
  [[nodiscard]] int code() const { return code_; }

 private:
  int code_;
};

}  // namespace pagedkv
