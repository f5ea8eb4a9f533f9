// Finds the channels that a pixel and a tap read.
#pragma once
#include "../../matmul/device/operands.cuh"

constexpr int kPiece = kPieceOf<0>;  // an image and its filter have one dtype

// Where a copy starts, and how much of it lies inside the image or the filter.
struct Channels {
  const void* first;
  int bytes;
};

// Where a pixel's first tap reads the image, which is (image, y, x, channel).
struct Corner {
  const char* address;
  int y, x;

  Corner(const char* address, int y, int x) : address(address), y(y), x(x) {}

  // One past the last image lies below the first, and so does each of its taps.
  Corner(const Window& window, const Matrix& image, int pixel) {
    const Pixel corner = window.corner(pixel);
    address = reinterpret_cast<char*>(image.at<T>(corner.image, corner.y, corner.x, 0));
    y = corner.image < int(window.images) ? corner.y : int(window.down.size), x = corner.x;
  }

  // Among eight.
  Corner of_lane(int other) const {
    const auto theirs = [=](auto own) { return __shfl_sync(~0u, own, other, 8); };
    return {reinterpret_cast<char*>(theirs(uint64_t(address))), theirs(y), theirs(x)};
  }
};

// From any corner to a tap's channels, which are whole vectors.
struct Reach {
  int64_t bytes;
  unsigned down, across;

  Reach() = default;

  Reach(const Window& window, const Matrix& image, const Taps& taps, int group, Tap tap)
      : down(taps.down(tap)), across(taps.across(tap)) {
    bytes = sizeof(T) * (taps.down(tap) * image.inner_stride + taps.across(tap) * image.row_stride +
                         (group * int(window.group_stride) + tap.channel));
    if (!taps.has(tap) || tap.channel >= int(window.channels)) down = 1u << 31;  // past any image
  }

  Channels from(const Window& window, const Corner& corner) const {
    const bool is_inside = (corner.y + down < unsigned(window.down.size)) &
                           (corner.x + across < unsigned(window.across.size));
    return {corner.address + bytes, is_inside ? 16 : 0};
  }
};
