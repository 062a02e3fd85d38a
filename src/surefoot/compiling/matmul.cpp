// A float32 matrix product for AVX2 and AVX-512, for the small sizes of RL networks. See matmul.py.
//
// B is copied into panels a few vectors wide, and each tile of 6 rows of the result stays in
// registers. Every sum runs in one fixed order, so the thread count never changes a result.

#include <immintrin.h>
#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>  // the C++ headers take seconds to compile

#include <algorithm>
#include <stdexcept>

namespace {

// `load` and `store` touch only the first `count` lanes. `interleave` is a perfect shuffle.
#ifdef __AVX512F__
using Vector = __m512;
constexpr int LANES = 16, VECTORS = 4;
__mmask16 first(int64_t count) { return (1u << std::clamp<int64_t>(count, 0, 16)) - 1; }
Vector load(const float* from, int64_t count) { return _mm512_maskz_loadu_ps(first(count), from); }
void store(float* to, int64_t count, Vector x) { _mm512_mask_storeu_ps(to, first(count), x); }
Vector add_product(Vector sum, float a, Vector b) { return _mm512_fmadd_ps(_mm512_set1_ps(a), b, sum); }
void interleave(Vector a, Vector b, Vector* out) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  out[0] = _mm512_permutex2var_ps(a, low, b);
  out[1] = _mm512_permutex2var_ps(a, _mm512_add_epi32(low, _mm512_set1_epi32(8)), b);
}
#else
using Vector = __m256;
constexpr int LANES = 8, VECTORS = 2;
__m256i first(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}
Vector load(const float* from, int64_t count) {
  return count >= 8 ? _mm256_loadu_ps(from) : _mm256_maskload_ps(from, first(count));
}
void store(float* to, int64_t count, Vector x) {
  count >= 8 ? _mm256_storeu_ps(to, x) : _mm256_maskstore_ps(to, first(count), x);
}
Vector add_product(Vector sum, float a, Vector b) { return _mm256_fmadd_ps(_mm256_set1_ps(a), b, sum); }
void interleave(Vector a, Vector b, Vector* out) {
  const Vector low = _mm256_unpacklo_ps(a, b), high = _mm256_unpackhi_ps(a, b);
  out[0] = _mm256_permute2f128_ps(low, high, 0x20);
  out[1] = _mm256_permute2f128_ps(low, high, 0x31);
}
#endif

constexpr int64_t ROWS = 6, COLUMNS = LANES * VECTORS, DEPTH = 256;

struct Matrix {
  float* data;
  int64_t row, column;  // strides
  Matrix at(int64_t i, int64_t j) const { return {data + i * row + j * column, row, column}; }
};

// log2(LANES) perfect shuffles transpose a square.
inline void transpose(Vector (&x)[LANES]) {
#pragma GCC unroll 4
  for (int round = 1; round < LANES; round *= 2) {
    Vector y[LANES];
#pragma GCC unroll 8
    for (int i = 0; i < LANES / 2; i++) interleave(x[i], x[i + LANES / 2], y + 2 * i);
#pragma GCC unroll 16
    for (int i = 0; i < LANES; i++) x[i] = y[i];
  }
}

// Copies k x n of b into a row-major panel, padded with zeros to whole vectors.
void pack(Matrix b, int64_t k, int64_t n, float* panel) {
  for (int64_t j = 0; j < n; j += LANES) {
    if (b.column == 1 || n == 1) {
      for (int64_t i = 0; i < k; i++) store(panel + i * COLUMNS + j, LANES, load(b.at(i, j).data, n - j));
    } else if (b.row == 1) {
      for (int64_t i = 0; i < k; i += LANES) {
        Vector x[LANES];
#pragma GCC unroll 16
        for (int c = 0; c < LANES; c++) x[c] = load(b.at(i, std::min(j + c, n - 1)).data, j + c < n ? k - i : 0);
        transpose(x);
#pragma GCC unroll 16
        for (int r = 0; r < LANES; r++) store(panel + (i + r) * COLUMNS + j, LANES, x[r]);
      }
    } else {
      for (int64_t i = 0; i < k; i++)
        for (int64_t c = j; c < j + LANES; c++) panel[i * COLUMNS + c] = c < n ? *b.at(i, c).data : 0;
    }
  }
}

