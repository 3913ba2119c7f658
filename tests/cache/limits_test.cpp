// The limits of control groups, read from copies of the trees that systems and containers show.
#include "platform/limits.h"

#include <gtest/gtest.h>

#include <fstream>
#include <map>
#include <string>
#include <utility>

#include "records/fixtures.h"

namespace pagedkv::test {
namespace {

using Limits = std::pair<int64_t, int64_t>;  // CPUs and bytes, with 0 for no limit.

constexpr const char* kV2Mount =
    "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
    "30 22 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n";

Limits limits_of(const char* cgroup, const char* mountinfo,
                 std::map<std::string, std::string> files) {
  const Scratch root;
  files["proc/self/cgroup"] = cgroup;
  files["proc/self/mountinfo"] = mountinfo;
  for (const auto& [name, text] : files) {
    std::filesystem::create_directories((root.path() / name).parent_path());
    std::ofstream(root.path() / name) << text;
  }
  const CgroupLimits limits = cgroup_limits(root.path());
  return {limits.cpus.value_or(0), limits.memory.value_or(0)};
}

TEST(Cgroups, AContainerSeesItsOwnGroupAsTheRoot) {
  EXPECT_EQ(limits_of("0::/\n", kV2Mount,
                      {{"cg/cpu.max", "200000 100000\n"}, {"cg/memory.max", "4294967296\n"}}),
            Limits(2, 4294967296));
}

TEST(Cgroups, TheTightestAncestorCountsAndOtherGroupsDoNot) {
  EXPECT_EQ(limits_of("0::/jobs/a:7/task\n", kV2Mount,
                      {{"cg/jobs/cpu.max", "250000 100000\n"},
                       {"cg/jobs/memory.max", "9000\n"},
                       {"cg/jobs/a:7/cpu.max", "400000 50000\n"},
                       {"cg/jobs/a:7/memory.max", "5000\n"},
                       {"cg/jobs/a:7/task/cpu.max", "max 100000\n"},
                       {"cg/jobs/a:7/task/memory.max", "max\n"},
                       {"cg/jobs/b/cpu.max", "1000 100000\n"},
                       {"cg/jobs/b/memory.max", "1\n"}}),
            Limits(3, 5000));
}

TEST(Cgroups, Version1HasAHierarchyForEachController) {
  EXPECT_EQ(limits_of("5:cpuset:/pinned\n4:memory:/job\n3:cpu,cpuacct:/slice/job\n0::/\n",
                      "31 22 0:27 / /cg/set rw - cgroup cgroup rw,cpuset\n"
                      "32 22 0:28 / /cg/c\\040pu rw - cgroup cgroup rw,cpu,cpuacct\n"
                      "33 22 0:29 / /cg/memory rw - cgroup cgroup rw,memory\n"
                      "34 22 0:30 / /cg/unified rw - cgroup2 cgroup2 rw\n",
                      {{"cg/c pu/cpu.cfs_quota_us", "-1\n"},
                       {"cg/c pu/cpu.cfs_period_us", "100000\n"},
                       {"cg/c pu/slice/cpu.cfs_quota_us", "5000\n"},
                       {"cg/c pu/slice/cpu.cfs_period_us", "100000\n"},
                       {"cg/memory/memory.limit_in_bytes", "9223372036854771712\n"},
                       {"cg/memory/slice/memory.limit_in_bytes", "1\n"},
                       {"cg/memory/job/memory.limit_in_bytes", "8192\n"}}),
            Limits(1, 8192));
}

TEST(Cgroups, AMountMayBeginAtTheGroupAndHideItsAncestors) {
  EXPECT_EQ(limits_of("4:memory:/docker/abc\n3:cpu:/docker/abc/sub\n",
                      "32 22 0:28 /docker/abc /cg/cpu ro - cgroup cgroup rw,cpu\n"
                      "33 22 0:28 /docker/ab /cg/other ro - cgroup cgroup rw,cpu\n"
                      "34 22 0:29 /docker/abc /cg/memory ro - cgroup cgroup rw,memory\n",
                      {{"cg/cpu/sub/cpu.cfs_quota_us", "400000\n"},
                       {"cg/cpu/sub/cpu.cfs_period_us", "100000\n"},
                       {"cg/other/cpu.cfs_quota_us", "100000\n"},
                       {"cg/other/cpu.cfs_period_us", "100000\n"},
                       {"cg/memory/memory.limit_in_bytes", "9223372036854771712\n"},
                       {"cg/memory/memory.stat", "cache 0\nhierarchical_memory_limit 4096\n"}}),
            Limits(4, 4096));
}

TEST(Cgroups, WhatCannotBeUnderstoodSetsNoLimit) {
  const std::map<std::string, std::string> tight = {{"cg/cpu.max", "100000 100000\n"},
                                                    {"cg/memory.max", "1\n"}};
  EXPECT_EQ(limits_of("0::/../outside\n", kV2Mount, tight), Limits());
  EXPECT_EQ(limits_of("", kV2Mount, tight), Limits());
  EXPECT_EQ(limits_of("0::/\n", "\n- cgroup2 cgroup2 rw\n\\", tight), Limits());
  for (const char* text : {"", "\n", "100000 0\n", "1x 1\n", "99999999999999999999 1\n"}) {
    EXPECT_EQ(limits_of("0::/\n", kV2Mount, {{"cg/cpu.max", text}}), Limits()) << text;
  }
  EXPECT_FALSE(cgroup_limits("/no/such/folder").memory);
}

}  // namespace
}  // namespace pagedkv::test
