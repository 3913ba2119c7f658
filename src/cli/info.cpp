#include "commands.h"
#include "pagedkv/build_info.h"

namespace pagedkv::cli {

Report info() {
  const BuildInfo build = build_info();
  return {Fields{{"version", build.version},
                 {"cpu_target", build.cpu_target},
                 {"cpu_targets", List(build.cpu_targets.begin(), build.cpu_targets.end())},
                 {"back_ends", List(build.back_ends.begin(), build.back_ends.end())},
                 {"available_cpus", build.available_cpus},
                 {"memory_limit", build.memory_limit}}};
}

}  // namespace pagedkv::cli