// c (m x n) = a (m x k) times the panel, added to what c holds if `add`. n takes at most V vectors.
template <int V>
void multiply(Matrix a, const float* panel, Matrix c, int64_t m, int64_t k, int64_t n, bool add) {
  if constexpr (V > 1)
    if (n <= (V - 1) * LANES) return multiply<V - 1>(a, panel, c, m, k, n, add);
  for (int64_t top = 0; top < m; top += ROWS) {
    Vector sums[ROWS][V] = {};
    const float* rows[ROWS];
    for (int r = 0; r < ROWS; r++) rows[r] = a.at(std::min(top + r, m - 1), 0).data;
    for (int64_t i = 0; i < k; i++) {
#pragma GCC unroll 6
      for (int r = 0; r < ROWS; r++) {
#pragma GCC unroll 4
        for (int v = 0; v < V; v++)
          sums[r][v] = add_product(sums[r][v], rows[r][i * a.column], load(panel + i * COLUMNS + LANES * v, LANES));
      }
    }
#pragma GCC unroll 6
    for (int r = 0; r < ROWS; r++) {
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) {
        if (top + r >= m) continue;
        float* out = c.at(top + r, LANES * v).data;
        const int64_t count = n - LANES * v;
        store(out, count, add ? sums[r][v] + load(out, count) : sums[r][v]);
      }
    }
  }
}

void check(AOTITorchError error) {
  if (error != AOTI_TORCH_SUCCESS) throw std::runtime_error("PyTorch refused a call of surefoot::matmul");
}

struct Tensor {
  float* data;
  int64_t *sizes, *strides;

  explicit Tensor(AtenTensorHandle handle) {
    check(aoti_torch_get_data_ptr(handle, reinterpret_cast<void**>(&data)));
    check(aoti_torch_get_sizes(handle, &sizes));
    check(aoti_torch_get_strides(handle, &strides));
  }
};

// [batch, m, k] times [batch, k, n], with any strides and no empty axis.
AtenTensorHandle matmul(Tensor a, Tensor b) {
  const int64_t batch = a.sizes[0], m = a.sizes[1], k = a.sizes[2], n = b.sizes[2];
  const int64_t sizes[] = {batch, m, n}, strides[] = {m * n, n, 1};
  AtenTensorHandle result;
  check(aoti_torch_empty_strided(
      3, sizes, strides, aoti_torch_dtype_float32(), aoti_torch_device_type_cpu(), 0, &result));
  const Matrix A{a.data, a.strides[1], a.strides[2]}, B{b.data, b.strides[1], b.strides[2]};
  const Matrix C{Tensor(result).data, n, 1};
  const int64_t a_step = a.strides[0], b_step = b.strides[0], panels = (n + COLUMNS - 1) / COLUMNS;

  // A thread takes whole members, or else a band of rows, as the pointwise kernels around it do.
  const int64_t threads = batch * m * k * std::max<int64_t>(n, 16) < (1 << 20) ? 1 : omp_get_max_threads();
  const int64_t bands = batch % threads ? std::min(threads, (m + 31) / 32) : 1;
  const int64_t band = (m + bands - 1) / bands;
  const auto run = [&](int64_t job) {
    alignas(64) float panel[DEPTH * COLUMNS];
    const int64_t member = job / (bands * panels), top = job / panels % bands * band;
    const int64_t left = job % panels * COLUMNS, width = std::min(COLUMNS, n - left);
    for (int64_t i = 0; i < k; i += DEPTH) {
      const int64_t depth = std::min(DEPTH, k - i);
      Matrix x = A.at(top, i), y = B.at(i, left);
      x.data += member * a_step, y.data += member * b_step;
      pack(y, depth, width, panel);
      multiply<VECTORS>(x, panel, C.at(member * m + top, left), std::min(band, m - top), depth, width, i > 0);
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

// PyTorch's stable ABI: the stack hands over the arguments, and takes the result in their place.
void boxed(StableIValue* stack, uint64_t, uint64_t) {
  const auto a = reinterpret_cast<AtenTensorHandle>(stack[0]), b = reinterpret_cast<AtenTensorHandle>(stack[1]);
  stack[0] = reinterpret_cast<StableIValue>(matmul(Tensor(a), Tensor(b)));
  check(aoti_torch_delete_tensor_object(a));
  check(aoti_torch_delete_tensor_object(b));
}

const TorchLibraryHandle registration = [] {
  TorchLibraryHandle library;
  check(aoti_torch_library_init_impl("surefoot", "CPU", __FILE__, __LINE__, &library));
  check(aoti_torch_library_impl(library, "matmul", boxed));
  return library;
}();

}  // namespace
