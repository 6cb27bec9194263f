"""Computes torch's CUDA operators with its CPU kernels, since the stand-in runs none.

An operator waits on the host for the current stream, and for no other. So it sees what a kernel would have seen, and a
missing wait still gives a wrong value. Unlike a kernel, it blocks while that stream is held.
"""

import functools
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

# These allocate, describe or merely copy, so they reach the stand-in as they are.
NATIVE = {
    "empty", "empty_strided", "resize_", "set_", "record_stream", "is_set_to", "_local_scalar_dense", "_pin_memory",
    "_efficientzerotensor",
}  # fmt: skip
# The others of sparse tensors are made of dense operators.
SPARSE = {"_coalesce", "add", "add_", "_to_dense", "sparse_mask", "index_select"}


def install(host_address):
    """`host_address` gives the place where the host finds the bytes of a device address."""
    library, kernels = torch.library.Library("aten", "IMPL"), Kernels(host_address)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns of a kernel that replaces another.
        library.impl("copy_", kernels.copy, "CUDA", with_keyset=True)
        for key in ("CUDA", "SparseCUDA"):
            for qualified in torch._C._dispatch_get_registrations_for_dispatch_key(key):
                namespace, _, full_name = qualified.partition("::")
                name, _, overload = full_name.partition(".")
                is_native = name in NATIVE or name == "copy_" if key == "CUDA" else name not in SPARSE
                if namespace != "aten" or is_native:
                    continue
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                if not operator.is_view:
                    library.impl(operator, functools.partial(kernels.run, operator), key)
    return library


def is_cuda(value):
    return isinstance(value, torch.Tensor) and value.is_cuda


class Kernels:
    def __init__(self, host_address):
        self.host_address = host_address
        self.native_copy = torch.library.get_kernel("aten::copy_", "CUDA")

    def alias(self, tensor):
        """A CPU tensor over the same bytes."""
        if not tensor.is_cuda:
            return tensor
        storage = tensor.untyped_storage()
        address, cpu = self.host_address(storage.data_ptr()) or 0, torch.device("cpu")
        storage = torch._C._construct_storage_from_data_pointer(address, cpu, storage.nbytes())
        empty = torch.empty(0, dtype=tensor.dtype, device=cpu)
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())

    def copy(self, keys, target, source, non_blocking=False):
        alike = target.dtype == source.dtype and target.shape == source.shape
        if alike and target.is_contiguous() and source.is_contiguous():
            if not non_blocking and target.is_cuda != source.is_cuda:
                await_current_streams([target, source])  # The call below would wait with the GIL held.
            return self.native_copy.call_boxed(keys, target, source, non_blocking)
        await_current_streams([target, source])
        self.alias(target).copy_(self.alias(source))
        return target

    def run(self, operator, *arguments, **keywords):
        tensors = {id(value): value for value in tree_leaves((arguments, keywords)) if is_cuda(value)}
        device = next(iter(tensors.values())).device if tensors else keywords["device"]
        await_current_streams(tensors.values())
        copies = {key: self.to_host(tensor) for key, tensor in tensors.items()}
        host_arguments, host_keywords = tree_map(lambda value: copies.get(id(value), value), (arguments, keywords))
        if "device" in keywords:
            host_keywords["device"] = torch.device("cpu")
        results = operator(*host_arguments, **host_keywords)

        parameters = operator._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), arguments, strict=False)) | keywords
        written = [given.get(p.name) for p in parameters if p.alias_info is not None and p.alias_info.is_write]
        for tensor in filter(is_cuda, tree_leaves(written)):
            self.write_back(tensor, copies[id(tensor)])
        originals = {id(copies[key]): tensor for key, tensor in tensors.items()}
        return tree_map(lambda r: originals[id(r)] if id(r) in originals else self.to_device(r, device), results)

    def to_host(self, tensor):
        if tensor.is_sparse:
            return sparse_like(tensor, self.to_host)
        return self.alias(tensor).clone()

    def to_device(self, value, device):
        if not isinstance(value, torch.Tensor):
            return value
        if value.is_sparse:
            return sparse_like(value, lambda part: self.to_device(part, device))
        tensor = torch.empty_like(value, device=device)
        self.alias(tensor).copy_(value)
        return tensor

    def write_back(self, tensor, value):
        if tensor.is_sparse:
            torch.ops.aten.copy_sparse_to_sparse_(tensor, self.to_device(value, tensor.device))
            return
        if tensor.shape != value.shape:
            tensor.resize_(value.shape)
        self.alias(tensor).copy_(value)


def await_current_streams(tensors):
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()


def sparse_like(tensor, move):
    indices, values = move(tensor._indices()), move(tensor._values())
    return torch.sparse_coo_tensor(
        indices, values, tensor.shape, device=values.device, is_coalesced=tensor.is_coalesced(), check_invariants=False
    )
