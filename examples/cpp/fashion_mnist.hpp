// Reads Fashion-MNIST, or MNIST, from its gzipped IDX files.
#ifndef FASHION_MNIST_HPP
#define FASHION_MNIST_HPP

#include <zlib.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

constexpr size_t kPixels = 28 * 28, kClasses = 10;

struct Dataset {
  std::vector<uint8_t> images, labels;
};

// The file's bytes after its header.
inline std::vector<uint8_t> read_idx(const std::string &path, int dimensions) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (!file) throw std::runtime_error("cannot open " + path + " (Debian's package is dataset-fashion-mnist)");
  uint8_t block[1 << 16];
  const int header_bytes = 4 + 4 * dimensions;
  if (gzread(file.get(), block, header_bytes) != header_bytes || block[2] != 8 || block[3] != dimensions) {
    throw std::runtime_error(path + " is not an IDX file of bytes");
  }
  std::vector<uint8_t> data;
  for (int count; (count = gzread(file.get(), block, sizeof block)) > 0;) data.insert(data.end(), block, block + count);
  int status = Z_OK;
  const std::string problem = gzerror(file.get(), &status);
  if (status != Z_OK) throw std::runtime_error(problem);
  return data;
}

// `split` is "train" or "t10k".
inline Dataset read_dataset(const std::string &folder, const std::string &split) {
  const std::string stem = folder + "/" + split;
  Dataset data{read_idx(stem + "-images-idx3-ubyte.gz", 3), read_idx(stem + "-labels-idx1-ubyte.gz", 1)};
  if (data.labels.empty() || data.images.size() != data.labels.size() * kPixels ||
      *std::max_element(data.labels.begin(), data.labels.end()) >= kClasses) {
    throw std::runtime_error(stem + "-* must hold one 28 x 28 image for each label, and labels from 0 to 9");
  }
  return data;
}

#endif
