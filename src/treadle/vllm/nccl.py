"""Sends a whole model to vLLM's `nccl` weight-transfer engine, as rank 0 of a group with its workers.

vLLM's own sender needs vLLM imported. Its workers can also join by NCCL's unique id, which needs only the library.
"""

import asyncio
import base64
import ctypes
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future

import torch
from torch import Tensor

from treadle.errors import TreadleError
from treadle.runtime.device import on_device_thread
from treadle.vllm.client import Refused, VllmClient

_REMEDY = 'NCCL needs the server on GPUs of its own. Otherwise, set vllm.transfer = "disk".'
_TYPES = {torch.uint8: 1, torch.int32: 2, torch.int64: 4, torch.float16: 6, torch.float32: 7, torch.bfloat16: 9}
_SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * 128),)


class Communicator:
    """The few calls of the NCCL library that a sender needs. `join` and `send` block until the workers take part."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL("libnccl.so.2")  # The copy that torch has loaded.
        except OSError as error:
            raise TreadleError(f"NCCL cannot be loaded: {error}. {_REMEDY}") from error
        self._library.ncclGetErrorString.restype = ctypes.c_char_p
        self._id = _UniqueId()
        self._handle = ctypes.c_void_p()
        # Only on the device's thread is the learner's GPU the current one.
        self._stream = on_device_thread(torch.cuda.Stream)()
        self._call("ncclGetUniqueId", ctypes.byref(self._id))
        self.unique_id = bytes(self._id)

    def join(self, size: int) -> None:
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            self._call("ncclCommInitRank", ctypes.byref(self._handle), size, self._id, 0)
            self._collective("ncclAllReduce", torch.zeros(1), _SUM)  # The workers warm up with this, and wait for ours.

    def send(self, tensors: Mapping[str, Tensor]) -> None:
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            for tensor in tensors.values():
                self._collective("ncclBroadcast", tensor, 0)

    def abort(self) -> None:
        if self._handle:
            self._library.ncclCommAbort(self._handle)

    def _collective(self, name: str, tensor: Tensor, operation_or_root: int) -> None:
        tensor = tensor.to(self._stream.device)
        data = ctypes.c_void_p(tensor.data_ptr())
        stream = ctypes.c_void_p(self._stream.cuda_stream)
        count = ctypes.c_size_t(tensor.numel())
        self._call(name, data, data, count, _TYPES[tensor.dtype], operation_or_root, self._handle, stream)
        self._stream.synchronize()

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise TreadleError(f"{name} failed: {self._library.ncclGetErrorString(status).decode()}. {_REMEDY}")


class NcclSender:
    """One group for each server, so that a dead one holds up no other."""

    def __init__(self, client: VllmClient) -> None:
        self._client = client
        self._group: Communicator | None = None

    async def send(self, tensors: Mapping[str, Tensor]) -> None:
        listing = {
            "names": list(tensors),
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for tensor in tensors.values()],
            "shapes": [list(tensor.shape) for tensor in tensors.values()],
        }
        try:
            group = self._group or await self._join()
            try:
                await self._client.post("/start_weight_update")
            except Refused:  # An update that was cut off is still open.
                await self._client.post("/finish_weight_update", {})
                await self._client.post("/start_weight_update")
            await self._together("/update_weights", {"update_info": listing}, lambda: group.send(tensors))
            await self._client.post("/finish_weight_update", {})
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        group = self._group
        self._group = None
        if group is not None:
            _in_thread(group.abort)

    async def _join(self) -> Communicator:
        size = (await self._client.get("/get_world_size"))["world_size"] + 1
        self._group = group = Communicator()
        unique_id = base64.b64encode(group.unique_id).decode()
        info = {"nccl_unique_id_b64": unique_id, "rank_offset": 1, "world_size": size, "packed": False}
        await self._together("/init_weight_transfer_engine", {"init_info": info}, lambda: group.join(size))
        return group

    async def _together(self, route: str, body: object, our_side: Callable[[], None]) -> None:
        """Each side of a collective waits for the other."""
        theirs = asyncio.ensure_future(self._client.post(route, body))
        try:
            async with asyncio.timeout(self._client.seconds):
                await asyncio.gather(theirs, asyncio.wrap_future(_in_thread(our_side)))
        except TimeoutError as error:
            raise ConnectionError(f"NCCL to vLLM at {self._client.url} timed out. {_REMEDY}") from error
        finally:
            theirs.cancel()


def _in_thread(work: Callable[[], None]) -> Future[None]:
    """A daemon thread, because a collective whose peer has died may never return."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            work()
            future.set_result(None)
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="treadle-nccl", daemon=True).start()
    return future
