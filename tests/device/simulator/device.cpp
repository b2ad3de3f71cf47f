// An accelerator for a CPU-only build of torch. Its memory is the host's, and its kernels are the CPU's.
//
// `install` chooses the device type, so one build serves every pose. Kernels finish at once; what is simulated is the
// time at which the host may see their results. That time is virtual, and passes only when the host waits or a test
// says so.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <set>

enum class Float64 : int64_t { kWorks, kRaises, kWidensToZeros };

// `State` in __init__.py has the same fields, in the same order.
struct State {
  Float64 float64 = Float64::kWorks;
  int64_t capacity = int64_t{1} << 33;  // bytes, shared by the devices
  int64_t allocated = 0;
  int64_t peak = 0;
  int64_t waits = 0;             // calls that block the host, whether or not the device was busy
  int64_t generator_writes = 0;  // calls of `set_state`
  int64_t is_capturing = 0;      // as for a CUDA graph: the host may neither wait nor ask
  double now = 0;                // virtual seconds
};

extern "C" {
State simulated_state;
}

namespace {

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

State& state = simulated_state;
c10::DeviceType device_type;
c10::DispatchKey dispatch_key;
DeviceIndex device_count;
std::recursive_mutex mutex;

// Per thread, as in CUDA: autograd runs each device's backward pass on a thread of its own.
thread_local DeviceIndex current_device = 0;
thread_local c10::StreamId current_streams[2] = {0, 0};
thread_local bool is_in_kernel = false;

Device resolved(Device device) { return {device_type, device.has_index() ? device.index() : current_device}; }

// ---- Time

struct PendingCopy {
  double arrival;
  Tensor target, values;
};

std::map<c10::StreamId, double> busy_until;
auto& pending_copies = *new std::list<PendingCopy>;  // never destroyed: Python is gone by then

double& current_stream_end() { return busy_until[current_streams[current_device]]; }

void advance_to(double time) {
  std::list<PendingCopy> arrived;
  {
    std::lock_guard lock(mutex);
    state.now = std::max(state.now, time);
    for (auto next = pending_copies.begin(); next != pending_copies.end();) {
      auto copy = next++;
      if (copy->arrival <= state.now) arrived.splice(arrived.end(), pending_copies, copy);
    }
  }
  for (auto& copy : arrived) std::memcpy(copy.target.data_ptr(), copy.values.data_ptr(), copy.values.nbytes());
}

void refuse_while_capturing() { TORCH_CHECK(!state.is_capturing, "operation not permitted when stream is capturing"); }

void wait_until(double time) {
  refuse_while_capturing();
  state.waits++;
  advance_to(time);
}

double latest_end() {
  std::lock_guard lock(mutex);
  double latest = 0;
  for (auto [stream, end] : busy_until) latest = std::max(latest, end);
  return latest;
}

// An event is the time at which its stream reaches it.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  static double time_of(void* event) { return event ? *static_cast<double*>(event) : 0; }
  static Stream stream(Device device, c10::StreamId id) { return Stream(Stream::UNSAFE, resolved(device), id); }

  c10::DeviceType type() const override { return device_type; }
  DeviceIndex deviceCount() const noexcept override { return device_count; }
  Device getDevice() const override { return {device_type, current_device}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device = resolved(device).index(); }
  Device exchangeDevice(Device device) const override {
    return {device_type, std::exchange(current_device, resolved(device).index())};
  }

