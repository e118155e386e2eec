"""A tensor that says it is on `cuda`, computes on the CPU, and holds its user to CUDA's rules."""

from functools import cache

import torch

from tests.cuda_sim.card import card

aten = torch.ops.aten
CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")

_COPIES = {aten.copy_.default, aten._foreach_copy_.default}
_INDEXING = {
    aten.index.Tensor,
    aten.index_put.default,
    aten.index_put_.default,
    aten._index_put_impl_.default,
}


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        allocation = card.allocation_of(host)
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
        )
        tensor.host, tensor.allocation = host, allocation
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, args, kwargs or {})

    # PyTorch answers the rest without asking the dispatcher.

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host, self.allocation = other.host, other.allocation

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def __deepcopy__(self, memo):
        twin = self.detach().clone()
        is_parameter = isinstance(self, torch.nn.Parameter)
        return memo.setdefault(
            id(self), torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin
        )

    def __repr__(self):
        return f"DeviceTensor({self.host})"


def run(operation, args, kwargs):
    """Carry out an operation that reads from the device, or whose result is to be there."""
    if operation is aten.histc.default and not args[0].is_floating_point():
        # Only CUDA has this kernel for integers, and mixtures of experts use it.
        return run(operation, (args[0].float(), *args[1:]), kwargs).to(args[0].dtype)
    on_device, on_host = [], []

    def lower(value):
        if isinstance(value, DeviceTensor):
            on_device.append(value)
            return value.host
        if isinstance(value, torch.Tensor) and value.dim():  # CUDA takes scalars from the host.
            on_host.append(value)
        return CPU if isinstance(value, torch.device) else value

    host_args = _map(lower, args)
    host_kwargs = {name: _map(lower, value) for name, value in kwargs.items()}
    if host_kwargs.get("pin_memory"):
        host_kwargs["pin_memory"] = False
    stays = (kwargs.get("device") or CUDA).type == "cuda"
    _check_rules(operation, args, mixed=bool(on_host), stays=stays)
    if card.capturing:
        result = card.capturing.record(operation, host_args, host_kwargs, on_device)
    else:
        card.launches += not operation.is_view
        result = operation(*host_args, **host_kwargs)

    def lift(value):
        if not isinstance(value, torch.Tensor) or any(value is own for own in on_host):
            return value
        if operation._schema.is_mutable:
            for own in on_device:
                if own.host is value:
                    return _with_shape_of_host(own)
        return DeviceTensor(value) if stays else value

    return _map(lift, result)


def _map(function, value):
    """PyTorch's `tree_map` would cost more than most of the operations."""
    if isinstance(value, list | tuple):
        return type(value)([_map(function, item) for item in value])
    return function(value)


def _check_rules(operation, args, mixed, stays):
    indexes = operation in _INDEXING
    if mixed and not (operation in _COPIES or (indexes and isinstance(args[0], DeviceTensor))):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    if operation is aten.copy_.default:
        mixed = isinstance(args[0], DeviceTensor) != isinstance(args[1], DeviceTensor)
    if mixed or (not stays and operation is aten._to_copy.default):
        card.wait("a copy between the host and the device")
    elif indexes:
        if any(index is not None and index.dtype == torch.bool for index in args[1]):
            card.wait("indexing by a mask")
    elif _reads_values(operation):
        card.wait(operation)


@cache
def _reads_values(operation):
    """Whether the host needs the device's values to know the result, or its shape."""
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(
        operation.tags
    )


def _with_shape_of_host(tensor):
    """A few operations, such as `unsqueeze_`, change a shape in place."""
    host = tensor.host
    if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
        with torch._C._DisableTorchDispatch():
            torch.Tensor.data.__set__(tensor, DeviceTensor(host))
    return tensor
