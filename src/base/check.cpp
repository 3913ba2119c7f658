#include "base/check.h"

#include <sstream>

namespace pagedkv {

std::string join_parts(std::initializer_list<MessagePart> parts) {
  std::ostringstream text;
  for (const MessagePart& part : parts) part.print(text, part.value);
  return text.str();
}

}  // namespace pagedkv