  Stream getStream(Device device) const override { return stream(device, current_streams[resolved(device).index()]); }
  Stream getDefaultStream(Device device) const override { return stream(device, 0); }
  Stream getNewStream(Device device, int) const override {
    static c10::StreamId last = 0;
    return stream(device, device_type == c10::kMPS ? 0 : ++last);
  }
  Stream exchangeStream(Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[next.device_index()], next.id()));
  }

  void record(void** event, const Stream& on, DeviceIndex, c10::EventFlag) const override {
    std::lock_guard lock(mutex);
    if (!*event) *event = new double;
    *static_cast<double*>(*event) = std::max(busy_until[on.id()], state.now);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override { delete static_cast<double*>(event); }
  void block(void* event, const Stream& on) const override {
    std::lock_guard lock(mutex);
    busy_until[on.id()] = std::max(busy_until[on.id()], time_of(event));
  }
  bool queryEvent(void* event) const override {
    refuse_while_capturing();
    return time_of(event) <= state.now;
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "both events must have completed");
    return 1000 * (time_of(end) - time_of(start));
  }

  void synchronizeEvent(void* event) const override { wait_until(time_of(event)); }
  void synchronizeStream(const Stream& on) const override { wait_until(busy_until[on.id()]); }
  void synchronizeDevice(DeviceIndex) const override { wait_until(latest_end()); }
};

// ---- Memory

struct Allocator final : c10::Allocator {
  static constexpr size_t kHeader = 64;  // holds the size, and keeps the data aligned

  static void release(void* block) {
    std::lock_guard lock(mutex);
    state.allocated -= *static_cast<int64_t*>(block);
    ::operator delete(block, std::align_val_t{kHeader});
  }

  c10::DataPtr allocate(size_t size) override {
    std::lock_guard lock(mutex);
    int64_t total = state.allocated + size;
    TORCH_CHECK_WITH(OutOfMemoryError, total <= state.capacity, "The simulated device is out of memory.");
    state.allocated = total;
    state.peak = std::max(state.peak, total);
    void* block = ::operator new(kHeader + size, std::align_val_t{kHeader});
    *static_cast<int64_t*>(block) = size;
    return {static_cast<char*>(block) + kHeader, block, release, {device_type, current_device}};
  }

  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} allocator;

c10::ScalarType supported(std::optional<c10::ScalarType> dtype) {
  bool is_wide = dtype == at::kDouble || dtype == at::kComplexDouble;
  TORCH_CHECK_TYPE(state.float64 == Float64::kWorks || !is_wide, "The simulated device does not support float64.");
  return c10::dtype_or_default(dtype);
}

Tensor empty(at::IntArrayRef size, std::optional<c10::ScalarType> dtype, std::optional<c10::Layout>,
             std::optional<Device> device, std::optional<bool>, std::optional<c10::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(dispatch_key), supported(dtype), format);
}

Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef strides, std::optional<c10::ScalarType> dtype,
                     std::optional<c10::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  c10::DispatchKeySet keys(dispatch_key);
  return at::detail::empty_strided_generic(size, strides, &allocator, keys, supported(dtype));
}

const Tensor& resize(const Tensor& tensor, at::IntArrayRef size, std::optional<c10::MemoryFormat> format) {
  if (tensor.sizes() != size) tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  if (format) tensor.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  const c10::Storage& storage = tensor.storage();
  size_t bytes = at::detail::computeStorageNbytes(size, tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  if (bytes <= storage.nbytes()) return tensor;
  c10::DeviceGuard guard(tensor.device());
  c10::DataPtr grown = allocator.allocate(bytes);
  allocator.copy_data(grown.get(), storage.data(), storage.nbytes());
  storage.set_data_ptr_noswap(std::move(grown));
  storage.set_nbytes(bytes);
  return tensor;
}

Tensor& set_storage(Tensor& tensor, c10::Storage storage, int64_t offset, at::IntArrayRef size,
                    at::IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  impl->set_storage_offset(offset);
  strides.empty() ? impl->set_sizes_contiguous(size) : impl->set_sizes_and_strides(size, strides);
  return tensor;
}

// A CPU tensor over the same memory, which it keeps alive.
Tensor host_alias(const Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  auto keep = [storage = tensor.storage()](void*) {};
  Tensor alias = at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), keep, tensor.scalar_type());
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

