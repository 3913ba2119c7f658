#pragma once

#include <cstdint>
#include <iosfwd>
#include <vector>

#include "capacities.h"

namespace pagedkv::cli {

struct Point {
  Capacity size;
  double hit_rate = 0;
};

/// Draws hit rate over size as SVG. A size with no bound is a dashed line.
void draw_curve(std::vector<Point> points, int64_t block_size, std::ostream& out);

}  // namespace pagedkv::cli
