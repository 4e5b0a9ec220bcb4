// A training loop that saves lazily and resumes: gradient descent with momentum towards a fixed target.
//
//   resume FOLDER STEPS
//
// However often it is stopped and started again, it ends with the same loss.
#include <tidemill/checkpointer.h>

#include <cmath>
#include <cstdio>
#include <string>
#include <vector>

namespace {

constexpr int64_t kRows = 512;
constexpr int64_t kCols = 1024;

// Stands in for forward and backward, which only read the weights.
double find_gradient(const std::vector<float>& weights, std::vector<float>& gradient) {
  double loss = 0;
  for (size_t i = 0; i < weights.size(); ++i) {
    gradient[i] = weights[i] - std::sin(static_cast<float>(i));
    loss += gradient[i] * gradient[i];
  }
  return loss / static_cast<double>(weights.size());
}

void train(const char* folder, int64_t steps) {
  std::vector<float> weights(kRows * kCols), momentum(kRows * kCols), gradient(kRows * kCols);
  const tidemill::Tensors state = {
      {"weights", {weights.data(), tidemill::DType::kFloat32, {kRows, kCols}}},
      {"momentum", {momentum.data(), tidemill::DType::kFloat32, {kRows, kCols}}},
  };
  // Declared after the tensors, so that it has finished with them before they are freed.
  tidemill::Checkpointer checkpointer(folder, {.keep = 2});

  int64_t step = checkpointer.restore(state).value_or(0);
  std::printf("starting after step %lld\n", static_cast<long long>(step));
  while (++step <= steps) {
    find_gradient(weights, gradient);  // The last save is written meanwhile.
    checkpointer.fence();
    for (size_t i = 0; i < weights.size(); ++i) {
      momentum[i] = 0.9F * momentum[i] + gradient[i];
      weights[i] -= 0.01F * momentum[i];
    }
    if (step % 10 == 0) checkpointer.save(step, state);
  }
  checkpointer.wait();
  std::printf("loss %.17g\n", find_gradient(weights, gradient));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::fputs("usage: resume FOLDER STEPS\n", stderr);
    return 2;
  }
  try {
    train(argv[1], std::stoll(argv[2]));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
