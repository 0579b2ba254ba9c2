"""A GPU that computes nothing and counts its bytes. The private names of torch that this takes are all here."""

import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.nn.attention.bias import causal_lower_right
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten


class Meter:
    """The bytes of the storages that are alive, and the most that there have been."""

    def __init__(self):
        self._sizes = {}
        self.now = self._peak = 0

    def see(self, storage):
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._set, id(storage), None)
        self._set(id(storage), storage.nbytes())
        self._peak = max(self._peak, self.now)

    def peak_of(self, function):
        self._peak = self.now
        function()
        return self._peak

    def _set(self, key, size):
        self.now += (size or 0) - self._sizes.pop(key, 0)
        if size is not None:
            self._sizes[key] = size


class _Device(TorchDispatchMode):
    """The host's tensors stay real, as the learner lays out its batches with them."""

    def __init__(self, meter):
        super().__init__()
        self._meter, self._fakes = meter, FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # so it is unwrapped, and we are called with this rank's part
        kwargs = kwargs or {}
        target = torch.device(kwargs["device"]).type if kwargs.get("device") else None
        # DTensor works out shapes in a fake mode of its own, and those tensors take no memory.
        is_foreign = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if is_foreign or operation is torch.ops.prim.device.default or not (target == "cuda" or FakeTensor in types):
            return operation(*args, **kwargs)

        # Whatever the host reads is 1.
        if operation is aten._local_scalar_dense.default:
            return torch.ones((), dtype=args[0].dtype).item()
        if operation is aten.copy_.default and not isinstance(args[0], FakeTensor):
            return args[0]
        if operation is aten._to_copy.default and target == "cpu":
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if operation is aten._to_copy.default and FakeTensor not in types:
            kwargs = {"device": kwargs["device"], "dtype": kwargs.get("dtype") or args[0].dtype}
            operation, args = aten.empty.memory_format, [args[0].shape]  # or torch would really copy a small one
        with self._fakes:
            result = operation(*args, **kwargs)
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda":
                self._meter.see(tensor.untyped_storage())
        return result


@contextmanager
def fake_gpu(ranks):
    """Yields its meter. This process is the first of so many ranks, whose collectives carry nothing."""
    meter, resize = Meter(), torch.UntypedStorage.resize_

    def metered_resize(storage, size):  # this is how FSDP2 frees a layer, and no mode is told of it
        resize(storage, size)
        meter.see(storage)

    def assign(old, new):  # torch refuses to swap a fake tensor, as its own tables refer to it
        old.data = new

    def bias(*sizes):  # this subclass cannot be made under a mode
        with _disable_current_modes():
            return causal_lower_right(*sizes)

    if ranks > 1:
        torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor` builds on the host, and then copies
    with ExitStack() as stack:
        stack.enter_context(patch.object(torch.UntypedStorage, "resize_", metered_resize))
        stack.enter_context(patch("torch.utils.swap_tensors", assign))
        stack.enter_context(patch("common.model.attention.causal_lower_right", bias))
        stack.enter_context(_Device(meter))
        yield meter