Tensor& copy(Tensor& target, const Tensor& source, bool non_blocking) {
  bool is_read = target.is_cpu() && !is_in_kernel;
  if (is_read && !non_blocking) wait_until(current_stream_end());
  if (state.float64 != Float64::kWorks && target.scalar_type() == at::kDouble && !is_in_kernel) {
    // MPS converts before it moves (pytorch#197715).
    TORCH_CHECK_TYPE(state.float64 == Float64::kWidensToZeros, "The simulated device cannot convert to float64.");
    return target.zero_();
  }
  host_alias(target).copy_(host_alias(source));
  if (is_read && current_stream_end() > state.now && target.is_contiguous()) {
    PendingCopy pending{current_stream_end(), target, target.clone()};
    std::memset(target.data_ptr(), 0xff, target.nbytes());  // whoever reads it early gets NaNs
    std::lock_guard lock(mutex);
    pending_copies.push_back(std::move(pending));
  }
  return target;
}

Tensor store_result(const Tensor& result, const Tensor& target) {
  if (target.sizes() != result.sizes()) target.resize_(result.sizes());
  host_alias(target).copy_(result);
  return target;
}

// ---- Random numbers

// Draws as a CPU generator does, but other numbers for the same seed.
struct Generator final : c10::GeneratorImpl {
  at::Generator engine = at::detail::createCPUGenerator(~c10::default_rng_seed_val);

  explicit Generator(DeviceIndex index)
      : GeneratorImpl(resolved({device_type, index}), c10::DispatchKeySet(dispatch_key)) {}
  void set_current_seed(uint64_t seed) override { engine.set_current_seed(~seed); }
  uint64_t current_seed() const override { return ~engine.current_seed(); }
  uint64_t seed() override { return ~engine.seed(); }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    refuse_while_capturing();
    return engine.unsafeGetGeneratorImpl()->get_state();
  }
  void set_state(const c10::TensorImpl& saved) override {
    state.generator_writes++;
    engine.unsafeGetGeneratorImpl()->set_state(saved);
  }
  Generator* clone_impl() const override {
    auto* twin = new Generator(device().index());
    twin->engine = engine.clone();
    return twin;
  }
};

const at::Generator& default_generator(DeviceIndex index) {
  static auto* generators = new at::Generator[2]{at::make_generator<Generator>(0), at::make_generator<Generator>(1)};
  return generators[index < 0 ? current_device : index];
}

// ---- Kernels

// torch's fallback takes tensors from anywhere. A real kernel takes from the host only scalars and indices.
std::optional<Device> common_device(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
  std::vector<Tensor> tensors;
  for (const auto& argument : arguments) {
    if (argument.isTensor()) tensors.push_back(argument.toTensor());
    if (argument.isTensorList() && !name.starts_with("aten::_foreach"))
      for (const Tensor& tensor : argument.toTensorVector()) tensors.push_back(tensor);
  }
  bool takes_indices = name.starts_with("aten::index") || name.starts_with("aten::_index_put");
  std::optional<Device> common;
  for (const Tensor& tensor : tensors) {
    if (!tensor.defined() || (tensor.is_cpu() && (tensor.dim() == 0 || takes_indices))) continue;
    TORCH_CHECK(common.value_or(tensor.device()) == tensor.device(), "Expected all tensors to be on the same device, ",
                "but ", name, " got ", *common, " and ", tensor.device());
    common = tensor.device();
  }
  return common;
}

// Takes the generator out of the arguments, since the CPU's kernel would refuse it.
at::Generator take_generator(torch::jit::Stack& stack, size_t count, std::optional<Device> device) {
  for (auto argument = stack.end() - count; argument != stack.end(); ++argument) {
    if (!argument->isGenerator()) continue;
    at::Generator given = std::exchange(*argument, c10::IValue()).toGenerator();
    TORCH_CHECK(given.device().type() == device_type, "Expected a generator on ", device_type);
    return given;
  }
  return default_generator(device ? device->index() : -1);
}

