// Multinomial logistic regression on Fashion-MNIST. Workers compute gradients, and the servers run Adam.
// This one program plays whichever role its environment gives it.
//
//     logistic_regression DATA_FOLDER [EPOCHS [REQUIRED_ACCURACY]]
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <gradwire.hpp>
#include <numeric>
#include <random>

#include "fashion_mnist.hpp"

namespace {

constexpr size_t kBatch = 128;  // Over all workers, so that their number does not change the result.
constexpr double kLearningRate = 5e-3;

using Pixels = std::array<float, kPixels>;
using Probabilities = std::array<float, kClasses>;

struct Model {
  std::vector<float> weight = std::vector<float>(kClasses * kPixels), bias = std::vector<float>(kClasses);
};

Pixels pixels_of(const Dataset &data, size_t sample) {
  Pixels pixels;
  for (size_t i = 0; i < kPixels; i++) pixels[i] = data.images[sample * kPixels + i] / 255.0f;
  return pixels;
}

Probabilities predict(const Model &model, const Pixels &pixels) {
  Probabilities scores;
  for (size_t c = 0; c < kClasses; c++) {
    scores[c] = std::inner_product(pixels.begin(), pixels.end(), &model.weight[c * kPixels], model.bias[c]);
  }
  const float highest = *std::max_element(scores.begin(), scores.end());
  float total = 0;
  for (float &score : scores) total += score = std::exp(score - highest);
  for (float &score : scores) score /= total;
  return scores;
}

void add_gradient(const Model &model, const Pixels &pixels, size_t label, Model &gradient) {
  Probabilities error = predict(model, pixels);
  error[label] -= 1;
  for (size_t c = 0; c < kClasses; c++) {
    gradient.bias[c] += error[c];
    for (size_t i = 0; i < kPixels; i++) gradient.weight[c * kPixels + i] += error[c] * pixels[i];
  }
}

// Every worker shuffles alike, and takes its share of each batch.
void train_epoch(gradwire::KVStoreDist &kv, Model &model, const Dataset &data, int epoch) {
  const size_t rank = kv.rank(), workers = kv.num_workers();
  std::vector<size_t> order(data.labels.size());
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), std::mt19937(epoch));
  for (size_t start = 0; start + kBatch <= order.size(); start += kBatch) {
    Model gradient;
    for (size_t i = start + rank; i < start + kBatch; i += workers) {
      add_gradient(model, pixels_of(data, order[i]), data.labels[order[i]], gradient);
    }
    kv.pushpull({"weight", "bias"}, {gradient.weight, gradient.bias}, {model.weight, model.bias});
  }
}

double accuracy_of(gradwire::KVStoreDist &kv, const Model &model, const Dataset &data) {
  int64_t correct = 0;
  for (size_t i = kv.rank(), workers = kv.num_workers(); i < data.labels.size(); i += workers) {
    const Probabilities scores = predict(model, pixels_of(data, i));
    correct += std::max_element(scores.begin(), scores.end()) - scores.begin() == data.labels[i];
  }
  kv.allreduce(gradwire::Tensor(&correct, 1));
  return static_cast<double>(correct) / data.labels.size();
}

double work(const std::string &folder, int epochs) {
  gradwire::KVStoreDist kv("dist_sync");
  const Dataset train = read_dataset(folder, "train"), test = read_dataset(folder, "t10k");
  Model model;
  kv.init({"weight", "bias"}, {model.weight, model.bias});
  kv.set_optimizer("adam", {{"lr", kLearningRate}, {"rescale_grad", 1.0 / kBatch}});
  double accuracy = 0;
  for (int epoch = 1; epoch <= epochs; epoch++) {
    kv.set_learning_rate(kLearningRate / epoch);
    train_epoch(kv, model, train, epoch);
    accuracy = accuracy_of(kv, model, test);
    if (kv.rank() == 0) std::printf("epoch %d: test accuracy %.4f\n", epoch, accuracy);
    std::fflush(stdout);
  }
  kv.close();
  return accuracy;
}

// NaN unless the whole text is a number.
double number(const char *text) {
  char *end = nullptr;
  const double value = std::strtod(text, &end);
  return end != text && *end == '\0' ? value : NAN;
}

}  // namespace

int main(int count, char **arguments) {
  const double epochs = count > 2 ? number(arguments[2]) : 3, required = count > 3 ? number(arguments[3]) : 0;
  if (count < 2 || count > 4 || !(epochs >= 1 && epochs <= 1e6) || std::isnan(required)) {
    std::fprintf(stderr, "usage: %s DATA_FOLDER [EPOCHS [REQUIRED_ACCURACY]]\n", arguments[0]);
    return 2;
  }
  try {
    switch (gradwire::role()) {
      case gradwire::Role::scheduler:
        gradwire::run_scheduler();
        break;
      case gradwire::Role::server:
        gradwire::run_server();
        break;
      case gradwire::Role::worker:
        if (work(arguments[1], static_cast<int>(epochs)) < required) {
          throw std::runtime_error(std::string("the accuracy is under the required ") + arguments[3]);
        }
    }
  } catch (const std::exception &error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
  return 0;
}
