// The little that a CPU build of PyTorch asks of CUDA from C++, where Python cannot answer:
// autograd wants a device guard with streams, and device checks want the CUDA hooks.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {

const Device kOnlyDevice(kCUDA, 0);
const Stream kOnlyStream(Stream::DEFAULT, kOnlyDevice);

// Every operation has finished when it returns, so there is nothing to record or to wait for.
struct OneStream final : c10::impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return kOnlyDevice; }
  Device exchangeDevice(Device) const override { return kOnlyDevice; }
  Stream getStream(Device) const noexcept override { return kOnlyStream; }
  Stream getDefaultStream(Device) const override { return kOnlyStream; }
  Stream exchangeStream(Stream) const noexcept override { return kOnlyStream; }
  void record(void**, const Stream&, DeviceIndex, EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, OneStream);

struct SimulatedHooks final : CUDAHooksInterface {
  explicit SimulatedHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  // "Pinned" memory is ordinary memory.
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, SimulatedHooks);

}  // namespace at
