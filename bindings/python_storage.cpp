#include "python_storage.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <future>

#include "base/fail.h"

namespace tidemill::bindings {
namespace {

// Ctrl-C, or the exit of a signal handler. Python raises those only on the main thread.
bool is_interruption(const nb::python_error& error) {
  if (error.matches(PyExc_Exception)) return false;
  const nb::object main = nb::module_::import_("threading").attr("main_thread")();
  return nb::cast<uint64_t>(main.attr("ident")) == PyThread_get_thread_ident();
}

// A Python object that any thread may call and drop. Its exceptions become ours, so that the core never keeps
// one that needs the GIL. An interruption stays what it is: as an Error it would be blamed on the store.
class Callee {
 public:
  explicit Callee(nb::object object) : object_(std::move(object)) {}
  Callee(const Callee&) = delete;
  Callee& operator=(const Callee&) = delete;
  ~Callee() {
    const nb::gil_scoped_acquire gil;
    object_.reset();
  }

  template <typename Body>
  auto call(const Body& body) const {
    const nb::gil_scoped_acquire gil;
    try {
      return body(object_);
    } catch (const nb::python_error& error) {
      if (is_interruption(error)) throw;
      const std::string message = nb::str(error.value()).c_str();
      if (error.matches(PyExc_FileNotFoundError)) throw store::NotFound(message);
      throw Error(message);
    }
  }

 private:
  nb::object object_;
};

nb::bytes to_python(std::string_view text) {
  return nb::bytes(text.data(), text.size());
}

std::string from_python(nb::handle object) {
  const auto bytes = nb::cast<nb::bytes>(object);
  return {bytes.c_str(), bytes.size()};
}

class ObjectWriteFile : public store::WriteFile {
 public:
  explicit ObjectWriteFile(nb::object file) : file_(std::move(file)) {}
  ~ObjectWriteFile() override {
    try {
      if (!finished_) file_.call([](nb::handle file) { file.attr("abandon")(); });
    } catch (const std::exception&) {  // The failure that led here is the one to report.
    }
  }

  void expect_at_most(uint64_t bytes) override {
    file_.call([&](nb::handle file) { file.attr("expect_at_most")(bytes); });
  }

  void append(std::span<const ConstBytes> blocks) override {
    for (const ConstBytes block : blocks) {
      file_.call([&](nb::handle file) { file.attr("append")(nb::bytes(block.data(), block.size())); });
    }
  }

  void finish() override {
    file_.call([](nb::handle file) { file.attr("finish")(); });
    finished_ = true;
  }

 private:
  Callee file_;
  bool finished_ = false;
};

class ObjectReadFile : public store::ReadFile {
 public:
  explicit ObjectReadFile(const nb::object& file)
      : size_(nb::cast<uint64_t>(file.attr("size"))), file_(file) {}

  uint64_t size() const override { return size_; }

  ConstBytes read(uint64_t offset, size_t size, Buffer& scratch) const override {
    if (size == 0) return {};
    if (scratch.size() < size) scratch = Buffer(size);
    file_.call([&](nb::handle file) {
      const auto bytes = nb::cast<nb::bytes>(file.attr("read")(offset, size));
      if (bytes.size() != size)
        fail("the store returned {} bytes where {} were asked for", bytes.size(), size);
      std::memcpy(scratch.data(), bytes.data(), size);
    });
    return scratch.bytes().first(size);
  }

 private:
  uint64_t size_;
  Callee file_;
};

class ObjectStorage : public store::Storage {
 public:
  explicit ObjectStorage(nb::object implementation) : store_(std::move(implementation)) {}

  bool renames() const override { return false; }

  std::unique_ptr<store::WriteFile> create(const std::string& path) override {
    return store_.call(
        [&](nb::handle store) { return std::make_unique<ObjectWriteFile>(store.attr("create")(path)); });
  }

  std::unique_ptr<store::ReadFile> open(const std::string& path) override {
    return store_.call(
        [&](nb::handle store) { return std::make_unique<ObjectReadFile>(store.attr("open")(path)); });
  }

  std::vector<store::Listed> list(const std::string& folder) override {
    return store_.call([&](nb::handle store) {
      std::vector<store::Listed> entries;
      for (const nb::handle entry : store.attr("list")(folder)) {
        const auto [name, is_folder, size] = nb::cast<std::tuple<nb::str, bool, uint64_t>>(entry);
        // Somebody else's file may have a name that is not UTF-8.
        entries.push_back({from_python(name.attr("encode")("utf-8", "backslashreplace")), is_folder, size});
      }
      return entries;
    });
  }

  void make_folder(const std::string& folder) override {
    store_.call([&](nb::handle store) { store.attr("make_folder")(folder); });
  }

  void sync_folder(const std::string& /*folder*/) override {}

  void rename(const std::string& from, const std::string& /*to*/) override {
    fail("cannot rename {}: an object store has no renames", from);
  }

  void remove_file(const std::string& path) override {
    store_.call([&](nb::handle store) { store.attr("remove_file")(path); });
  }

  bool remove_folder(const std::string& folder) override {
    return store_.call([&](nb::handle store) { return nb::cast<bool>(store.attr("remove_folder")(folder)); });
  }

 private:
  Callee store_;
};

class PythonGroup : public store::Group {
 public:
  explicit PythonGroup(const nb::object& implementation)
      : rank_(nb::cast<size_t>(implementation.attr("rank"))), group_(implementation) {}

  size_t rank() const override { return rank_; }

  std::vector<std::string> gather(const std::string& message) override {
    return group_.call([&](nb::handle group) {
      std::vector<std::string> messages;
      for (const nb::handle each : group.attr("gather")(to_python(message)))
        messages.push_back(from_python(each));
      return messages;
    });
  }

  std::string broadcast(const std::string& message) override {
    return group_.call(
        [&](nb::handle group) { return from_python(group.attr("broadcast")(to_python(message))); });
  }

 private:
  size_t rank_;
  Callee group_;
};

}  // namespace

std::shared_ptr<store::Storage> object_storage(nb::object implementation) {
  return std::make_shared<ObjectStorage>(std::move(implementation));
}

std::shared_ptr<store::Group> python_group(const nb::object& implementation) {
  return std::make_shared<PythonGroup>(implementation);
}

std::function<std::string()> python_check(nb::object function) {
  return [callee = std::make_shared<Callee>(std::move(function))] {
    const auto ask = [&] {
      return callee->call([](nb::handle check) { return nb::cast<std::string>(check()); });
    };
    return std::async(std::launch::async, ask).get();
  };
}

std::function<std::vector<std::string>(const std::string&)> python_names(nb::object function) {
  return [callee = std::make_shared<Callee>(std::move(function))](const std::string& text) {
    return callee->call([&](nb::handle names) { return nb::cast<std::vector<std::string>>(names(text)); });
  };
}

}  // namespace tidemill::bindings