void swap_with_host_generator(const at::Generator& generator) {
  at::Generator host = at::detail::getDefaultCPUGenerator(), &own = generator.get<Generator>()->engine;
  Tensor saved = host.get_state();
  host.set_state(own.get_state());
  own.set_state(saved);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  static const std::set<std::string> blocking{"aten::_local_scalar_dense", "aten::equal", "aten::masked_select",
                                              "aten::nonzero"};
  const std::string& name = op.schema().name();
  size_t count = op.schema().arguments().size();
  std::optional<Device> device = common_device(name, torch::jit::last(*stack, count));
  if (blocking.contains(name)) wait_until(current_stream_end());
  std::optional<at::Generator> generator;
  if (op.hasTag(at::Tag::nondeterministic_seeded)) {
    generator = take_generator(*stack, count, device);
    swap_with_host_generator(*generator);
  }
  auto leave = c10::make_scope_exit([&, was_in_kernel = std::exchange(is_in_kernel, true)] {
    is_in_kernel = was_in_kernel;
    if (generator) swap_with_host_generator(*generator);
  });
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
}

void register_kernels() {
  auto on_host = [] { return torch::CppFunction::makeFromBoxedFunction<&run_on_host>(); };
  auto library = [](const char* space) { return new torch::Library(torch::Library::IMPL, space, dispatch_key, "", 0); };
  library("_")->fallback(on_host());
  torch::Library& aten = *library("aten");
  aten.impl("empty.memory_format", empty);
  aten.impl("empty_strided", empty_strided);
  aten.impl("resize_", resize);
  aten.impl("set_.source_Storage", at::native::set_);
  aten.impl("set_.source_Storage_storage_offset", set_storage);
  aten.impl("copy_", copy);
  aten.impl("_copy_from_and_resize", store_result);
  // The fallback copies, so it cannot make a view.
  aten.impl("as_strided", at::native::as_strided_tensorimpl);
  aten.impl("view", at::native::view);
  aten.impl("_reshape_alias", at::native::_reshape_alias);
  aten.impl("unfold", at::native::unfold);
  aten.impl("view_as_real", at::native::view_as_real);
  aten.impl("view_as_complex", at::native::view_as_complex);
  // Their generic kernels outrank a fallback, and know no such device.
  for (const char* name : {"convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    aten.impl(name, on_host());
}

// ---- What torch asks a backend

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return device_count; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetAllocator(c10::kCPU); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override { return default_generator(index); }
  at::Generator getNewGenerator(DeviceIndex index) const override { return at::make_generator<Generator>(index); }
};

struct CudaHooks final : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return device_count; }
};

struct MpsHooks final : Hooks<at::MPSHooksInterface> {
  bool hasMPS() const override { return true; }
  bool isOnMacOSorNewer(unsigned, unsigned) const override { return true; }
};

}  // namespace

TORCH_LIBRARY(simulated, library) {
  library.def("generator(int index) -> Generator?",
              [](int64_t index) { return std::optional(default_generator(index)); });
  library.def("host_alias(Tensor tensor) -> Tensor", host_alias);
}

extern "C" {

// Call it before `import torch`, which looks each backend's hooks up once, by these names.
void simulated_install(const char* type, int count) {
  std::string name = type;
  device_type = name == "cuda" ? c10::kCUDA : name == "mps" ? c10::kMPS : c10::kPrivateUse1;
  dispatch_key = c10::computeDispatchKey(std::nullopt, std::nullopt, Device(device_type));
  device_count = count;
  if (name == "cuda")
    at::CUDAHooksRegistry()->Register("CUDAHooks", [](auto...) { return std::make_unique<CudaHooks>(); });
  else if (name == "mps")
    at::MPSHooksRegistry()->Register("MPSHooks", [](auto...) { return std::make_unique<MpsHooks>(); });
  else
    at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>);
  c10::impl::registerDeviceGuard(device_type, new Guard);
  c10::SetAllocator(device_type, &allocator);
  register_kernels();
}

// A negative index only asks.
int simulated_exchange_device(int index) { return std::exchange(current_device, index < 0 ? current_device : index); }

void simulated_enqueue(double seconds) {
  std::lock_guard lock(mutex);
  current_stream_end() = std::max(current_stream_end(), state.now) + seconds;
}

void simulated_pass_time(double seconds) { advance_to(state.now + seconds); }
}
