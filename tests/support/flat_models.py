"""TensorFlow Lite and Sentis models that hold given float32 arrays, each as an output. Either may exceed 4 GB."""

from tensorio import codecs
from tensorio.adapter import placing
from tensorio.adapter.format import build
from tensorio.formats.sentis.read import KIND_NUMBERS
from tensorio.formats.tflite import draft
from tensorio.schemas import sentis, tflite

GIGABYTE = 1 << 30


def tflite_files(arrays):
    """The last array follows the FlatBuffer, and so ends the file. In a model of over a gigabyte, all do."""
    tensors = [{"name": name, "shape": array.shape, "buffer": n} for n, (name, array) in enumerate(arrays.items(), 1)]
    buffers = [{"data": codecs.bytes_of(array)} for array in arrays.values()]
    moved = buffers if sum(array.nbytes for array in arrays.values()) > GIGABYTE else buffers[-1:]
    outside = [(draft.Pointer(buffer, "offset", "size"), buffer.pop("data")) for buffer in moved]
    subgraph = {"tensors": tensors, "inputs": [], "outputs": range(len(tensors))}
    root = {"version": tflite.VERSION, "subgraphs": [subgraph], "buffers": [{}, *buffers]}
    return {"model.tflite": bytes(draft.laid_out(root, outside))}


def sentis_files(arrays):
    """A new chunk starts after a gigabyte. No one array may reach 2 GiB."""
    chunks, size, values = [[]], 0, []
    for array in arrays.values():
        if size and size + array.nbytes > GIGABYTE:
            chunks, size = [*chunks, []], 0
        place = {"constant_buffer_idx": len(chunks), "storage_offset": size, "length_byte": array.nbytes}
        values.append({"val_type": KIND_NUMBERS[sentis.Tensor], "val": {"fixed_sizes": array.shape, **place}})
        chunks[-1].append(codecs.bytes_of(array))
        size += array.nbytes
    chains = [{"inputs": [index], "instructions": [{}]} for index in range(len(values))]
    plan = {"values": values, "outputs": range(len(values)), "outputs_name": list(arrays), "chains": chains}
    storages = [placing.end_to_end(chunk).data for chunk in chunks]
    program = {"version": 7, "execution_plan": plan, "segments": [{"size": len(storage)} for storage in storages]}
    file = {"description": program, "chunks": [{"storage": storage} for storage in storages]}
    return {"model.sentis": bytes(build(sentis.File, file))}
