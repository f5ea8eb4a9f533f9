// A matrix with two batch axes. A broadcast axis has a stride of 0.
#pragma once
#include "ridgeline/types.cuh"
#include "unroll.cuh"

struct Matrix {
  void* data;
  int64_t outer_stride, inner_stride, row_stride, column_stride;

  template <class Element> Element* at(int outer, int inner, int row, int column) const {
    return static_cast<Element*>(data) + outer * outer_stride + inner * inner_stride +
           row * row_stride + column * column_stride;
  }
};
