#include "plot.h"

#include <algorithm>
#include <cmath>
#include <ostream>
#include <sstream>
#include <string>

namespace pagedkv::cli {
namespace {

constexpr double kLeft = 60;
constexpr double kRight = 620;
constexpr double kTop = 44;
constexpr double kBottom = 340;
constexpr double kInset = 36;       // Between the frame and the outer points.
constexpr double kLabelWidth = 52;  // Points closer than this share one label.

std::string rounded(double value, const char* unit) {
  std::ostringstream text;
  text << std::round(value * 10) / 10 << unit;
  return text.str();
}

std::string size_label(const Capacity& size) {
  if (!size.bytes) return std::to_string(size.blocks.value_or(0));
  const auto bytes = static_cast<double>(*size.bytes);
  if (bytes >= 0x1p40) return rounded(bytes / 0x1p40, " TiB");
  return bytes >= 0x1p30 ? rounded(bytes / 0x1p30, " GiB") : rounded(bytes / 0x1p20, " MiB");
}

void label(std::ostream& out, double x, double y, const std::string& text,
           const char* anchor = "middle") {
  out << "<text x='" << x << "' y='" << y << "' text-anchor='" << anchor << "'>" << text
      << "</text>\n";
}

void rule(std::ostream& out, double y, const char* style) {
  out << "<path d='M" << kLeft << ' ' << y << 'H' << kRight << "' " << style << "/>\n";
}

}  // namespace

void draw_curve(std::vector<Point> points, int64_t block_size, std::ostream& out) {
  const double best = 100 * std::ranges::max(points, {}, &Point::hit_rate).hit_rate;
  const int tick = best < 12 ? 2 : (best < 60 ? 10 : 20);
  const int top = std::min(100, (static_cast<int>(best * 1.05) / tick + 1) * tick);
  const auto y_of = [&](double percent) { return kBottom - (kBottom - kTop) * percent / top; };

  out << "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 640 400' font-family='sans-serif'"
         " font-size='12'>\n<rect width='640' height='400' fill='white'/>\n";
  label(out, kLeft, 20, "Hit rate, in blocks", "start");
  label(out, (kLeft + kRight) / 2, 386,
        points[0].size.bytes
            ? "Memory (log scale)"
            : "Capacity in blocks of " + std::to_string(block_size) + " tokens (log scale)");
  for (int percent = 0; percent <= top; percent += tick) {
    rule(out, y_of(percent), "stroke='#ddd'");
    label(out, kLeft - 8, y_of(percent) + 4, rounded(percent, "%"), "end");
  }
  const auto unbounded = [](const Point& point) { return !point.size.blocks; };
  if (const auto limit = std::ranges::find_if(points, unbounded); limit != points.end()) {
    const double percent = 100 * limit->hit_rate;
    rule(out, y_of(percent), "stroke='#555' stroke-dasharray='5 4'");
    label(out, kLeft + 4, y_of(percent) - 6, "unbounded: " + rounded(percent, "%"), "start");
  }
  std::erase_if(points, unbounded);

  const auto log_size = [](const Point& point) { return std::log(point.size.blocks.value_or(1)); };
  std::ranges::sort(points, {}, log_size);
  std::ostringstream curve;
  double labelled = 0;
  for (const Point& point : points) {
    const double span = log_size(points.back()) - log_size(points.front());
    const double along = span > 0 ? (log_size(point) - log_size(points.front())) / span : 0.5;
    const double x = kLeft + kInset + along * (kRight - kLeft - 2 * kInset);
    const double y = y_of(100 * point.hit_rate);
    curve << x << ',' << y << ' ';
    out << "<circle cx='" << x << "' cy='" << y << "' r='4' fill='#1f6fb2'/>\n";
    if (x - labelled < kLabelWidth) continue;
    labelled = x;
    label(out, x, y - 10, rounded(100 * point.hit_rate, "%"));
    label(out, x, kBottom + 20, size_label(point.size));
  }
  out << "<polyline points='" << curve.str()
      << "' fill='none' stroke='#1f6fb2' stroke-width='2'/>\n</svg>\n";
}

}  // namespace pagedkv::cli
