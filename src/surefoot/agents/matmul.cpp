// A float32 matrix product for AVX-512, for the small sizes of RL networks. See matmul.py.
//
// B is copied into panels 64 columns wide, and each tile of 6 rows of the result stays in 24
// registers. Every sum runs in one fixed order, so the thread count never changes a result.

#include <immintrin.h>
#include <omp.h>
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <algorithm>

namespace {

constexpr int64_t ROWS = 6, COLUMNS = 64, DEPTH = 256;

struct Matrix {
  float* data;
  int64_t row, column;  // strides
  Matrix at(int64_t i, int64_t j) const { return {data + i * row + j * column, row, column}; }
};

__mmask16 first(int64_t count) { return (1u << std::clamp<int64_t>(count, 0, 16)) - 1; }

// Four perfect shuffles transpose 16 x 16 values.
void transpose(__m512 (&x)[16]) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
#pragma GCC unroll 4
  for (int round = 0; round < 4; round++) {
    __m512 y[16];
#pragma GCC unroll 8
    for (int i = 0; i < 8; i++) {
      y[2 * i] = _mm512_permutex2var_ps(x[i], low, x[i + 8]);
      y[2 * i + 1] = _mm512_permutex2var_ps(x[i], high, x[i + 8]);
    }
#pragma GCC unroll 16
    for (int i = 0; i < 16; i++) x[i] = y[i];
  }
}

// Copies k x n of b into a row-major panel, padded with zeros to a multiple of 16 columns.
void pack(Matrix b, int64_t k, int64_t n, float* panel) {
  for (int64_t j = 0; j < n; j += 16) {
    if (b.column == 1 || n == 1) {
      for (int64_t i = 0; i < k; i++)
        _mm512_store_ps(panel + i * COLUMNS + j, _mm512_maskz_loadu_ps(first(n - j), b.at(i, j).data));
    } else if (b.row == 1) {
      for (int64_t i = 0; i < k; i += 16) {
        __m512 x[16];
#pragma GCC unroll 16
        for (int c = 0; c < 16; c++)
          x[c] = _mm512_maskz_loadu_ps(j + c < n ? first(k - i) : 0, b.at(i, std::min(j + c, n - 1)).data);
        transpose(x);
#pragma GCC unroll 16
        for (int r = 0; r < 16; r++) _mm512_store_ps(panel + (i + r) * COLUMNS + j, x[r]);
      }
    } else {
      for (int64_t i = 0; i < k; i++)
        for (int64_t c = j; c < j + 16; c++) panel[i * COLUMNS + c] = c < n ? *b.at(i, c).data : 0;
    }
  }
}

// c (m x n) = a (m x k) times the panel, added to what c holds if `add`.
template <int VECTORS>
void multiply(Matrix a, const float* panel, Matrix c, int64_t m, int64_t k, int64_t n, bool add) {
  for (int64_t top = 0; top < m; top += ROWS) {
    __m512 sums[ROWS][VECTORS] = {};
    const float* rows[ROWS];
    for (int r = 0; r < ROWS; r++) rows[r] = a.at(std::min(top + r, m - 1), 0).data;
    for (int64_t i = 0; i < k; i++) {
#pragma GCC unroll 6
      for (int r = 0; r < ROWS; r++) {
        const __m512 x = _mm512_set1_ps(rows[r][i * a.column]);
#pragma GCC unroll 4
        for (int v = 0; v < VECTORS; v++)
          sums[r][v] = _mm512_fmadd_ps(x, _mm512_load_ps(panel + i * COLUMNS + 16 * v), sums[r][v]);
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; r++) {
#pragma GCC unroll 4
      for (int v = 0; v < VECTORS; v++) {
        if (top + r >= m) continue;
        float* out = c.at(top + r, 16 * v).data;
        const __mmask16 mask = first(n - 16 * v);
        _mm512_mask_storeu_ps(out, mask, add ? sums[r][v] + _mm512_maskz_loadu_ps(mask, out) : sums[r][v]);
      }
    }
  }
}

using torch::stable::Tensor;

// [batch, m, k] times [batch, k, n], with any strides and no empty axis.
Tensor matmul(Tensor a, Tensor b) {
  const int64_t batch = a.size(0), m = a.size(1), k = a.size(2), n = b.size(2);
  const int64_t sizes[] = {batch, m, n}, strides[] = {m * n, n, 1};
  AtenTensorHandle handle;
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(
      3, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, &handle));
  Tensor result(handle);
  const Matrix A{static_cast<float*>(a.data_ptr()), a.stride(1), a.stride(2)};
  const Matrix B{static_cast<float*>(b.data_ptr()), b.stride(1), b.stride(2)};
  const Matrix C{static_cast<float*>(result.data_ptr()), n, 1};
  const int64_t a_step = a.stride(0), b_step = b.stride(0), panels = (n + COLUMNS - 1) / COLUMNS;

  // A thread takes whole members, or else a band of rows, as the pointwise kernels around it do.
  const int64_t threads = batch * m * k * std::max<int64_t>(n, 16) < (1 << 20) ? 1 : omp_get_max_threads();
  const int64_t bands = batch % threads ? std::min(threads, (m + 31) / 32) : 1;
  const int64_t band = (m + bands - 1) / bands;
  const auto run = [&](int64_t job) {
    alignas(64) float panel[DEPTH * COLUMNS];
    const int64_t member = job / (bands * panels), top = job / panels % bands * band;
    const int64_t left = job % panels * COLUMNS, width = std::min(COLUMNS, n - left);
    static constexpr decltype(&multiply<1>) kernels[] = {multiply<1>, multiply<2>, multiply<3>, multiply<4>};
    for (int64_t i = 0; i < k; i += DEPTH) {
      const int64_t depth = std::min(DEPTH, k - i);
      Matrix x = A.at(top, i), y = B.at(i, left);
      x.data += member * a_step, y.data += member * b_step;
      pack(y, depth, width, panel);
      kernels[(width - 1) / 16](x, panel, C.at(member * m + top, left), std::min(band, m - top), depth, width, i > 0);
    }
  };
  const int64_t jobs = batch * bands * panels;
  if (threads == 1) {
    for (int64_t job = 0; job < jobs; job++) run(job);
  } else {
#pragma omp parallel for schedule(static)
    for (int64_t job = 0; job < jobs; job++) run(job);
  }
  return result;
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(surefoot, CPU, library) { library.impl("matmul", TORCH_BOX(&matmul)); }
